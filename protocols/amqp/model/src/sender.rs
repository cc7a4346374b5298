//! A queue's sender headers, in a message that an AMQP client wrote.

use triq_core::{Parts, SENDER_HEADERS, is_sender_header};

use crate::properties::{Properties, Property};
use crate::table::{self, Field};

/// The core cannot edit the properties, which are kept as they were sent. `None` if they need no change.
pub(crate) fn properties_with_sender(parts: &Parts<'_>) -> Option<Vec<u8>> {
    let last = parts.headers.last_chunk::<{ SENDER_HEADERS.len() }>()?;
    last.iter().map(|header| header.name).eq(SENDER_HEADERS.map(str::as_bytes)).then_some(())?;
    let mut properties = Properties::read(parts.native).unwrap_or_default();
    let mut headers = table::without(properties.headers(), is_sender_header);
    last.iter().for_each(|header| table::put(&mut headers, header.name, Field::string(header.value)));
    properties[Property::Headers] = Some(&headers);
    Some(properties.encode())
}
