//! Reading a stream. Its owner answers from memory. For anything older it only says where the packs are, and the reader
//! goes to the store itself, so that a reader who is far behind costs the owner nothing.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use triq_storage::StoreError;

use super::reads;
use super::services::Services;
use crate::model::command::{Delivery, Op, QueueError, Reply};
use crate::model::ids::{MessageId, QueueId};
use crate::model::key_expression::KeyContext;
use crate::model::options::ExtendedRules;
use crate::model::stream::{LogPage, Logged, StreamMessage, StreamPlace, StreamStart};
use crate::queue::{LOG_PAGE_BYTES, LoadedPack, StreamRequest};
use crate::store::layout::QueueKeys;
use crate::store::storage::Storage;
use crate::system::local::REQUEST_TIMEOUT;

/// The pause before a stream that could not be reached is asked again.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// What is read from the store for each message that is asked for. A read gives at least one whole pack.
const BYTES_PER_MESSAGE: usize = 256;

/// With a stream's id. Nobody's rights are checked here.
#[derive(Clone, Copy)]
pub(crate) struct LogReader<'a>(pub &'a Services, pub QueueId);

impl LogReader<'_> {
    async fn ask(self, op: Op) -> Result<LogPage, QueueError> {
        let Reply::Page(page) = self.0.ports.ask(self.1, op).await? else { return Err(QueueError::Unavailable) };
        Ok(*page)
    }

    /// The next messages after an id: about `max`, or a pack if that is more. It is empty only at the end of the log.
    pub(crate) async fn page(self, mut after: MessageId, max: u32) -> Result<LogPage, QueueError> {
        loop {
            let mut page = self.ask(Op::Read(after, max)).await?;
            let Some(stored) = page.stored.take() else { return Ok(page) };
            let bytes = (max as usize * BYTES_PER_MESSAGE).min(LOG_PAGE_BYTES as usize);
            let read = tokio::time::timeout(REQUEST_TIMEOUT, read_stored(&self.0.storage, self.1, stored, bytes)).await;
            (page.messages, page.through) = read.ok().and_then(Result::ok).ok_or(QueueError::Unavailable)?;
            // A pack may have any number of blobs.
            let mut fetched = 0;
            let is_over = |message: &Logged| {
                fetched += message.entry.blob().map_or(0, |blob| u64::from(blob.bytes));
                fetched >= LOG_PAGE_BYTES
            };
            if let Some(last) = page.messages.iter().position(is_over) {
                page.messages.truncate(last + 1);
                page.through = page.messages[last].id;
            }
            if !page.messages.is_empty() {
                return Ok(page);
            }
            after = page.through;
        }
    }

    /// Gives the messages their large bodies. One that retention has taken meanwhile is left out.
    pub(crate) async fn open(self, messages: Vec<Logged>) -> Result<Vec<StreamMessage>, QueueError> {
        let mut opened = Vec::with_capacity(messages.len());
        for Logged { id, offset, entry, .. } in messages {
            let place = StreamPlace { offset, key: entry.extras.and_then(|extras| extras.key_text) };
            if let Some(message) = self.0.blobs.fetch_in_time(entry.content).await? {
                let history = entry.history;
                let delivery =
                    Delivery { id, message, earlier_attempts: 0, redelivered: false, expires_at: None, history };
                opened.push(StreamMessage { delivery, place });
            }
        }
        Ok(opened)
    }

    /// The id after which a reader begins.
    pub(crate) async fn seek(self, start: StreamStart) -> Result<MessageId, QueueError> {
        let last_id = || async { Ok::<_, QueueError>(self.ask(Op::Read(MessageId::MAX, 0)).await?.bounds.last_id) };
        match start {
            StreamStart::First => Ok(MessageId::MIN),
            StreamStart::After(id) => Ok(id),
            StreamStart::Next => last_id().await,
            StreamStart::Time(time) => {
                Ok(MessageId::new(time.0, 0).unwrap_or(MessageId::MAX).previous().min(last_id().await?))
            }
            StreamStart::Offset(offset) => self.find_offset(offset).await,
            StreamStart::Last => {
                let newest = Op::PeekNewest { ids: MessageId::MIN..=MessageId::MAX, max: 1, only_ready: false };
                let (last_id, found) = (last_id().await?, self.0.ports.ask(self.1, newest).await?);
                let Reply::Messages(found, _) = found else { return Err(QueueError::Unavailable) };
                Ok(found.first().map_or(last_id, |newest| newest.id.previous()))
            }
        }
    }

    /// Offsets rise with ids, so halving the range of ids finds one in at most 64 reads, without an index.
    async fn find_offset(self, offset: u64) -> Result<MessageId, QueueError> {
        let bounds = self.ask(Op::Read(MessageId::MAX, 0)).await?.bounds;
        if offset >= bounds.next_offset {
            return Ok(bounds.last_id);
        }
        // Every message up to `low` has a lower offset, and none after `high` has.
        let (mut low, mut high) = (bounds.first_id.previous(), bounds.last_id);
        let mut after = low;
        while low < high {
            let page = self.page(after, 1).await?;
            match page.messages.partition_point(|message| message.offset < offset) {
                0 => high = after,
                lower if lower < page.messages.len() => return Ok(page.messages[lower - 1].id),
                _ => low = page.through,
            }
            after = MessageId(low.0.midpoint(high.0.max(low.0)));
        }
        Ok(low)
    }

    /// Carries out a group's request. `None` after a pause, if it has failed.
    pub(super) async fn for_group(self, request: StreamRequest, group: Arc<ExtendedRules>) -> Option<LogPage> {
        let answered = async {
            let mut page = match request {
                StreamRequest::Read(after, max) => self.page(after, max).await.ok()?,
                StreamRequest::Inherit(after) => self.ask(Op::Inherit(after)).await.ok()?,
            };
            self.adapt(&mut page.messages, &group).await.ok()?;
            Some(page)
        };
        let page = answered.await;
        if page.is_none() {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        page
    }

    /// For a group: all that the stream still has from `first` to `last`.
    pub(super) async fn bodies(
        self,
        first: MessageId,
        last: MessageId,
        group: &ExtendedRules,
    ) -> Result<Vec<Logged>, StoreError> {
        let (mut found, mut from) = (Vec::new(), first);
        while from <= last {
            let (messages, through) = read_stored(&self.0.storage, self.1, from..MessageId::MAX, 16 << 10).await?;
            found.extend(messages.into_iter().filter(|message| message.id <= last));
            from = through.next();
        }
        self.adapt(&mut found, group).await?;
        Ok(found)
    }

    /// Gives entries the keys of a group in place of the stream's.
    async fn adapt(self, messages: &mut [Logged], group: &ExtendedRules) -> Result<(), StoreError> {
        let Services { local, blobs, .. } = self.0;
        for Logged { entry, id, .. } in messages {
            entry.key = None;
            entry.extras.iter_mut().for_each(|extras| extras.key_text = None);
            if group.order_key.is_some()
                && let Some(message) = blobs.fetch(&entry.content).await?
            {
                let context =
                    KeyContext { parts: &message.parts(), sender: None, now: &|| id.time(), node: local.id() };
                entry.add_key(&context, group);
            }
        }
        Ok(())
    }
}

/// The messages in the first packs that are stored under `ids`, and the id up to which that is all.
async fn read_stored(
    storage: &Storage,
    stream: QueueId,
    ids: Range<MessageId>,
    bytes: usize,
) -> Result<(Vec<Logged>, MessageId), StoreError> {
    let from = ids.start;
    let (packs, end) =
        storage.stop_on_failure(reads::read_log_packs(storage, QueueKeys(stream).backlog(), ids, bytes).await)?;
    let mut messages = Vec::with_capacity(packs.iter().map(LoadedPack::len).sum());
    packs.into_iter().for_each(|pack| messages.extend(pack.into_log().filter(|message| message.id >= from)));
    Ok((messages, end.previous()))
}
