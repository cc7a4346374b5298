//! `triq bench`: a load generator for any MQTT, Redis or AMQP broker.
//!
//! The benchmark has clients of its own, on one thread, because it must cost less than the broker that it shares a
//! machine with.

mod amqp;
mod connection;
mod load;
mod mqtt;
mod options;
mod resp;
mod score;
mod shapes;

use std::io::IsTerminal;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::{JoinSet, LocalSet};

use connection::{Connection, Consumer, Producer};
use load::{Load, Receiving};
pub(crate) use options::BenchArguments;
use options::{Endpoint, Scheme, Shape};
use score::Report;

use crate::Failure;

/// With all confirmed and nothing arriving for this long, what has not come counts as missing.
const STRAGGLER_WAIT: Duration = Duration::from_secs(5);
const STALL_WAIT: Duration = Duration::from_secs(60);

type Receiver = (Connection, Box<dyn Consumer>, Receiving);

pub(crate) fn run(arguments: &BenchArguments) -> Result<(), Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (report, _held) = match arguments.shape {
        Some(shape) => LocalSet::new().block_on(&runtime, shapes::run(arguments, shape))?,
        None => (LocalSet::new().block_on(&runtime, bench(arguments))?, Vec::new()),
    };
    if arguments.json {
        println!("{}", serde_json::to_string(&report)?);
    } else {
        let unit = arguments.shape.map_or("messages", Shape::unit);
        println!("{} {unit} in {:.2} s: {:.0} a second", report.messages, report.seconds, report.rate);
        if let Some(at) = &report.latency_ms {
            println!("latency in ms: median {}, 99% {}, 99.9% {}, most {}", at.p50, at.p99, at.p999, at.max);
        }
    }
    if arguments.hold {
        runtime.block_on(tokio::signal::ctrl_c())?;
    }
    let Report { missing, duplicates, damaged, .. } = report;
    if duplicates + damaged > 0 || (missing > 0 && !arguments.existing) {
        return Err(format!("{missing} messages are missing, {duplicates} came twice and {damaged} are damaged").into());
    }
    Ok(())
}

fn check(arguments: &BenchArguments, receive: &Endpoint) -> Result<(), &'static str> {
    let sides = [arguments.producers, arguments.consumers];
    let on_topics = arguments.topic_qos.is_some();
    let needs_amqp = arguments.keys.is_some()
        || arguments.message_ids
        || !(arguments.argument.is_empty() && arguments.header.is_empty());
    if sides == [0, 0] || sides.iter().any(|side| (1..arguments.queues).contains(side)) {
        Err("each queue needs a producer and a consumer, or no queue does")
    } else if sides.contains(&0) && arguments.queue.is_none() {
        Err("filling or draining needs --queue")
    } else if on_topics
        && (arguments.consumers != arguments.queues || [arguments.send.scheme, receive.scheme] != [Scheme::Mqtt; 2])
    {
        Err("--topic-qos needs MQTT on both sides, and as many consumers as queues")
    } else if needs_amqp && arguments.send.scheme != Scheme::Amqp {
        Err("--argument, --header, --keys and --message-ids need an amqp:// URL")
    } else if arguments.groups.is_some() && arguments.send.scheme == Scheme::Mqtt {
        Err("--groups needs an amqp:// or redis:// URL")
    } else if arguments.uses_streams() && arguments.consumers > arguments.queues {
        Err("each reader of a stream gets all of it: give one consumer for each stream, or --groups")
    } else if arguments.queue.as_ref().is_some_and(|name| name.len() > 200) {
        Err("--queue is too long")
    } else {
        Ok(())
    }
}

async fn bench(arguments: &BenchArguments) -> Result<Report, Failure> {
    let receive = arguments.receive.as_ref().unwrap_or(&arguments.send);
    check(arguments, receive)?;
    let name = arguments.queue.clone().unwrap_or_else(|| format!("bench{:04x}", fastrand::u16(..)));
    let queues: Vec<String> = (0..arguments.queues).map(|number| format!("{name}-{number}")).collect();
    let makes_queues = !arguments.existing && arguments.topic_qos.is_none();
    let setup =
        arguments.setup.iter().chain([&arguments.send, receive]).find(|endpoint| endpoint.scheme != Scheme::Mqtt);
    match setup {
        _ if !makes_queues => {}
        Some(setup) if setup.scheme == Scheme::Amqp => amqp::declare(setup, &queues, arguments).await?,
        Some(setup) => resp::declare(setup, &queues, arguments.groups).await?,
        None => {
            return Err("MQTT cannot make a regular queue: give --setup URL, or --topic-qos for plain topics".into());
        }
    }
    let report = measure(arguments, receive, &queues).await;
    let removed = match setup.filter(|_| makes_queues && arguments.queue.is_none()) {
        Some(setup) if setup.scheme == Scheme::Amqp => amqp::delete(setup, &queues).await,
        Some(setup) => resp::delete(setup, &queues).await,
        None => Ok(()),
    };
    removed.unwrap_or_else(|failure| eprintln!("triq: the queues {name}-* are left behind: {failure}"));
    report
}

async fn measure(arguments: &BenchArguments, receive: &Endpoint, queues: &[String]) -> Result<Report, Failure> {
    let (mut producers, mut consumers) = (Vec::new(), Vec::new());
    for queue in queues.iter().cycle().take(arguments.producers.into()) {
        producers.push(open_producer(arguments, queue).await?);
    }
    if let Some(groups) = arguments.groups {
        for group in 0..groups {
            let (connection, consumer) = open_consumer(arguments, receive, &queues[0], Some(group)).await?;
            consumers.push((connection, consumer, Receiving::Copy(group.into())));
        }
        return drive(arguments, arguments.messages.saturating_mul(groups.into()), producers, consumers).await;
    }
    for queue in queues.iter().cycle().take(arguments.consumers.into()) {
        let (connection, consumer) = open_consumer(arguments, receive, queue, None).await?;
        consumers.push((connection, consumer, Receiving::Any));
    }
    drive(arguments, arguments.messages, producers, consumers).await
}

/// Runs connected clients until all is confirmed, and the consumers have had `expected` deliveries between them.
async fn drive(
    arguments: &BenchArguments,
    expected: u64,
    producers: Vec<(Connection, Box<dyn Producer>)>,
    consumers: Vec<Receiver>,
) -> Result<Report, Failure> {
    let (producers_count, consumers_count) = (producers.len().try_into()?, consumers.len().try_into()?);
    let arguments = &BenchArguments { producers: producers_count, consumers: consumers_count, ..arguments.clone() };
    let load = Rc::new(Load::new(arguments, expected));
    let mut tasks = JoinSet::new();
    for ((connection, producer), number) in producers.into_iter().zip(0..) {
        let load = load.clone();
        tasks.spawn_local(async move { load.produce(number, connection, producer).await });
    }
    for (connection, consumer, receiving) in consumers {
        let load = load.clone();
        tasks.spawn_local(async move { load.consume(connection, consumer, receiving).await });
    }
    let mut seconds = tokio::time::interval(Duration::from_secs(1));
    while !tasks.is_empty() {
        tokio::select! {
            Some(ended) = tasks.join_next() => ended??,
            _ = seconds.tick() => watch(&load)?,
        }
    }
    let elapsed = load.progressed_at.get() - load.started;
    Ok(load.score.borrow().report(elapsed, arguments.consumers > 0, arguments.producers > 0))
}

/// Shows progress, and ends a run that makes none.
fn watch(load: &Load) -> Result<(), Failure> {
    let (score, arguments) = (load.score.borrow(), &load.arguments);
    let progress = format!("{} confirmed and {} received of {}", score.confirmed, score.received, arguments.messages);
    if std::io::stderr().is_terminal() && score.confirmed + score.received > 0 {
        eprintln!("{:4} s: {progress}", load.started.elapsed().as_secs());
    }
    let quiet = load.progressed_at.get().elapsed();
    if quiet > STRAGGLER_WAIT && (arguments.producers == 0 || score.confirmed == arguments.messages) {
        load.end();
    }
    if quiet > STALL_WAIT { Err(format!("stalled with {progress}").into()) } else { Ok(()) }
}

fn mqtt_topic(arguments: &BenchArguments, queue: &str) -> (String, u8) {
    arguments.topic_qos.map_or_else(|| (format!("$queue/{queue}"), 1), |qos| (queue.into(), qos))
}

async fn open_producer(arguments: &BenchArguments, queue: &str) -> Result<(Connection, Box<dyn Producer>), Failure> {
    fn boxed((connection, producer): (Connection, impl Producer + 'static)) -> (Connection, Box<dyn Producer>) {
        (connection, Box::new(producer))
    }
    let (endpoint, (topic, qos)) = (&arguments.send, mqtt_topic(arguments, queue));
    Ok(match endpoint.scheme {
        Scheme::Amqp => boxed(amqp::Publisher::open(endpoint, queue, arguments).await?),
        Scheme::Redis => boxed(resp::Publisher::open(endpoint, queue, arguments).await?),
        Scheme::Mqtt => boxed(mqtt::Publisher::open(endpoint, &mqtt::Session::clean(), &[topic], qos).await?),
    })
}

async fn open_consumer(
    arguments: &BenchArguments,
    endpoint: &Endpoint,
    queue: &str,
    group: Option<u16>,
) -> Result<(Connection, Box<dyn Consumer>), Failure> {
    fn boxed((connection, consumer): (Connection, impl Consumer + 'static)) -> (Connection, Box<dyn Consumer>) {
        (connection, Box::new(consumer))
    }
    let (topic, qos) = mqtt_topic(arguments, queue);
    Ok(match endpoint.scheme {
        Scheme::Amqp => {
            let queue = group.map_or_else(|| queue.into(), |group| amqp::group_queue(queue, group));
            boxed(amqp::Subscriber::open(endpoint, &queue, arguments).await?)
        }
        Scheme::Redis => boxed(resp::Subscriber::open(endpoint, queue, group, arguments.window).await?),
        Scheme::Mqtt => boxed(mqtt::Subscriber::open(endpoint, &topic, qos, arguments.window).await?),
    })
}
