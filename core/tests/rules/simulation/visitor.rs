//! A client that leaves its queue alone between visits, so that nearly every request finds the queue unloaded.

use std::collections::BTreeSet;

use super::*;

const NAME: &str = "visited";

pub(super) async fn run(simulation: Rc<Simulation>) {
    let queue = loop {
        match simulation.any_node().0.queues().declare(DEFAULT_VHOST, NAME, QueueSpec::default()).await {
            Ok(declared) => break declared.queue.id,
            Err(_) => pass(100).await,
        }
    };
    let (mut sent, mut confirmed) = (0, BTreeSet::new());
    while !simulation.is_over.get() {
        let broker = simulation.any_node().0;
        let mut user = User::new(&broker);
        let (closing, body) = (user.client.closing(), sent.to_string());
        let store = async {
            if simulation.one_in(3) {
                let mut transaction = Transaction::default();
                transaction.publish(&user.client, &to_queue(NAME, &body), &[]).unwrap();
                broker.commit(transaction).await.is_ok_and(|reached| reached[0].queues == 1)
            } else {
                matches!(user.publish(to_queue(NAME, &body)).await, Ok(Routed::Queue(_)))
            }
        };
        if tokio::select! { biased; _ = closing => false, is_stored = store => is_stored } {
            confirmed.insert(sent);
        }
        sent += 1;
        let longest_pause = if simulation.one_in(8) { 2500 } else { 100 };
        pass(simulation.pick(0..longest_pause)).await;
        if let Ok(stats) = broker.queues().inspect(queue).await {
            assert!(stats.ready.count <= sent, "{} messages were stored of {sent}", stats.ready.count);
        }
    }
    // Long enough for every dead node to be evicted, and for the inbox records that it left to be found unasked.
    pass(60_000).await;
    simulation.world.store.withdraw_faults();
    let broker = simulation.any_node().0;
    let counted = broker.queues().inspect(queue).await.unwrap().ready.count;
    let stored: Vec<u64> = User::new(&broker).drain(NAME).await.iter().map(|body| body.parse().unwrap()).collect();
    let distinct: BTreeSet<u64> = stored.iter().copied().collect();
    assert_eq!(counted, stored.len() as u64, "the unloaded queue's count was out of date");
    assert_eq!(distinct.len(), stored.len(), "a message was stored twice: {stored:?}");
    assert!(confirmed.is_subset(&distinct), "{:?} were lost", confirmed.difference(&distinct));
}
