//! [`Load`]: the loops of producers and consumers, whatever their protocol.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::connection::{Connection, Consumer, Producer};
use super::options::BenchArguments;
use super::score::{self, Score};
use crate::Failure;

/// Bodies are cut from this much noise, each at another place, so that they do not compress.
const NOISE_BYTES: usize = 4 << 20;
/// A producer stops adding to its write buffer here, so that the broker can start while it goes on.
const WRITE_BYTES: usize = 256 << 10;

/// Which messages a consumer is to get.
#[derive(Clone, Copy)]
pub(super) enum Receiving {
    /// Any that no other consumer gets.
    Any,
    /// Those whose number leaves the first of these when it is divided by the second.
    Turn(u64, u64),
    /// Any, whoever else gets them. Each such consumer has a number of its own.
    Copy(u64),
}

pub(super) struct Load {
    pub arguments: BenchArguments,
    pub score: RefCell<Score>,
    pub started: Instant,
    /// When a message was last confirmed or received, or an acknowledgement answered.
    pub progressed_at: Cell<Instant>,
    pub over: Cell<bool>,
    /// Woken when consumers have received something, and when the run is over.
    pub news: Notify,
    noise: Vec<u8>,
}

impl Load {
    pub(super) fn new(arguments: &BenchArguments, expected: u64) -> Self {
        let mut noise = vec![0; NOISE_BYTES + arguments.size as usize];
        fastrand::fill(&mut noise);
        let (score, started) =
            (Score::new(arguments.messages, expected, arguments.size as usize).into(), Instant::now());
        Self {
            arguments: arguments.clone(),
            score,
            started,
            progressed_at: started.into(),
            over: false.into(),
            news: Notify::new(),
            noise,
        }
    }

    pub(super) fn end(&self) {
        self.over.set(true);
        self.news.notify_waiters();
    }

    pub(super) async fn produce(
        &self,
        number: u16,
        mut connection: Connection,
        mut producer: Box<dyn Producer>,
    ) -> Result<(), Failure> {
        let (arguments, producers) = (&self.arguments, u64::from(self.arguments.producers));
        let quota = (arguments.messages + u64::from(number)) / producers;
        let window = producer.window_max().min(arguments.window.into());
        // Nothing confirms QoS 0, so there the window is over what has not been received.
        let unconfirmed = arguments.topic_qos == Some(0);
        let due = |sent: u64| {
            arguments
                .rate
                .map(|rate| Duration::from_secs_f64((sent * producers + u64::from(number)) as f64 / rate as f64))
        };
        let mut body = self.noise[..arguments.size as usize].to_vec();
        let (mut sent, mut confirmed) = (0, 0);
        while confirmed < quota {
            let now = self.started.elapsed();
            let may_send = |sent| sent < quota && sent - confirmed < window;
            while may_send(sent) && connection.output.len() < WRITE_BYTES && due(sent).is_none_or(|due| due <= now) {
                let (noise, padding) = (&self.noise[fastrand::usize(..NOISE_BYTES)..], &mut body[score::STAMP_BYTES..]);
                padding.copy_from_slice(&noise[..padding.len()]);
                score::stamp(&mut body, number, sent, due(sent).unwrap_or(now));
                producer.publish(&body, &mut connection.output);
                sent += 1;
            }
            let next = may_send(sent).then(|| due(sent).unwrap_or(now));
            connection.try_write()?;
            let next = next.filter(|_| connection.output.len() < WRITE_BYTES);
            let time_to_send = async {
                match next {
                    Some(next) if next <= now => tokio::task::yield_now().await,
                    Some(next) => tokio::time::sleep_until(self.started + next).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                exchanged = connection.exchange() => exchanged?,
                () = self.news.notified(), if unconfirmed => {}
                () = time_to_send => {}
            }
            let mut score = self.score.borrow_mut();
            let more = match unconfirmed {
                true => score.received_from.get(usize::from(number)).map_or(0, |received| received - confirmed),
                false => producer.take_confirmations(&mut connection)?,
            };
            if more > 0 {
                (confirmed, score.confirmed) = (confirmed + more, score.confirmed + more);
                self.progressed_at.set(Instant::now());
            }
        }
        Ok(())
    }

    pub(super) async fn consume(
        &self,
        mut connection: Connection,
        mut consumer: Box<dyn Consumer>,
        receiving: Receiving,
    ) -> Result<(), Failure> {
        loop {
            let (now, before, was_settling) = (Instant::now(), self.score.borrow().received, consumer.is_settling());
            consumer.take_messages(&mut connection, &mut |body| {
                self.score.borrow_mut().receive(body, receiving, now - self.started)
            })?;
            let received = self.score.borrow().received;
            if received > before || was_settling {
                self.progressed_at.set(now);
            }
            if received >= self.score.borrow().expected {
                self.end();
            } else if received > before && self.arguments.topic_qos == Some(0) {
                self.news.notify_waiters();
            }
            if self.over.get() && !consumer.is_settling() {
                return connection.flush().await;
            }
            let ended = async {
                while !self.over.get() {
                    self.news.notified().await;
                }
            };
            tokio::select! {
                biased;
                exchanged = connection.exchange() => exchanged?,
                () = ended, if !self.over.get() => {}
            }
        }
    }
}
