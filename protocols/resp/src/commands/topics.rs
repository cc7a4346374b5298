//! Channels, which are the topics that every protocol shares.

use triq_core::{Address, Parts, Protocol, PublishOptions};

use super::{Command, Outcome};
use crate::request::Args;
use crate::session::Session;

pub(super) const COMMANDS: &[Command] = &[Command::ahead("publish", 3, publish)];

/// `PUBLISH channel message`. The reply counts the subscribers and the queues that took it.
fn publish(session: &mut Session, args: Args<'_>) -> Outcome {
    let parts = Parts::new(Protocol::Resp, Address::Topic(&args[0]), &session.from, &args[1]);
    session.client.publish(&parts, PublishOptions::CONFIRMED)?;
    session.pipeline.reply_on_confirmation(|out, confirmation| {
        confirmation.verdict()?;
        out.count(u64::from(confirmation.subscribers) + u64::from(confirmation.stored));
        Ok(())
    });
    Ok(())
}
