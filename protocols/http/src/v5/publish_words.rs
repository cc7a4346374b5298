//! What a publish did, in sentences.

use triq_core::session::{Outcome, PublishReport};
use triq_core::{Objection, Refusal};

/// What a publish with the retain flag did to its topic's retained message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Retention {
    Kept,
    Cleared,
    NothingToClear,
}

/// For a message that nothing took.
pub(super) fn of_failure(outcome: Outcome, objection: Option<Objection>) -> String {
    match (outcome, objection) {
        (Outcome::Denied(denied), _) => format!("Not published: {denied}."),
        (Outcome::NoQueue | Outcome::BadDestination, _) => "There is no such queue.".into(),
        (Outcome::Refused(Refusal::Full), _) => "Refused: the queue is full.".into(),
        (Outcome::Refused(Refusal::Unavailable), _) => "The queue did not answer, and may have stored it.".into(),
        (Outcome::Refused(_), Some(objection)) => format!("Refused: {objection}."),
        (Outcome::Refused(refusal), None) => format!("Refused: {refusal}."),
        (_, Some(Objection::NoKey)) => "A last-value queue matched, and discarded it for want of a key.".into(),
        _ => "No queue and no subscriber matches the topic.".into(),
    }
}

fn of_removal(queue: &str, reason: &str) -> String {
    match reason {
        "no_key" => format!("{queue} discarded it for want of a key."),
        "refused" => format!("{queue} refused it."),
        "duplicate" => format!("{queue} dropped it as a duplicate."),
        "superseded" => format!("In {queue} it replaced the message with its key."),
        _ => format!("{queue} was full, and dropped its oldest."),
    }
}

/// For a message that was not refused. Also returns whether it has reached or changed anything.
pub(super) fn of_report(report: &PublishReport, delay_s: Option<u32>, retention: Option<Retention>) -> (String, bool) {
    if let Some(seconds) = delay_s {
        return (format!("Held for {seconds} s. It is routed when it is due."), true);
    }
    let has = |wanted: &'static str| report.removals.iter().filter(move |(_, reason)| *reason == wanted).count() as u32;
    let (stored, mut sentences) = (report.stored.saturating_sub(has("duplicate")), Vec::new());
    sentences.extend(retention.map(|retention| match retention {
        Retention::Kept => "Retained for later subscribers.".to_owned(),
        Retention::Cleared => "The empty payload cleared the topic's retained message.".into(),
        Retention::NothingToClear => "An empty payload clears a retained message, and the topic had none.".into(),
    }));
    let counted = |count, one: &str, many: &str| format!("{count} {}", if count == 1 { one } else { many });
    if stored > 0 {
        let waiting = if report.is_delayed { ", where it waits until it is due" } else { "" };
        sentences.push(format!("Stored in {}{waiting}.", counted(stored, "queue or session", "queues or sessions")));
    }
    if report.subscribers > 0 {
        sentences.push("Passed to the topic's subscribers.".into());
    }
    sentences.extend(report.removals.iter().map(|(queue, reason)| of_removal(queue, reason)));
    match report.objection {
        Some(Objection::NoKey) if has("no_key") > 0 => {}
        Some(Objection::Full) if has("refused") > 0 => {}
        Some(objection) => sentences.push(format!("A queue did not take it: {objection}.")),
        None if report.outcome == Outcome::Unheard => sentences.push(of_failure(report.outcome, None)),
        None => {}
    }
    let has_changed_retained = retention.is_some_and(|it| it != Retention::NothingToClear);
    (sentences.join(" "), stored > 0 || report.subscribers > 0 || has_changed_retained)
}
