//! What each action needs of a user who is no administrator.

use std::collections::BTreeMap;

use triq_core::access::{KeyPermission, PasswordHash, Permission, REPLY_QUEUE_PREFIX, TopicPermission};
use triq_core::session::{Parting, Session, SessionOptions, SubscriptionOptions};
use triq_core::topic::Pattern;
use triq_core::*;

use crate::world::*;

const CONFIGURE_QUEUE: Result<(), Denied> = Err(Denied::Queue(Right::Configure));
const WRITE_QUEUE: Result<(), Denied> = Err(Denied::Queue(Right::Write));
const READ_QUEUE: Result<(), Denied> = Err(Denied::Queue(Right::Read));
const WRITE_EXCHANGE: Result<(), Denied> = Err(Denied::Exchange(Right::Write));
const READ_EXCHANGE: Result<(), Denied> = Err(Denied::Exchange(Right::Read));
const WRITE_TOPIC: Result<(), Denied> = Err(Denied::Topic(Right::Write));
const READ_TOPIC: Result<(), Denied> = Err(Denied::Topic(Right::Read));

fn names(configure: &str, write: &str, read: &str) -> Permission {
    Permission { configure: configure.into(), write: write.into(), read: read.into(), ..Permission::default() }
}

/// Every right on every name, and only these topics.
fn topics(write: &[&str], read: &[&str]) -> Permission {
    let [write, read] = [write, read].map(|filters| filters.iter().copied().map(String::from).collect());
    Permission { topics: Some(TopicPermission { write, read }), ..names(".*", ".*", ".*") }
}

async fn sign_in(world: &World, role: Role, tags: &[&str], permission: Permission) -> Broker {
    let (users, tags) = (world.broker().users(), tags.iter().copied().map(String::from).collect());
    users.add_first("admin", PasswordHash::imported(None, &"A".repeat(48)).unwrap()).await.unwrap();
    let permissions = BTreeMap::from([(DEFAULT_VHOST.to_owned(), permission)]);
    let edit = move |user: &mut access::User| (user.role, user.permissions) = (role, permissions.clone());
    users.set_with_tags("ann", Some(tags), edit).await.unwrap();
    let handle = world.broker().unauthenticated(ListenerInfo { certified: Some("ann".into()), ..Default::default() });
    handle.sign_in(Credentials::default(), Protocol::Amqp, ([127, 0, 0, 1], 1).into()).await.unwrap()
}

async fn client_with(world: &World, permission: Permission) -> Broker {
    sign_in(world, Role::Client, &[], permission).await
}

fn denial<T>(outcome: Result<T, DefineError>) -> Result<(), Denied> {
    outcome.map(drop).map_err(|error| if let DefineError::Denied(denied) = error { denied } else { panic!("{error}") })
}

async fn declare(user: &Broker, name: &str, spec: QueueSpec) -> Result<(), Denied> {
    denial(user.queues().declare(DEFAULT_VHOST, name, spec).await)
}

fn send(user: &Broker, exchange: &str, key: &str) -> Result<(), Denied> {
    let address = Address::Exchange { exchange, key: key.as_bytes(), also: Vec::new() };
    User::new(user).client.check_publish(&Parts { address, ..to_queue("", "") }, &[])
}

fn binding(source: &str, key: &str, target: Target) -> Binding {
    let matching = Matching::Key(ExchangeKind::Topic);
    Binding { source: source.into(), target, matching, ..Binding::filter(DEFAULT_VHOST, "", key) }
}

async fn bind(user: &Broker, source: &str, key: &str, queue: &str) -> Result<(), Denied> {
    denial(user.topology().bind(binding(source, key, Target::Queue(queue.into()))).await)
}

fn dead_lettering(exchange: Option<&str>, key: Option<&str>) -> QueueSpec {
    spec(|it| (it.dead_letter_exchange, it.dead_letter_routing_key) = (exchange.map(Into::into), key.map(Into::into)))
}

/// The exchange `plain` leads nowhere. `bridge` leads to the topics, but only for a message with a certain header.
async fn with_exchanges() -> World {
    let world = World::with(QueueSpec::default()).await;
    let topology = world.broker().topology();
    for (name, kind) in [("plain", ExchangeKind::Topic), ("bridge", ExchangeKind::Headers)] {
        topology.declare_exchange(Exchange::new(DEFAULT_VHOST, name, kind)).await.unwrap();
    }
    let arguments = [("onward".to_owned(), "yes".into())].into();
    topology
        .bind(Binding { arguments, ..binding("bridge", "", Target::Exchange(TOPIC_EXCHANGE.into())) })
        .await
        .unwrap();
    world
}

#[tokio::test(start_paused = true)]
async fn each_right_on_a_queue_is_granted_alone_and_any_of_them_shows_the_queue() {
    let world = World::with(QueueSpec::default()).await;
    let (queue, other) = (world.id("q"), world.declare("other", QueueSpec::default()).await);
    let rights = [Right::Configure, Right::Write, Right::Read];
    for granted in rights {
        let [configure, write, read] = rights.map(|right| if right == granted { "^q$" } else { "" });
        let user = client_with(&world, names(configure, write, read)).await;
        for right in rights {
            let denied = Err(Denied::Queue(right));
            assert_eq!(user.check_queue(right, queue), if right == granted { Ok(()) } else { denied });
            assert_eq!(user.check_queue(right, other), denied);
        }
        assert!(user.queues().inspect(queue).await.is_ok() && user.queues().inspect(other).await.is_err());
        assert!(user.may_see(DEFAULT_VHOST, b"q") && !user.may_see(DEFAULT_VHOST, b"other"));
        assert_eq!(user.check_role(Role::Viewer), Err(Denied::Role(Role::Viewer)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_viewer_sees_every_virtual_host_and_the_management_tag_only_its_own_and_neither_reads() {
    let world = World::with(QueueSpec::default()).await;
    for (role, tags, surveys) in [
        (Role::Viewer, &[][..], [true, true]),
        (Role::Client, &["management"], [true, false]),
        (Role::Client, &[], [false, false]),
    ] {
        let user = sign_in(&world, role, tags, Permission::default()).await;
        assert_eq!([DEFAULT_VHOST, "elsewhere"].map(|vhost| user.may_survey(vhost)), surveys);
        assert_eq!(user.may_see(DEFAULT_VHOST, b"q"), role == Role::Viewer);
        assert_eq!(user.queues().inspect(world.id("q")).await.is_ok(), surveys[0]);
        assert_eq!(user.check_queue(Right::Read, world.id("q")), READ_QUEUE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_right_on_a_stream_reaches_its_first_group_and_no_later_one() {
    let world = World::with(QueueSpec::default()).await;
    let (queues, streams) = (world.broker().queues(), world.broker().streams());
    streams.convert(&queues.get(DEFAULT_VHOST, "q").unwrap(), Some("first")).await.unwrap();
    let stream = queues.get(DEFAULT_VHOST, "q").unwrap();
    streams.create_group(&stream, "later", StreamStart::First, QueueSpec::default()).await.unwrap();
    for (pattern, group, is_allowed) in
        [("^q$", "q::first", true), ("^q$", "q::later", false), ("^x$", "q::first", false)]
    {
        let (user, group) =
            (client_with(&world, names(pattern, "", pattern)).await, queues.get(DEFAULT_VHOST, group).unwrap());
        assert_eq!(user.check_queue(Right::Read, group.id), if is_allowed { Ok(()) } else { READ_QUEUE });
        let updated = user.queues().update(&group, |spec| spec.ack_timeout_ms += 1).await;
        assert_eq!(denial(updated), if is_allowed { Ok(()) } else { CONFIGURE_QUEUE });
    }
}

#[tokio::test(start_paused = true)]
async fn only_an_exclusive_queue_with_the_name_of_one_is_an_address_for_replies() {
    let world = World::alone().await;
    let [replies, lasting, gone] = ["a", "b", "c"].map(|end| format!("{REPLY_QUEUE_PREFIX}{end}"));
    let (asking, answering) =
        (client_with(&world, Permission::default()).await, client_with(&world, Permission::default()).await);
    let connection = User::new(&asking);
    let exclusive = spec(|spec| spec.exclusive_to = Some(connection.client.id()));
    assert_eq!(declare(&asking, &replies, exclusive.clone()).await, Ok(()));
    assert_eq!(declare(&asking, "mine", exclusive.clone()).await, CONFIGURE_QUEUE);
    assert_eq!(declare(&asking, &lasting, QueueSpec::default()).await, CONFIGURE_QUEUE);
    world.declare("mine", exclusive).await;
    world.declare(&lasting, QueueSpec::default()).await;

    let read = |user: &Broker, name: &str| user.check_queue(Right::Read, world.id(name));
    assert_eq!(
        [read(&asking, &replies), read(&answering, &replies), read(&asking, "mine")],
        [Ok(()), READ_QUEUE, READ_QUEUE]
    );
    let sent = [&replies, &gone, &lasting, "mine", "missing"].map(|name| send(&answering, "", name));
    assert_eq!(sent, [Ok(()), Ok(()), WRITE_QUEUE, WRITE_QUEUE, WRITE_QUEUE]);
    assert_eq!(send(&sign_in(&world, Role::Viewer, &[], Permission::default()).await, "", &replies), WRITE_QUEUE);
}

#[tokio::test(start_paused = true)]
async fn a_topic_is_checked_by_whichever_way_it_is_reached() {
    let world = with_exchanges().await;
    world.broker().topology().bind(binding("amq.fanout", "", Target::Exchange(TOPIC_EXCHANGE.into()))).await.unwrap();
    let [own, other] = ["own/1", "other/1"].map(|topic| format!("{TOPIC_AS_QUEUE_PREFIX}{topic}"));
    let user = client_with(&world, Permission { write: "fanout|plain".into(), ..topics(&["own/#"], &[]) }).await;
    for (exchange, own, other) in
        [(TOPIC_EXCHANGE, "own.1", "other.1"), ("amq.fanout", "own.1", "other.1"), ("", &own, &other)]
    {
        assert_eq!([send(&user, exchange, own), send(&user, exchange, other)], [Ok(()), WRITE_TOPIC], "{exchange}");
    }
    assert_eq!([send(&user, "plain", "other.1"), send(&user, "bridge", "own.1")], [Ok(()), WRITE_EXCHANGE]);

    // Who has no list of topics may use the bindings that others have made.
    let user = client_with(&world, names("", "fanout", "")).await;
    assert_eq!([send(&user, "amq.fanout", "any"), send(&user, TOPIC_EXCHANGE, "any")], [Ok(()), WRITE_TOPIC]);
}

#[tokio::test(start_paused = true)]
async fn a_rule_on_routing_keys_narrows_publishing_and_binding_on_its_own_exchange() {
    let world = with_exchanges().await;
    for (exchange, other) in [("plain", TOPIC_EXCHANGE), (TOPIC_EXCHANGE, "plain")] {
        let routing_keys = [(exchange.into(), KeyPermission { write: "^out".into(), read: "^in".into() })].into();
        let user = client_with(&world, Permission { routing_keys, ..names(".*", ".*", ".*") }).await;
        let sent = [send(&user, exchange, "out.1"), send(&user, exchange, "in.1"), send(&user, other, "in.1")];
        assert_eq!(sent, [Ok(()), WRITE_TOPIC, Ok(())]);
        assert_eq!(bind(&user, exchange, "in.*", "q").await, Ok(()));
        assert_eq!(bind(&user, exchange, "out.*", "q").await, READ_TOPIC);
        assert_eq!(declare(&user, "keeps keys", dead_lettering(Some(exchange), None)).await, WRITE_TOPIC);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_target_needs_the_right_to_all_that_the_letters_could_reach() {
    let world = with_exchanges().await;
    let (narrow, all) = (topics(&["own/#"], &[]), names(".*", ".*", ".*"));
    let some_names = names(".*", "^(q|plain|bridge)$", ".*");
    let cases = [
        (&some_names, Some(""), Some("q"), Ok(())),
        (&some_names, Some(""), Some("other"), WRITE_QUEUE),
        (&some_names, Some(""), None, WRITE_QUEUE),
        (&some_names, Some("amq.direct"), None, WRITE_EXCHANGE),
        (&some_names, Some(TOPIC_EXCHANGE), None, WRITE_TOPIC),
        (&some_names, Some("bridge"), None, Ok(())),
        (&some_names, Some("bridge"), Some("other.1"), Ok(())),
        (&names(".*", ".*", ""), Some("plain"), None, READ_QUEUE),
        (&all, Some(""), None, Ok(())),
        (&all, Some(TOPIC_EXCHANGE), None, Ok(())),
        (&all, None, Some("key"), Err(Denied::Role(Role::Administrator))),
        (&narrow, Some(""), Some("other"), Ok(())),
        (&narrow, Some(""), None, WRITE_TOPIC),
        (&narrow, Some("plain"), None, Ok(())),
        (&narrow, Some("plain"), Some("other.1"), Ok(())),
        (&narrow, Some("bridge"), None, WRITE_TOPIC),
        (&narrow, Some("bridge"), Some("own.1"), Ok(())),
        (&narrow, Some("bridge"), Some("other.1"), WRITE_TOPIC),
    ];
    for (number, (permission, exchange, key, expected)) in cases.into_iter().enumerate() {
        let user = client_with(&world, permission.clone()).await;
        let declared = declare(&user, &number.to_string(), dead_lettering(exchange, key)).await;
        assert_eq!(declared, expected, "{exchange:?} {key:?} {permission:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_to_a_queue_needs_rights_only_for_what_it_changes() {
    let world = World::with(dead_lettering_to("dead", |spec| spec.topic_filter = Some("old/#".into()))).await;
    let trigger =
        |queue| Trigger { text: String::new(), messages: vec![Message::new(&to_queue(queue, ""))], debounce_ms: None };
    world.update("q", move |spec| spec.trigger = Some(trigger("old"))).await;
    let user = client_with(&world, Permission { write: "^(q|own)$".into(), ..topics(&[], &["own/#"]) }).await;
    let queue = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
    let queues = user.queues();

    assert_eq!(denial(queues.update(&queue, |spec| spec.max_length = Some(1)).await), Ok(()));
    for (name, to_topics, to_queues) in [("other", READ_TOPIC, WRITE_QUEUE), ("own", Ok(()), Ok(()))] {
        assert_eq!(denial(queues.update(&queue, move |it| it.topic_filter = Some(name.into())).await), to_topics);
        assert_eq!(denial(queues.update(&queue, move |it| it.trigger = Some(trigger(name))).await), to_queues);
        assert_eq!(
            denial(queues.update(&queue, move |it| it.dead_letter_routing_key = Some(name.into())).await),
            to_queues
        );
    }
    assert_eq!(
        denial(queues.update(&queue, |it| (it.dead_letter_exchange, it.dead_letter_routing_key) = (None, None)).await),
        Ok(())
    );
}

#[tokio::test(start_paused = true)]
async fn a_binding_needs_its_source_its_target_and_whatever_its_keys_could_reach_as_dead_letters() {
    let world = with_exchanges().await;
    world.declare("to queues", dead_lettering(Some(""), None)).await;
    world.declare("to topics", dead_lettering(Some(TOPIC_EXCHANGE), None)).await;
    let permission = Permission { write: "^(q|to .*)$".into(), read: "plain".into(), ..topics(&["own/#"], &["own/#"]) };
    let user = client_with(&world, permission).await;
    for (source, key, queue, expected) in [
        ("plain", "any", "q", Ok(())),
        ("bridge", "any", "q", READ_EXCHANGE),
        ("plain", "any", "other", WRITE_QUEUE),
        (TOPIC_EXCHANGE, "own.*", "q", Ok(())),
        (TOPIC_EXCHANGE, "#", "q", READ_TOPIC),
        ("plain", "any", "to queues", WRITE_QUEUE),
        (TOPIC_EXCHANGE, "own.*", "to queues", WRITE_QUEUE),
        ("plain", "any", "to topics", WRITE_TOPIC),
        (TOPIC_EXCHANGE, "own.*", "to topics", Ok(())),
    ] {
        assert_eq!(bind(&user, source, key, queue).await, expected, "{source} {key} {queue}");
    }
    for (filter, expected) in [("own/+", Ok(())), ("+/1", READ_TOPIC)] {
        assert_eq!(denial(user.topology().bind(Binding::filter(DEFAULT_VHOST, "q", filter)).await), expected);
    }
    let onward = binding("plain", "any", Target::Exchange("amq.direct".into()));
    assert_eq!(denial(user.topology().bind(onward).await), WRITE_EXCHANGE);
}

#[tokio::test(start_paused = true)]
async fn an_alternate_exchange_needs_the_rights_of_a_binding_to_it() {
    let world = with_exchanges().await;
    let exchange =
        Exchange { alternate: Some("plain".into()), ..Exchange::new(DEFAULT_VHOST, "new", ExchangeKind::Direct) };
    for (permission, expected) in [
        (names("", "plain", "new"), Err(Denied::Exchange(Right::Configure))),
        (names("new", "", "new"), WRITE_EXCHANGE),
        (names("new", "plain", ""), READ_EXCHANGE),
        (names("new", "plain", "new"), Ok(())),
    ] {
        let user = client_with(&world, permission).await;
        assert_eq!(denial(user.topology().declare_exchange(exchange.clone()).await), expected);
    }
}

async fn open_session(user: &Broker, expiry_s: u32) -> Session {
    Session::open(user, SessionOptions { expiry_s, ..crate::sessions::options("device", 1) }).await.unwrap().0
}

#[tokio::test(start_paused = true)]
async fn a_session_subscribes_only_within_its_topics() {
    let world = World::alone().await;
    let user = client_with(&world, topics(&[], &["own/#", "#deny own/secret"])).await;
    for (expiry_s, prefix) in [(0, ""), (0, "$share/g/"), (600, "")] {
        let mut session = open_session(&user, expiry_s).await;
        for (filter, is_allowed) in [("own/1", true), ("own/+", false), ("own/secret", false), ("other", false)] {
            let (text, options) = (format!("{prefix}{filter}"), SubscriptionOptions { qos: 1, ..Default::default() });
            assert_eq!(session.subscribe(&text, options).await.is_ok(), is_allowed, "{text}");
        }
        session.close(Parting::default()).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_resumed_session_loses_the_subscriptions_that_its_user_may_no_longer_have() {
    let world = World::alone().await;
    let mut session = open_session(&client_with(&world, topics(&[], &["#"])).await, 600).await;
    for topic in ["kept", "lost"] {
        session.subscribe(topic, SubscriptionOptions { qos: 1, ..Default::default() }).await.unwrap();
    }
    session.flush().await.unwrap();
    session.close(Parting::default()).await;

    let mut session = open_session(&client_with(&world, topics(&[], &["kept"])).await, 600).await;

    assert_eq!([session.unsubscribe("kept").await, session.unsubscribe("lost").await], [true, false]);
}

#[tokio::test(start_paused = true)]
async fn client_events_go_only_to_a_subscriber_whose_permission_names_them() {
    const EVENT: &str = "$SYS/brokers/node/clients/a/connected";
    for (read, gets_events) in [("#", false), ("$SYS/#", true)] {
        let world = World::alone().await;
        let user = client_with(&world, topics(&["#"], &[read])).await;
        assert_eq!(send(&user, "amq.direct", &EVENT.replace('/', ".")), WRITE_TOPIC);
        let mut subscriber = User::new(&user);
        let only_events = Pattern::from_filter("$SYS/brokers/#").unwrap();
        assert_eq!(subscriber.client.check_subscription(&only_events).is_ok(), gets_events);
        subscriber
            .client
            .subscribe(1, Pattern::from_filter("$SYS/#").unwrap(), SubscribeOptions::default())
            .await
            .unwrap();
        subscriber.client.flush().await;

        for topic in [EVENT, "$SYS/other"] {
            world.user().publish(to_topic(topic, "")).await.unwrap();
        }

        let events = subscriber.events().await;
        assert_eq!(
            events.iter().filter(|event| matches!(event, Event::Topic(_))).count(),
            1 + usize::from(gets_events)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_trace_shows_a_body_only_to_someone_who_could_read_it_in_a_queue_or_on_its_topic() {
    const EVENT: &str = "$SYS/brokers/node/clients/a/connected";
    for (queues, filter, shown) in
        [("", "t", &["topic"][..]), ("^q$", "none", &["queue"]), ("", "#", &["topic"]), ("", "$SYS/#", &["event"])]
    {
        let world = World::with(QueueSpec::default()).await;
        let viewer =
            sign_in(&world, Role::Viewer, &[], Permission { read: queues.into(), ..topics(&[], &[filter]) }).await;
        let mut everything = TraceFilter::default();
        everything.vhost = DEFAULT_VHOST.into();
        viewer.traces().follow(1, everything.clone()).await.unwrap();
        for parts in [to_queue("q", "queue"), to_topic("t", "topic"), to_topic(EVENT, "event")] {
            world.user().publish(parts).await.unwrap();
        }

        let page = viewer.traces().follow(1, everything).await.unwrap();

        let bodies = page.events.iter().filter_map(|event| event.message.as_ref()?.body.as_deref());
        assert_eq!(bodies.map(String::from_utf8_lossy).collect::<Vec<_>>(), shown);
    }
}

#[tokio::test(start_paused = true)]
async fn a_string_is_written_and_read_by_the_rights_on_its_name() {
    let world = World::alone().await;
    let user = client_with(&world, names("", "^(out|both)$", "^(in|both)$")).await;
    let set = async |by: &Broker, name: &str| {
        let (mut writing, string) =
            (StringTransaction::default(), StoredString { value: "v".into(), expires_at: None });
        writing.write(DEFAULT_VHOST, name.as_bytes(), Some(string)).unwrap();
        by.commit(writing.transaction).await.is_ok()
    };
    for (name, expected) in [("in", (false, true)), ("out", (true, false)), ("both", (true, true))] {
        assert!(set(world.broker(), name).await);
        assert_eq!(
            (set(&user, name).await, user.strings().get(DEFAULT_VHOST, name.as_bytes()).await.is_ok()),
            expected
        );
    }
}
