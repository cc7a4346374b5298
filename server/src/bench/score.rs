//! [`Score`]: which messages have come, and how late.
//!
//! A body starts with its producer and number in one word, and with when it was due to be sent in another.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::load::Receiving;

pub(super) const STAMP_BYTES: usize = 16;
const NUMBER_BITS: u32 = 48;

pub(super) fn stamp(body: &mut [u8], producer: u16, number: u64, due: Duration) {
    body[..8].copy_from_slice(&(u64::from(producer) << NUMBER_BITS | number).to_le_bytes());
    body[8..STAMP_BYTES].copy_from_slice(&(due.as_micros() as u64).to_le_bytes());
}

pub(super) struct Score {
    /// No message of the run has a number this high.
    messages: u64,
    /// How many deliveries there should be.
    pub expected: u64,
    size: usize,
    /// A bit for each message, by producer, or by consumer where each gets a copy.
    seen: Vec<Vec<u64>>,
    pub received_from: Vec<u64>,
    pub confirmed: u64,
    pub received: u64,
    duplicates: u64,
    /// Bodies that no producer could have sent to this consumer.
    damaged: u64,
    latency_us: Histogram<u64>,
}

#[derive(Serialize)]
pub(super) struct Report {
    pub messages: u64,
    pub seconds: f64,
    pub rate: f64,
    pub missing: u64,
    pub duplicates: u64,
    pub damaged: u64,
    /// From when a message was due to be sent until a consumer read it, or of one step of a shape.
    pub latency_ms: Option<Percentiles>,
    /// Of a shape that is made of steps: the rate of each tenth of them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rate_by_tenth: Vec<f64>,
}

#[derive(Serialize)]
pub(super) struct Percentiles {
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Percentiles {
    fn of(microseconds: &Histogram<u64>) -> Self {
        let at = |quantile| microseconds.value_at_quantile(quantile) as f64 / 1000.0;
        Self { p50: at(0.5), p99: at(0.99), p999: at(0.999), max: at(1.0) }
    }
}

fn new_histogram() -> Histogram<u64> {
    Histogram::new(3).expect("three digits are within its range")
}

/// The times of steps that either succeed or end the run.
pub(super) struct Steps {
    tenth: u64,
    latency_us: Histogram<u64>,
    tenths_ended: Vec<Duration>,
}

impl Steps {
    pub(super) fn new(count: u64) -> Self {
        Self { tenth: count / 10, latency_us: new_histogram(), tenths_ended: vec![Duration::ZERO] }
    }

    pub(super) fn record(&mut self, took: Duration, now: Duration) {
        let _ = self.latency_us.record(took.as_micros() as u64);
        if self.latency_us.len().is_multiple_of(self.tenth) && self.tenths_ended.len() <= 10 {
            self.tenths_ended.push(now);
        }
    }

    pub(super) fn report(&self, elapsed: Duration) -> Report {
        let tenths = self.tenths_ended.windows(2).map(|ends| self.tenth as f64 / (ends[1] - ends[0]).as_secs_f64());
        Report {
            messages: self.latency_us.len(),
            seconds: elapsed.as_secs_f64(),
            rate: self.latency_us.len() as f64 / elapsed.as_secs_f64(),
            missing: 0,
            duplicates: 0,
            damaged: 0,
            latency_ms: Some(Percentiles::of(&self.latency_us)),
            rate_by_tenth: tenths.collect(),
        }
    }
}

impl Score {
    pub(super) fn new(messages: u64, expected: u64, size: usize) -> Self {
        Self {
            messages,
            expected,
            size,
            seen: Vec::new(),
            received_from: Vec::new(),
            confirmed: 0,
            received: 0,
            duplicates: 0,
            damaged: 0,
            latency_us: new_histogram(),
        }
    }

    pub(super) fn receive(&mut self, body: &[u8], receiving: Receiving, now: Duration) {
        let word =
            |at: usize| body.get(at..).and_then(<[u8]>::first_chunk).map_or(u64::MAX, |word| u64::from_le_bytes(*word));
        let (producer, number) = ((word(0) >> NUMBER_BITS) as usize, word(0) & ((1 << NUMBER_BITS) - 1));
        let producer = if let Receiving::Copy(consumer) = receiving { consumer as usize } else { producer };
        let is_misrouted = matches!(receiving, Receiving::Turn(own, all) if number % all != own);
        if body.len() != self.size || number >= self.messages || is_misrouted {
            self.damaged += 1;
            return;
        }
        if self.seen.len() <= producer {
            self.seen.resize(producer + 1, Vec::new());
            self.received_from.resize(producer + 1, 0);
        }
        let (seen, index, bit) = (&mut self.seen[producer], (number / 64) as usize, 1 << (number % 64));
        if seen.len() <= index {
            seen.resize(index + 1, 0);
        }
        if seen[index] & bit != 0 {
            self.duplicates += 1;
            return;
        }
        seen[index] |= bit;
        self.received += 1;
        self.received_from[producer] += 1;
        // Recording cannot fail, since the histogram grows to take any value.
        let _ = self.latency_us.record((now.as_micros() as u64).saturating_sub(word(8)));
    }

    pub(super) fn report(&self, elapsed: Duration, has_consumers: bool, has_producers: bool) -> Report {
        let messages = if has_producers && self.expected == self.messages { self.confirmed } else { self.received };
        Report {
            messages,
            seconds: elapsed.as_secs_f64(),
            rate: messages as f64 / elapsed.as_secs_f64(),
            missing: if has_consumers { self.expected.saturating_sub(self.received) } else { 0 },
            duplicates: self.duplicates,
            damaged: self.damaged,
            latency_ms: (has_consumers && has_producers).then(|| Percentiles::of(&self.latency_us)),
            rate_by_tenth: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_notices_what_is_missing_repeated_or_damaged() {
        let mut score = Score::new(4, 4, 16);
        for (producer, number) in [(0, 0), (1, 0), (1, 0), (0, 1), (0, 9)] {
            let mut body = [0; 16];
            stamp(&mut body, producer, number, Duration::from_millis(1));
            score.receive(&body, Receiving::Any, Duration::from_millis(3));
        }
        score.receive(b"short", Receiving::Any, Duration::ZERO);
        let report = score.report(Duration::from_secs(1), true, true);
        assert_eq!((report.missing, report.duplicates, report.damaged, report.latency_ms.unwrap().p50), (1, 1, 2, 2.0));
    }
}
