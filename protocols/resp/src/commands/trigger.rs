//! `MQ TRIGGER`: a command that a queue runs, once, at the end of a window that an arrival opens.

use triq_core::{Address, Message, Parts, Protocol, Trigger};

use super::{CommandResult, create, is, keys, mq, ok};
use crate::fields::{self, Scratch};
use crate::reply::Error;
use crate::request::{Args, Parser, number};
use crate::state::ConnectionState;

/// A trigger's callback is stored in the queue's definition, so it must be small.
const CALLBACK_BYTES_MAX: usize = 2048;
const FROM: &str = "trigger";

/// `MQ TRIGGER key callback [DEBOUNCE ms]`. An empty callback removes the trigger.
pub(super) async fn trigger(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let debounce_ms = match args.len() {
        2 => None,
        4 if is(&args[2], "debounce") => Some(number(&args[3]).ok_or(Error::fixed("ERR invalid DEBOUNCE value"))?),
        _ => return Err(mq::arity("trigger")),
    };
    let (key, callback) = (&args[0], &args[1]);
    let trigger = (!callback.is_empty()).then(|| parse(key, callback, debounce_ms)).transpose()?;
    let queue = match keys::queue_to_read(state, key).await? {
        None if trigger.is_none() => return ok(state),
        _ => keys::queue_to_write(state, key, create::default_spec()).await?,
    };
    state.broker.queues().update(&queue, move |spec| spec.trigger.clone_from(&trigger)).await?;
    ok(state)
}

fn parse(key: &[u8], callback: &[u8], debounce_ms: Option<u64>) -> Result<Trigger, Error> {
    const REFUSED: Error =
        Error::fixed("ERR a trigger's callback must be PUBLISH channel message, or MQ PUSH key field value ...");
    let text =
        str::from_utf8(callback).ok().filter(|text| !text.starts_with('*') && !text.contains('\n')).ok_or(REFUSED)?;
    if text.len() > CALLBACK_BYTES_MAX {
        return Err(Error::fixed("ERR a trigger's callback is over the limit of 2048 bytes"));
    }
    let (line, mut parser, mut scratch) = (format!("{text}\n"), Parser::default(), Scratch::default());
    let words = parser.parse(line.as_bytes(), CALLBACK_BYTES_MAX).ok().flatten().ok_or(REFUSED)?;
    let action = match words.len() {
        3 if is(&words[0], "publish") => Parts::new(Protocol::Resp, Address::Topic(&words[1]), FROM, &words[2]),
        5.. if is(&words[0], "mq") && is(&words[1], "push") && !words.len().is_multiple_of(2) => {
            if words[2] == *key {
                return Err(Error::fixed("ERR a trigger that pushes to its own queue would never stop"));
            }
            fields::to_parts(
                Address::Queue(str::from_utf8(&words[2]).map_err(|_| Error::BAD_NAME)?),
                FROM,
                words.skip(3),
                &mut scratch,
            )
        }
        _ => return Err(REFUSED),
    };
    let channel = [b"mq:trigger:", key].concat();
    let notice = Parts::new(Protocol::Resp, Address::Topic(&channel), FROM, callback);
    Ok(Trigger { text: text.into(), messages: vec![Message::new(&action), Message::new(&notice)], debounce_ms })
}
