//! A queue's timers and ids when the wall clock is set back.

use triq_core::*;

use crate::world::*;

const DAY_MS: i64 = 24 * 3_600_000;

/// A world whose queue has run with the clock a day ahead, and the id that it gave out then.
async fn after_a_day_ahead(spec: QueueSpec, restarts: bool) -> (World, MessageId) {
    let mut world = World::with(spec).await;
    world.clock.step(DAY_MS);
    world.user().send("q", &["ahead"]).await;
    let ahead = world.user().drain_messages("q").await[0].id;
    world.clock.step(-DAY_MS);
    if restarts {
        world.crash().await;
    }
    (world, ahead)
}

#[tokio::test(start_paused = true)]
async fn claims_back_offs_and_ttls_run_at_the_real_rate_and_ids_rise() {
    for restarts in [false, true] {
        let backoff = Some(Backoff { first_ms: 2000, max_ms: 2000 });
        let rules = spec(|spec| (spec.ack_timeout_ms, spec.backoff, spec.message_ttl_ms) = (1000, backoff, Some(5000)));
        let (world, ahead) = after_a_day_ahead(rules, restarts).await;
        let mut user = world.user();
        user.send("q", &["behind"]).await;
        assert!(user.pop("q", 1).await[0].id > ahead);

        let mut seen = Vec::new();
        for ms in [990, 20, 1980, 20, 1980, 20] {
            pass(ms).await;
            let stats = world.stats("q").await;
            seen.push([stats.unacked.count, stats.delayed.count, stats.ready.count]);
        }

        assert_eq!(seen, [[1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1], [0, 0, 0]]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_timer_fires_unprompted() {
    let (world, _) = after_a_day_ahead(dead_lettering_to("dead", |_| {}), true).await;
    world.declare("dead", QueueSpec::default()).await;
    world.user().publish(Parts { ttl_ms: Some(3000), ..to_queue("q", "brief") }).await.unwrap();
    pass(4000).await;
    assert_eq!(world.ready("dead").await, 1);
}

#[tokio::test(start_paused = true)]
async fn the_times_that_clients_see_are_those_of_the_wall_clock() {
    let (world, _) = after_a_day_ahead(QueueSpec::default(), false).await;
    let (mut user, sent_at) = (world.user(), world.clock.now());
    user.publish(Parts { ttl_ms: Some(3000), ..to_queue("q", "brief") }).await.unwrap();
    let stats = world.stats("q").await;
    assert_eq!((stats.oldest, stats.standstill.unwrap().since), (Some(sent_at), sent_at));
    assert_eq!(user.pop("q", 1).await[0].expires_at, Some(sent_at.plus(3000)));
}

#[tokio::test(start_paused = true)]
async fn a_claim_runs_out_on_time_in_the_group_that_inherits_it() {
    let (world, _) = after_a_day_ahead(spec(|spec| spec.ack_timeout_ms = 5000), false).await;
    let mut user = world.user();
    user.send("q", &["claimed"]).await;
    user.pop("q", 1).await;
    let queue = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
    let group = world.broker().queues().as_queue(world.broker().streams().convert(&queue, None).await.unwrap());
    for (ms, claimed) in [(4900, 1), (200, 0)] {
        pass(ms).await;
        assert_eq!(world.stats(&group.name).await.unacked.count, claimed);
    }
}
