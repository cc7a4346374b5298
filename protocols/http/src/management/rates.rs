//! [`Rates`]: how fast a queue's counters rise, worked out from what earlier requests to this service saw.

use std::collections::HashMap;

use serde_json::{Value, json};
use triq_core::{Counters, QueueId, Timestamp};

use super::request::Call;

/// Once there is a sample this old, no rate is taken over a shorter time.
const WINDOW_MS: u64 = 5000;
const SWEEP_FROM: usize = 64;
const NAMES: [&str; 3] = ["publish", "deliver_get", "ack"];

#[derive(Clone, Copy)]
struct Sample {
    at: Timestamp,
    counts: [u64; NAMES.len()],
}

#[derive(Default)]
pub(crate) struct Rates {
    /// The sample that rates are taken from, and the one that replaces it when it is old enough.
    samples: HashMap<QueueId, [Sample; 2]>,
    /// How many there were when those of deleted queues were last removed.
    after_sweep: usize,
}

impl Rates {
    /// Per second.
    fn observe(&mut self, queue: QueueId, now: Sample) -> [f64; NAMES.len()] {
        let [base, next] = self.samples.entry(queue).or_insert([now; 2]);
        if now.at < next.at {
            // The clock was set back.
            (*base, *next) = (now, now);
        } else if now.at.ms_since(next.at) >= WINDOW_MS {
            *base = std::mem::replace(next, now);
        }
        let ms = now.at.ms_since(base.at).max(WINDOW_MS);
        std::array::from_fn(|place| now.counts[place].saturating_sub(base.counts[place]) as f64 * 1000.0 / ms as f64)
    }
}

/// A queue's `message_stats`.
pub(super) fn message_stats(call: &Call, queue: QueueId, counters: &Counters) -> Value {
    let broker = &call.broker;
    let mut rates = call.rates.lock();
    // Timed under the lock, or two requests at once could look like a clock that was set back.
    let sample = Sample { at: broker.now(), counts: [counters.arrived, counters.delivered, counters.acknowledged] };
    if rates.samples.len() > SWEEP_FROM.max(2 * rates.after_sweep) {
        rates.samples.retain(|queue, _| broker.queues().by_id(*queue).is_some());
        rates.after_sweep = rates.samples.len();
    }
    let each = NAMES.into_iter().zip(sample.counts).zip(rates.observe(queue, sample));
    each.flat_map(|((name, count), rate)| {
        [(name.into(), count.into()), (format!("{name}_details"), json!({ "rate": rate }))]
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_the_average_since_a_sample_that_is_old_enough() {
        let mut rates = Rates::default();
        let seen = [(0, 0), (30_000, 300), (32_000, 640), (40_000, 640), (50_000, 640), (1000, 700), (11_000, 800)]
            .map(|(ms, count)| rates.observe(QueueId(1), Sample { at: Timestamp(ms), counts: [count; 3] })[0]);
        assert_eq!(seen, [0.0, 10.0, 20.0, 34.0, 0.0, 0.0, 10.0]);
    }
}
