//! What the broker's handles promise beyond the queue rules.

use triq_core::access::{PasswordHash, Permission};
use triq_core::*;

use crate::world::*;

#[tokio::test(start_paused = true)]
async fn a_snapshot_of_the_definitions_holds_up_no_change_and_never_changes() {
    let world = World::with(QueueSpec::default()).await;
    let before = world.broker().definitions();
    world.declare("later", QueueSpec::default()).await;
    world.user().send("later", &["routed"]).await;
    assert_eq!((before.queues().count(), world.broker().definitions().queues().count()), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn of_two_nodes_that_race_to_settle_how_a_queue_is_used_one_is_refused() {
    let world = World::cluster(2).await;
    world.declare("q", QueueSpec::default()).await;
    let (a, b) = (world.nodes[0].queues(), world.nodes[1].queues());
    let queue = a.get(DEFAULT_VHOST, "q").unwrap();

    let groups = tokio::join!(a.create_group(&queue, "g", MessageId::MIN), b.create_group(&queue, "g", MessageId::MIN));
    assert!(matches!(groups, (Ok(()), Err(UsageError::GroupExists)) | (Err(UsageError::GroupExists), Ok(()))));
    let ends = tokio::join!(a.set_push_end(&queue, ListEnd::Left), b.set_push_end(&queue, ListEnd::Right));
    let winner = match ends {
        (Ok(()), Err(UsageError::PushedAtOtherEnd)) => ListEnd::Left,
        (Err(UsageError::PushedAtOtherEnd), Ok(())) => ListEnd::Right,
        both => panic!("{both:?}"),
    };
    let spec = &b.get(DEFAULT_VHOST, "q").unwrap().spec;
    assert_eq!((spec.group(), spec.push_end()), (Some("g"), Some(winner)));
}

#[tokio::test]
async fn only_an_administrator_reaches_the_brokers_own_records() {
    let world = World::alone().await;
    let users = world.broker().users();
    users.add_first("root", PasswordHash::of("secret").await.unwrap()).await.unwrap();
    let permitted =
        |user: &mut access::User| drop(user.permissions.insert(DEFAULT_VHOST.into(), Permission::default()));
    users.set("device", permitted).await.unwrap();
    let listener = ListenerInfo { certified: Some("device".into()), ..ListenerInfo::default() };
    let (stranger, peer) = (world.broker().unauthenticated(listener), "127.0.0.1:1".parse().unwrap());
    let device = stranger.sign_in(Credentials::default(), Protocol::Mqtt, peer).await.unwrap();

    let denied = Err(TransactionError::Denied(Denied::Role(Role::Administrator)));
    for (space, expected) in [("sessions", denied), ("retained\0", denied), ("orders", Ok(()))] {
        let mut transaction = Transaction::default();
        transaction.put(space, b"key", "value".into()).unwrap();
        assert_eq!(device.commit(transaction).await.map(drop), expected);
        assert_eq!(device.application_records().get(space, b"key").await.map(drop), expected);
        assert_eq!(device.application_records().page(space, b"", None, 1).await.map(drop), expected);
    }
}
