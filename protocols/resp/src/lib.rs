//! The Redis protocol, RESP 2 and 3.
//!
//! `request` turns bytes into commands and `reply` writes the answers. `connection` runs each command through the table
//! in `commands`, without waiting for the ones before it; `pipeline` puts their replies back in order. `fields` is how a
//! message looks as a list of fields.

mod commands;
mod connection;
mod fields;
mod glob;
mod pipeline;
mod reply;
mod request;
mod state;

pub use connection::{serve, serve_with};
