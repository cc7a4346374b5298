//! The flags that queues share with streams and groups.

use clap::Args;
use serde_json::{Value, json};

/// One object with all the fields that are not `null`. To the API, `null` is no limit and not the default.
pub(super) fn stated<const N: usize>(objects: [Value; N]) -> Value {
    let fields = objects.iter().filter_map(Value::as_object).flatten();
    fields.filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.clone(), value.clone())).collect()
}

// The rules for the consumers of a queue or a group.
#[derive(Debug, Args)]
pub(crate) struct ConsumerOptions {
    #[arg(long, value_parser = ["random", "round_robin", "least_inflight"], default_value = "round_robin")]
    dispatch: String,
    /// Give out one message of each key at a time, in order
    #[arg(long, value_name = "KEY_EXPRESSION")]
    order_key: Option<String>,
    /// Dead-letter a message after this many deliveries
    #[arg(long, value_name = "COUNT")]
    max_deliveries: Option<u32>,
    /// Wait before each retry, doubling from the first delay to the longest
    #[arg(long, num_args = 2, value_names = ["FIRST", "LONGEST"])]
    backoff: Option<Vec<String>>,
    #[arg(long, value_name = "NAME")]
    dead_letter_exchange: Option<String>,
    #[arg(long, value_name = "KEY")]
    dead_letter_routing_key: Option<String>,
}

impl ConsumerOptions {
    pub(super) fn fields(&self) -> Value {
        json!({
            "dispatch_strategy": self.dispatch, "order_key": self.order_key, "max_deliveries": self.max_deliveries,
            "backoff": self.backoff.as_ref().map(|delays| json!({"first_delay": delays[0], "max_delay": delays[1]})),
            "dead_letter_exchange": self.dead_letter_exchange, "dead_letter_routing_key": self.dead_letter_routing_key,
        })
    }
}

#[derive(Debug, Args)]
pub(crate) struct DedupOptions {
    /// Drop a message whose id was stored within this long
    #[arg(long, value_name = "DURATION")]
    dedup_window: Option<String>,
    /// What a message's id is [default: its message_id, or the header x-deduplication-header]
    #[arg(long, value_name = "KEY_EXPRESSION", requires = "dedup_window")]
    dedup_key: Option<String>,
}

impl DedupOptions {
    pub(super) fn fields(&self) -> Value {
        json!({"dedup_window": self.dedup_window, "dedup_key": self.dedup_key})
    }
}
