//! A client with a queue to itself. Only there is the order of first deliveries known, since what one consumer was sent
//! and never saw may reach another late.

use std::collections::{BTreeSet, VecDeque};

use super::*;

const PRIORITIES: usize = 3;
const PATIENCE: Duration = Duration::from_millis(CHAOS_MS + 90_000);

/// Returns the names of the queues that it may have made, one for each connection.
pub(super) async fn run(simulation: Rc<Simulation>) -> Vec<String> {
    let mut names = Vec::new();
    while !simulation.is_over.get() {
        names.push(format!("sole-{}", names.len()));
        let mut user = User::new(&simulation.any_node().0);
        let closing = user.client.closing();
        tokio::select! { biased; _ = closing => {}, _ = work(&simulation, &mut user, &names[names.len() - 1]) => {} }
        pass(100).await;
    }
    names
}

async fn work(simulation: &Simulation, user: &mut User, name: &str) -> Option<()> {
    let spec = spec(|spec| spec.max_priority = PRIORITIES as u8 - 1);
    let queue = user.broker.queues().declare(DEFAULT_VHOST, name, spec).await.ok()?.queue.id;
    let limit = simulation.one_in(2).then(|| simulation.pick(1..30) as u32);
    let client = &mut user.client;
    let consumer = client.consume(queue, ConsumeOptions { limit, ..ConsumeOptions::default() }).await.ok()?;
    // Priorities are given in turn, so a message's number tells its own.
    let (mut sent, mut unconfirmed, mut confirmed, mut seen) = (0, VecDeque::new(), BTreeSet::new(), BTreeSet::new());
    let (mut latest, began) = ([None; PRIORITIES], tokio::time::Instant::now());
    while !(simulation.is_over.get() && unconfirmed.is_empty() && confirmed.is_subset(&seen)) {
        for _ in 0..if simulation.is_over.get() { 0 } else { simulation.pick(0..8) } {
            let (body, priority) = (sent.to_string(), (sent % PRIORITIES) as u8);
            client.publish(&Parts { priority, ..to_queue(name, &body) }, PublishOptions::CONFIRMED).unwrap();
            unconfirmed.push_back(sent);
            sent += 1;
        }
        client.flush().await;
        let _ = tokio::time::timeout(Duration::from_millis(400), client.wait()).await;
        assert!(began.elapsed() < PATIENCE, "{name} never gave {:?}", confirmed.difference(&seen));
        pass(simulation.pick(0..100)).await;
        while let Some(event) = client.next_event() {
            match event {
                Event::Confirmed(confirmation) => {
                    confirmed.extend(unconfirmed.pop_front().filter(|_| confirmation.strict_verdict().is_ok()));
                }
                Event::Delivery(_, delivery) => {
                    let number: usize = body(&delivery).parse().unwrap();
                    if seen.insert(number) {
                        let earlier = latest[number % PRIORITIES].replace(number);
                        assert!(earlier < Some(number), "{earlier:?} overtook {number} in {name}");
                    }
                    let settlement = if simulation.one_in(10) { Settlement::Retry } else { Settlement::Ack };
                    client.settle(consumer, delivery.id, settlement);
                }
                other => panic!("{other:?}"),
            }
        }
    }
    Some(())
}
