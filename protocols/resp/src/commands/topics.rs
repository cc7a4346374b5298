//! Channels, which are the topics that every protocol shares.

use triq_core::{Address, Parts, Protocol, PublishOptions};

use super::{Command, CommandResult};
use crate::request::Args;
use crate::state::ConnectionState;

pub(super) const COMMANDS: &[Command] =
    &[Command::ahead("publish", 3, publish), Command::ahead("spublish", 3, publish)];

/// `PUBLISH channel message`. The reply counts the subscribers and the queues that took it.
fn publish(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let parts = Parts::new(Protocol::Resp, Address::Topic(&args[0]), &state.from, &args[1]);
    state.client.publish(&parts, PublishOptions::CONFIRMED)?;
    state.pipeline.reply_on_confirmation(|out, confirmation| {
        confirmation.verdict()?;
        out.count(u64::from(confirmation.subscribers) + u64::from(confirmation.stored));
        Ok(())
    });
    Ok(())
}
