//! Using a [`Client`] for the length of one request.

use triq_core::{Client, Event};

/// Sends what the client has buffered, and waits for an event that `pick` wants.
pub(crate) async fn wait_for<T>(client: &mut Client, pick: impl Fn(Event) -> Option<T>) -> T {
    client.flush().await;
    loop {
        if let Some(picked) = std::iter::from_fn(|| client.next_event()).find_map(&pick) {
            return picked;
        }
        client.wait().await;
    }
}
