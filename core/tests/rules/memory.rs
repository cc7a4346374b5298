//! What queues keep in memory, counted at the allocator.

use allocation_counter::measure;
use tokio::runtime::Runtime;
use triq_core::*;

use crate::world::*;

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

/// The memory of the world's node, without that of its store: what stopping the node frees.
fn stop_and_weigh(runtime: &Runtime, mut world: World) -> usize {
    let freed = measure(|| {
        world.nodes.drain(..).for_each(|node| node.halt());
        runtime.block_on(pass(100));
    });
    usize::try_from(-freed.bytes_current).unwrap()
}

fn limit_memory(world: &World, bytes: u64) {
    world.broker().set_resources(Resources { memory_limit: Some(bytes), ..Resources::default() });
}

#[test]
fn backlogged_queues_share_one_budget() {
    const BUDGET: usize = 2 << 20;
    let runtime = runtime();
    let world = runtime.block_on(async {
        let (world, names, batch) = (World::alone().await, numbers(0..12), vec!["x".repeat(1000); 250]);
        limit_memory(&world, 4 * BUDGET as u64);
        for name in &names {
            world.declare(name, spec(|spec| spec.max_length = Some(1000))).await;
        }
        let mut user = world.user();
        for name in names.iter().cycle().take(10 * names.len()) {
            user.send(name, &batch).await;
        }
        pass(100).await;
        assert!((1..=BUDGET).contains(&testing::queue_cache_bytes(world.broker())));
        world
    });
    let bytes = stop_and_weigh(&runtime, world);
    assert!((BUDGET / 8..BUDGET).contains(&bytes), "{bytes}");
}

#[tokio::test(start_paused = true)]
async fn an_idle_queue_gives_up_held_bodies_to_make_room_for_another() {
    const BUDGET: usize = 4 << 20;
    let (world, batch) = (World::alone().await, vec!["x".repeat(10_000); 300]);
    limit_memory(&world, 4 * BUDGET as u64);
    let (mut user, mut cached) = (world.user(), Vec::new());
    for name in numbers(0..4) {
        world.declare(&name, spec(|spec| spec.ack_timeout_ms = 3_600_000)).await;
        user.send(&name, &batch).await;
        assert_eq!(user.pop(&name, TAKE_MAX).await.len(), batch.len());
        pass(5000).await;
        cached.push(testing::queue_cache_bytes(world.broker()));
    }
    // Alone, the first keeps three quarters. The last would find nothing left if the others kept what they had.
    assert!(cached.iter().all(|bytes| (BUDGET / 2..=BUDGET * 3 / 4).contains(bytes)), "{cached:?}");
    for name in numbers(0..4) {
        world.broker().queues().delete(world.id(&name), DeleteIf::default()).await.unwrap();
    }
    pass(100).await;
    assert_eq!(testing::queue_cache_bytes(world.broker()), 0);
}

#[test]
fn a_peek_does_not_load_a_backlog_that_is_in_back_off() {
    let (runtime, everything) = (runtime(), MessageId::MIN..=MessageId::MAX);
    let mut world = runtime.block_on(async {
        let backoff = Some(Backoff { first_ms: 3_600_000, max_ms: 3_600_000 });
        let (mut world, batch) =
            (World::with(spec(|spec| spec.backoff = backoff)).await, vec!["x".repeat(16_000); 400]);
        let mut user = world.user();
        for _ in 0..5 {
            user.send("q", &batch).await;
            let taken = user.pop("q", TAKE_MAX).await;
            user.settle_claims("q", &taken, Settlement::Retry).await;
        }
        world.crash().await;
        let read = world.store.bytes_read();
        assert!(world.broker().queues().peek_ready(world.id("q"), everything.clone(), 10).await.unwrap().is_empty());
        assert!(world.store.bytes_read() - read < 10_000);
        world
    });
    runtime.block_on(async {
        world.user().send("q", &["behind them all"]).await;
        world.crash().await;
    });

    let peek = measure(|| {
        let found = runtime.block_on(world.broker().queues().peek_ready(world.id("q"), everything, 10));
        assert_eq!(bodies(&found.unwrap()), ["behind them all"]);
    });

    assert!(peek.bytes_max < 4 << 20, "{} bytes for a backlog of 32 MB", peek.bytes_max);
}

const VALUE_BYTES: usize = 100;

async fn set_values(world: &World, keys: impl Iterator<Item = usize>, batch: usize, ttl_ms: Option<u64>) {
    let (mut user, value, keys) = (world.user(), "v".repeat(VALUE_BYTES), keys.collect::<Vec<_>>());
    for some in keys.chunks(batch) {
        for key in some {
            let parts = Parts { from: &key.to_string(), ttl_ms, ..to_queue("q", &value) };
            user.client.publish(&parts, PublishOptions::CONFIRMED).unwrap();
        }
        for _ in some {
            user.confirmation().await.verdict().unwrap();
        }
    }
}

async fn keyed_world() -> World {
    World::with(spec(|spec| spec.last_value = Some("message.from".into()))).await
}

fn random_keys(keys: usize, count: usize) -> impl Iterator<Item = usize> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(move |_| random.usize(..keys))
}

#[test]
fn a_last_value_key_costs_at_most_100_bytes() {
    const KEYS: usize = 4000;
    let runtime = runtime();
    let weigh = |keys: usize, batch: usize, ttl_ms: Option<u64>, restarts: bool| {
        let world = runtime.block_on(async {
            let mut world = keyed_world().await;
            set_values(&world, (0..keys).chain(random_keys(keys, keys)), batch, ttl_ms).await;
            if restarts {
                world.crash().await;
                world.load("q").await;
            }
            pass(5000).await;
            assert_eq!(world.ready("q").await, keys as u64);
            world
        });
        stop_and_weigh(&runtime, world)
    };
    let empty = weigh(1, 1, None, false);
    for (batch, ttl_ms, restarts) in
        [(1, Some(3_600_000), false), (2, None, false), (4, None, false), (500, None, false), (500, None, true)]
    {
        let each = (weigh(KEYS, batch, ttl_ms, restarts) - empty) / KEYS;
        println!("{each} bytes for each key, in batches of {batch}");
        assert!((16..=100).contains(&each), "{each} bytes for each key, in batches of {batch}");
    }
}

#[tokio::test(start_paused = true)]
async fn overwriting_values_writes_at_most_4_times_their_size() {
    const KEYS: usize = 20_000;
    let mut world = keyed_world().await;
    set_values(&world, 0..KEYS, 1000, None).await;
    let meter = world.meter().await;
    world.load("q").await;
    let read = world.store.bytes_read();

    set_values(&world, random_keys(KEYS, KEYS), 50, None).await;

    let each = meter.bytes_written() / KEYS;
    println!("{each} bytes written for each value of {VALUE_BYTES}");
    assert!(each <= 4 * VALUE_BYTES, "{each} bytes for each value");
    assert!(world.store.bytes_read() - read < 100_000, "values were read in order to be replaced");
    world.crash().await;
    assert_eq!(world.user().drain("q").await.len(), KEYS);
}
