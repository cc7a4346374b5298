//! What a queue does unasked must leave room for its clients, and for those of other queues.

use std::time::Duration;

use tokio::time::Instant;
use triq_core::*;

use crate::world::*;

#[tokio::test(start_paused = true)]
async fn a_long_trim_goes_no_faster_than_its_dead_letter_queue_takes_it_in() {
    const BACKLOG: u64 = 40_000;
    let mut world = World::with(dead_lettering_to("dead", |_| {})).await;
    world.declare("dead", QueueSpec::default()).await;
    world.user().send("q", &vec!["x".repeat(1000); BACKLOG as usize]).await;
    world.meter().await;
    let (mut user, mut pushed, mut slowest, mut most_unseen) = (world.user(), 0, Duration::ZERO, 0);

    world.update("q", |spec| spec.max_length = Some(0)).await;

    loop {
        for queue in ["q", "dead"] {
            let began = Instant::now();
            user.send(queue, &["meanwhile"]).await;
            (slowest, pushed) = (slowest.max(began.elapsed()), pushed + 1);
        }
        let (dead, left) = (world.ready("dead").await, world.ready("q").await);
        most_unseen = most_unseen.max(BACKLOG + pushed - dead - left);
        if left == 0 {
            break;
        }
    }
    println!("the slowest of {pushed} pushes took {slowest:?}, and at most {most_unseen} messages were on their way");
    assert!(pushed > 10 && slowest < Duration::from_millis(250), "{slowest:?} for one of {pushed} pushes");
    assert!(most_unseen < 5000, "{most_unseen} messages were in neither queue");
    pass(1000).await;
    assert_eq!(world.ready("dead").await, BACKLOG + pushed);
}

#[tokio::test(start_paused = true)]
async fn a_long_run_of_expired_messages_before_a_consumer_does_not_hold_up_publishers() {
    let mut world = World::with(QueueSpec::default()).await;
    world.user().send("q", &vec!["x".repeat(4000); 10_000]).await;
    world.meter().await;
    let (mut user, mut reader) = (world.user(), world.user());
    pass(60_000).await;
    world.update("q", |spec| spec.message_ttl_ms = Some(30_000)).await;
    reader.consume("q", 10).await;

    user.send("q", &["fresh"]).await;

    assert!(world.ready("q").await > 1000, "the publish waited for the expiry");
    pass(5000).await;
    assert_eq!(bodies(&reader.received().await), ["fresh"]);
}

#[tokio::test(start_paused = true)]
async fn a_take_steps_aside_for_a_long_run_of_expired_messages() {
    const BACKLOG: u64 = 5000;
    let mut world = World::with(dead_lettering_to("dead", |_| {})).await;
    world.declare("dead", QueueSpec::default()).await;
    world.user().send("q", &vec!["x".repeat(4000); BACKLOG as usize]).await;
    world.meter().await;
    let (mut user, mut taker, mut impatient) = (world.user(), world.user(), world.user());
    pass(60_000).await;
    user.send("q", &["fresh"]).await;
    world.update("q", |spec| spec.message_ttl_ms = Some(30_000)).await;

    taker.client.take(world.id("q"), claim(1));
    taker.client.flush().await;
    let ticket = impatient.client.take(world.id("q"), Take { wait: true, ..claim(1) });
    impatient.client.stop_waiting(ticket);

    assert!(matches!(impatient.answer().await, Ok(Answer::Messages(taken, _)) if taken.is_empty()));
    user.send("q", &["meanwhile"]).await;
    assert!(world.ready("q").await > BACKLOG / 4, "the others waited behind the take");
    assert!(matches!(taker.answer().await, Ok(Answer::Messages(taken, _)) if bodies(&taken) == ["fresh"]));
    assert!(world.ready("dead").await > BACKLOG * 3 / 4, "the dead letters were not paced");
}

#[tokio::test(start_paused = true)]
async fn scattered_expiries_read_little_and_are_on_time() {
    const COUNT: u64 = 10_000;
    let mut world = World::with(dead_lettering_to("dead", |_| {})).await;
    world.declare("dead", QueueSpec::default()).await;
    let (mut user, body, mut random) = (world.user(), "x".repeat(1000), fastrand::Rng::with_seed(1));
    let ttls: Vec<u64> = (0..COUNT).map(|_| random.u64(10_000..110_000)).collect();
    for ttl in &ttls {
        user.client.publish(&Parts { ttl_ms: Some(*ttl), ..to_queue("q", &body) }, PublishOptions::CONFIRMED).unwrap();
    }
    for _ in &ttls {
        user.confirmation().await;
    }
    world.crash().await;
    let read = world.store.bytes_read();

    pass(30_000).await;

    let (expired, due_by) = (world.ready("dead").await, |ms| ttls.iter().filter(|ttl| **ttl <= ms).count() as u64);
    assert!((due_by(29_000)..=due_by(30_100)).contains(&expired), "{expired} have expired");
    let each = (world.store.bytes_read() - read) / expired;
    println!("{each} bytes read for each expiry");
    assert!(each < 6000, "{each} bytes read for each expiry");
}
