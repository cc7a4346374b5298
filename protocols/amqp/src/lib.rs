//! AMQP 0-9-1, as RabbitMQ speaks it.
//!
//! `frame` cuts bytes into frames and `output` writes them. `handshake` opens a connection, and `connection` then hands
//! each frame to its `channel` and each event of the broker to the channel that it is for. What properties, arguments
//! and errors mean is in `triq-amqp-model`, which the management API shares.

mod authorizing;
mod channel;
mod connection;
mod ending;
mod frame;
mod handshake;
mod heartbeats;
mod holdback;
mod method;
mod output;
mod report;
mod state;

pub use connection::{serve, serve_with};
