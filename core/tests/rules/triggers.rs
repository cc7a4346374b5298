//! Triggers.

use triq_core::*;

use crate::world::*;

fn triggering(own_ms: Option<u64>, queue_ms: Option<u64>) -> QueueSpec {
    let trigger =
        Trigger { text: String::new(), messages: vec![Message::new(&to_queue("fired", ""))], debounce_ms: own_ms };
    spec(|spec| (spec.trigger, spec.debounce_ms) = (Some(trigger), queue_ms))
}

#[tokio::test(start_paused = true)]
async fn it_fires_once_at_the_end_of_its_own_window_or_the_queues_or_a_second() {
    for (own, queue, window) in [(Some(300), Some(5000), 300), (None, Some(5000), 5000), (None, None, 1000)] {
        let world = World::with(triggering(own, queue)).await;
        world.declare("fired", QueueSpec::default()).await;
        let mut user = world.user();
        user.send("q", &["opens the window"]).await;
        pass(window - 10).await;
        user.send("q", &["does not extend it"]).await;
        assert_eq!(world.ready("fired").await, 0);
        pass(20).await;
        assert_eq!(world.ready("fired").await, 1);
        pass(60_000).await;
        assert_eq!(world.ready("fired").await, 1, "a backlog does not arm it");
    }
}

#[tokio::test(start_paused = true)]
async fn it_fires_once_in_the_whole_cluster_even_if_its_owner_dies() {
    let world = World::cluster(3).await;
    world.declare("fired", QueueSpec::default()).await;
    world.declare("q", triggering(Some(2000), None)).await;
    for node in 0..3 {
        world.user_on(node).send("q", &["burst"]).await;
    }
    world.nodes[world.owner_of("q")].halt();
    pass(30_000).await;
    assert_eq!(world.ready("fired").await, 1);
}

#[tokio::test(start_paused = true)]
async fn replacing_it_cancels_a_pending_firing() {
    let world = World::with(triggering(Some(1000), None)).await;
    world.declare("fired", QueueSpec::default()).await;
    world.user().send("q", &["arms it"]).await;
    world.update("q", |spec| spec.trigger = triggering(Some(2000), None).trigger).await;
    pass(60_000).await;
    assert_eq!(world.ready("fired").await, 0);
}
