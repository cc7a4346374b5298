//! What AMQP's message properties, `x-` arguments and errors mean in triq's terms.
//!
//! The AMQP adapter and the management API both speak in these, and must agree to the letter. This crate is what they
//! share, so that neither imports the other and the core need not know either. It has no frames and no connections.

pub mod arguments;
pub mod define;
pub mod encoding;
mod exception;
mod incoming;
mod outgoing;
pub mod properties;
mod sender;
pub mod streams;
pub mod table;

pub use exception::{Code, Exception, Named};
pub use incoming::{Incoming, Scratch};
pub use outgoing::Outgoing;

/// The pseudo-queue of direct reply-to. With a dot and a token after it, it names the queue of one channel's replies.
pub const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

/// The call by which a node lists what its AMQP clients have open. The request is `connections`, `channels` or
/// `consumers`, and the answer a JSON array in the management API's shape.
#[deprecated = "use `triq_core::Monitor::reports`"]
pub const REPORT_CALL: &str = "amqp.report";

pub fn is_reply_queue(name: &str) -> bool {
    name.starts_with(triq_core::access::REPLY_QUEUE_PREFIX)
}

/// The RabbitMQ whose behaviour and management API triq follows. Clients and tools choose what they do by it.
pub const RABBITMQ_VERSION: &str = "4.2.0";
