//! The workloads of `--shape`: many small things, as a fleet of devices or an RPC service makes them.
//!
//! All MQTT is version 5 at QoS 1. Device `n` of the fleet `f` has the client id `f-n`.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::connection::{Connection, Producer};
use super::load::Receiving;
use super::mqtt::{self, Session};
use super::options::{BenchArguments, Endpoint, Scheme, Shape};
use super::score::Report;
use super::{Receiver, STALL_WAIT, amqp, drive};
use crate::Failure;

/// How many devices connect at a time, where that is not what is measured.
const CONNECTING: u16 = 200;
/// How many unacknowledged messages each subscriber takes.
const RECEIVE_MAXIMUM: u16 = 1000;
/// How long the sessions of a named fleet, and of any other, outlive their connections.
const NAMED_EXPIRY_S: u32 = 7 * 24 * 3600;
const UNNAMED_EXPIRY_S: u32 = 60;
/// Retained messages are spread over this many values of the level that the filters leave open.
const SITES: u64 = 100;
const RESUME_PAUSE: Duration = Duration::from_millis(200);

struct Fleet<'a> {
    arguments: &'a BenchArguments,
    name: String,
    devices: u64,
}

/// Also returns the connections that are to stay open with `--hold`.
pub(super) async fn run(arguments: &BenchArguments, shape: Shape) -> Result<(Report, Vec<Connection>), Failure> {
    check(arguments, shape)?;
    crate::admission::raise_file_limit();
    let name = arguments.fleet.clone().unwrap_or_else(|| format!("b{:06x}", fastrand::u32(..1 << 24)));
    let fleet = Fleet { arguments, name, devices: arguments.devices.into() };
    let report = match shape {
        Shape::Onboard => return fleet.onboard().await,
        Shape::Commands => {
            let topics = (0..fleet.devices).map(|device| fleet.command_topic(device)).collect();
            fleet
                .send_to_devices(topics, |device| fleet.command_topic(device), |it| Receiving::Turn(it, fleet.devices))
                .await
        }
        Shape::Broadcast => {
            let topic = format!("{}/all/command", fleet.name);
            fleet.send_to_devices(vec![topic.clone()], |_| topic.clone(), Receiving::Copy).await
        }
        Shape::Telemetry => fleet.telemetry().await,
        Shape::Resume => fleet.resume().await,
        Shape::Retained => fleet.retained().await,
        Shape::TemporaryQueues => temporary_queues(arguments).await,
    };
    Ok((report?, Vec::new()))
}

fn check(arguments: &BenchArguments, shape: Shape) -> Result<(), &'static str> {
    let scheme = if shape == Shape::TemporaryQueues { Scheme::Amqp } else { Scheme::Mqtt };
    let stays_connected = !arguments.offline && shape != Shape::Retained && shape != Shape::TemporaryQueues;
    if arguments.receive.iter().chain([&arguments.send]).any(|endpoint| endpoint.scheme != scheme) {
        Err("temporary-queues needs an amqp:// URL, and the other shapes mqtt://")
    } else if arguments.offline && !matches!(shape, Shape::Onboard | Shape::Commands | Shape::Broadcast) {
        Err("--offline is for onboard, commands and broadcast")
    } else if (arguments.hold || arguments.shared_topic) && shape != Shape::Onboard {
        Err("--hold and --shared-topic are for onboard")
    } else if shape == Shape::Resume && arguments.fleet.is_none() {
        Err("resume needs --fleet")
    } else if stays_connected && arguments.devices > u16::MAX.into() {
        Err("over 65535 devices need --offline")
    } else if arguments.fleet.as_ref().is_some_and(|name| name.len() > 200) {
        Err("--fleet is too long")
    } else {
        Ok(())
    }
}

/// Has the workers share out the numbers below `count`, and times each step.
async fn in_turn<W, T>(
    workers: &mut [W],
    count: u64,
    step: impl AsyncFn(&mut W, u64) -> Result<T, Failure>,
) -> Result<(Report, Vec<T>), Failure> {
    let (next, started, steps) = (Cell::new(0), Instant::now(), RefCell::new(super::score::Steps::new(count)));
    let work = workers.iter_mut().map(async |worker| {
        let mut results = Vec::new();
        while let number = next.replace(next.get() + 1)
            && number < count
        {
            let began = Instant::now();
            let result = tokio::time::timeout(STALL_WAIT, step(worker, number)).await;
            results.push(result.map_err(|_| format!("stalled at number {number} of {count}"))??);
            steps.borrow_mut().record(began.elapsed(), started.elapsed());
        }
        Ok::<_, Failure>(results)
    });
    let results = try_join_all(work).await?;
    Ok((steps.borrow().report(started.elapsed()), results.into_iter().flatten().collect()))
}

impl Fleet<'_> {
    fn command_topic(&self, device: u64) -> String {
        format!("{}/{device}/command", self.name)
    }

    /// Where subscribers connect.
    fn receiving_end(&self) -> &Endpoint {
        self.arguments.receive.as_ref().unwrap_or(&self.arguments.send)
    }

    fn session(&self, id: impl std::fmt::Display) -> Session {
        let expiry_s = match (self.arguments.clean, &self.arguments.fleet) {
            (true, _) => 0,
            (false, Some(_)) => NAMED_EXPIRY_S,
            (false, None) => UNNAMED_EXPIRY_S,
        };
        Session { id: format!("{}-{id}", self.name), expiry_s, resumes: false }
    }

    async fn subscriber(&self, id: impl std::fmt::Display, filter: &str) -> Result<Connection, Failure> {
        let (mut connection, _) = mqtt::open(self.receiving_end(), &self.session(id), RECEIVE_MAXIMUM).await?;
        mqtt::subscribe(&mut connection, filter, 1).await?;
        Ok(connection)
    }

    async fn for_each_device<T>(&self, step: impl AsyncFn(u64) -> Result<T, Failure>) -> Result<Vec<T>, Failure> {
        Ok(in_turn(&mut [(); CONNECTING as usize], self.devices, async |(), device| step(device).await).await?.1)
    }

    async fn onboard(&self) -> Result<(Report, Vec<Connection>), Failure> {
        let join = async |(): &mut (), device| {
            let topic = match self.arguments.shared_topic {
                true => format!("{}/all/command", self.name),
                false => self.command_topic(device),
            };
            let connection = self.subscriber(device, &topic).await?;
            if self.arguments.offline { mqtt::leave(connection).await.map(|()| None) } else { Ok(Some(connection)) }
        };
        let (report, connections) = in_turn(&mut vec![(); self.arguments.window.into()], self.devices, join).await?;
        Ok((report, connections.into_iter().flatten().collect()))
    }

    /// One publisher goes round `topics`.
    async fn send_to_devices(
        &self,
        topics: Vec<String>,
        filter: impl Fn(u64) -> String,
        receiving: impl Fn(u64) -> Receiving,
    ) -> Result<Report, Failure> {
        let device = async |device| Ok(receiver(self.subscriber(device, &filter(device)).await?, receiving(device)));
        let devices = if self.arguments.offline { Vec::new() } else { self.for_each_device(device).await? };
        let publisher = self.publisher(&Session::clean(), &topics).await?;
        let copies = if let Receiving::Copy(_) = receiving(0) { devices.len().max(1) } else { 1 };
        drive(self.arguments, self.arguments.messages * copies as u64, vec![publisher], devices).await
    }

    async fn publisher(
        &self,
        session: &Session,
        topics: &[String],
    ) -> Result<(Connection, Box<dyn Producer>), Failure> {
        let (connection, publisher) = mqtt::Publisher::open(&self.arguments.send, session, topics, 1).await?;
        Ok((connection, Box::new(publisher)))
    }

    async fn telemetry(&self) -> Result<Report, Failure> {
        let collector = self.subscriber("collector", &format!("{}/+/telemetry", self.name)).await?;
        let device =
            async |device| self.publisher(&self.session(device), &[format!("{}/{device}/telemetry", self.name)]).await;
        let devices = self.for_each_device(device).await?;
        drive(self.arguments, self.arguments.messages, devices, vec![receiver(collector, Receiving::Any)]).await
    }

    /// The time includes connecting, which is tried again for as long as the broker refuses it.
    async fn resume(&self) -> Result<Report, Failure> {
        let started = Instant::now();
        let device = async |device| {
            let session = Session { resumes: true, ..self.session(device) };
            loop {
                match mqtt::open(self.receiving_end(), &session, RECEIVE_MAXIMUM).await {
                    Ok((_, accepted)) if !accepted.has_session => {
                        return Err(format!("{} has no session", session.id).into());
                    }
                    Ok((connection, _)) => return Ok(receiver(connection, Receiving::Copy(device))),
                    Err(failure) if started.elapsed() > STALL_WAIT => return Err(failure),
                    Err(_) => tokio::time::sleep(RESUME_PAUSE).await,
                }
            }
        };
        let (devices, connecting) = (self.for_each_device(device).await?, started.elapsed());
        let report = drive(self.arguments, self.arguments.messages, Vec::new(), devices).await?;
        let seconds = report.seconds + connecting.as_secs_f64();
        Ok(Report { seconds, rate: report.messages as f64 / seconds, ..report })
    }

    async fn retained(&self) -> Result<Report, Failure> {
        let body = vec![b'x'; self.arguments.size as usize];
        let topics = || (0..self.devices).map(|device| format!("{}/{}/{device}/state", self.name, device % SITES));
        mqtt::retain_all(&self.arguments.send, topics(), &body).await?;
        let mut clients = Vec::new();
        for _ in 0..self.arguments.window {
            clients.push(mqtt::open(self.receiving_end(), &Session::clean(), RECEIVE_MAXIMUM).await?.0);
        }
        let look_up = async |client: &mut Connection, _| {
            let filter = format!("{}/+/{}/state", self.name, fastrand::u64(..self.devices));
            match mqtt::fetch_retained(client, &filter).await? == body {
                true => Ok(()),
                false => Err(format!("{filter} gave another message than was retained").into()),
            }
        };
        let measured = in_turn(&mut clients, self.arguments.messages, look_up).await;
        if self.arguments.fleet.is_none() {
            mqtt::retain_all(&self.arguments.send, topics(), b"").await?;
        }
        Ok(measured?.0)
    }
}

fn receiver(connection: Connection, receiving: Receiving) -> Receiver {
    (connection, Box::new(mqtt::Subscriber), receiving)
}

async fn temporary_queues(arguments: &BenchArguments) -> Result<Report, Failure> {
    let (mut clients, run) = (Vec::new(), fastrand::u32(..));
    for _ in 0..arguments.window {
        clients.push(amqp::open(&arguments.send).await?);
    }
    let cycle =
        async |client: &mut Connection, number| amqp::use_briefly(client, &format!("b{run:08x}-{number}")).await;
    Ok(in_turn(&mut clients, arguments.messages, cycle).await?.0)
}
