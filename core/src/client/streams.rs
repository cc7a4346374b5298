//! A client's readers of streams. To its adapter each is a consumer, though the stream knows nothing of it.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Client;
use super::consuming::Consumer;
use super::events::{ConsumeOptions, Event};
use crate::model::command::{Op, QueueError, TAKE_MAX};
use crate::model::ids::{ConsumerId, MessageId, QueueId};
use crate::model::message::Parts;
use crate::model::rights::Right;
use crate::model::stream::{StreamMessage, StreamPlace, StreamStart};
use crate::routing::mailbox::{Mail, Mailbox};
use crate::runtime::log_reader::{LogReader, RETRY_PAUSE};
use crate::runtime::services::Services;

/// A reader with a small window has small pages, but of no fewer messages than this.
const PAGE_MESSAGES_MIN: u32 = 64;

/// Says which messages a reader wants.
pub type StreamFilter = Box<dyn Fn(&Parts<'_>) -> bool + Send + Sync>;

struct Reader {
    id: ConsumerId,
    page: std::vec::IntoIter<StreamMessage>,
    next_pages: mpsc::Receiver<Vec<StreamMessage>>,
    recalled: Option<u32>,
    _task: AbortOnDropHandle<Option<()>>,
}

#[derive(Default)]
pub(super) struct Readers {
    all: Vec<Reader>,
    /// Whose turn it is. A reader keeps the turn until its page or its credit is used up.
    turn: usize,
    is_within_page: bool,
    last_place: Option<(ConsumerId, StreamPlace)>,
}

impl Readers {
    /// Whether the last event was a message of a page that has more.
    pub(super) fn is_within_page(&self) -> bool {
        self.is_within_page
    }

    /// The reader first gets the chance to use its credit, as a queue would have before a recall came.
    pub(super) fn recall(&mut self, id: ConsumerId, amount: u32) {
        self.all.iter_mut().filter(|reader| reader.id == id).for_each(|reader| reader.recalled = Some(amount));
    }

    pub(super) fn remove(&mut self, id: ConsumerId) {
        self.all.retain(|reader| reader.id != id);
    }
}

impl Client {
    /// Starts reading a stream. The messages come as [`Event::Delivery`], after the next [`Self::flush`]. Settling one,
    /// in whatever way, only makes room for the next. `options.priority` and `options.exclusive` mean nothing here.
    pub async fn read_stream(
        &mut self,
        stream: QueueId,
        start: StreamStart,
        filter: Option<StreamFilter>,
        options: ConsumeOptions,
    ) -> Result<ConsumerId, QueueError> {
        self.mailbox.access.check_queue(Right::Read, &self.services.catalog, stream)?;
        self.services.catalog.queue(stream).filter(|queue| queue.spec.is_stream()).ok_or(QueueError::Gone)?;
        self.flush().await;
        let after = Box::pin(LogReader(&self.services, stream).seek(start)).await?;
        let page_max = options.limit.unwrap_or(TAKE_MAX).clamp(PAGE_MESSAGES_MIN, TAKE_MAX);
        // With room for only one page, reading the next and writing the last take turns instead of overlapping.
        let (pages, next_pages) = mpsc::channel(if page_max == TAKE_MAX { 3 } else { 1 });
        let id = ConsumerId(self.services.local.next_serial());
        let follower =
            Follower { services: self.services.clone(), mailbox: self.mailbox.clone(), stream, filter, page_max };
        let task = AbortOnDropHandle::new(self.services.local.spawn(follower.run(id, after, pages)));
        self.readers.get_or_insert_default().all.push(Reader {
            id,
            page: Vec::new().into_iter(),
            next_pages,
            recalled: None,
            _task: task,
        });
        self.consumers
            .insert(id, Consumer { queue: stream, is_reader: true, handed: 0, unsettled: 0, cancelled: false });
        self.credit.add(id, options.window, options.limit);
        Ok(id)
    }

    /// The offset and key of the message that [`Self::next_event`] has just given this reader.
    pub fn stream_place(&self, reader: ConsumerId) -> Option<&StreamPlace> {
        self.readers.as_ref()?.last_place.as_ref().filter(|(id, _)| *id == reader).map(|(_, place)| place)
    }

    pub(super) fn next_from_streams(&mut self) -> Option<Event> {
        let readers = self.readers.as_mut()?;
        readers.is_within_page = false;
        for _ in 0..readers.all.len() {
            readers.turn %= readers.all.len();
            let reader = &mut readers.all[readers.turn];
            if reader.page.len() == 0 {
                reader.page = reader.next_pages.try_recv().unwrap_or_default().into_iter();
            }
            let (id, has_credit) = (reader.id, self.credit.lent(reader.id) > 0);
            if let Some(StreamMessage { delivery, place }) = has_credit.then(|| reader.page.next()).flatten() {
                readers.is_within_page = reader.page.len() > 0;
                readers.turn += usize::from(!readers.is_within_page);
                readers.last_place = Some((id, place));
                return self.hand_pushed(id).then_some(Event::Delivery(id, delivery));
            }
            if let Some(amount) = reader.recalled.take() {
                self.credit.recalled(id, amount);
            }
            if reader.page.len() > 0 {
                self.credit.starved(id);
            }
            readers.turn += 1;
        }
        None
    }
}

/// The task that reads ahead for one reader.
struct Follower {
    services: Arc<Services>,
    mailbox: Arc<Mailbox>,
    stream: QueueId,
    filter: Option<StreamFilter>,
    page_max: u32,
}

impl Follower {
    async fn run(self, id: ConsumerId, mut after: MessageId, pages: mpsc::Sender<Vec<StreamMessage>>) {
        loop {
            // A reader that is left without room must hear of the stream's end too.
            let gone = async {
                tokio::time::sleep(RETRY_PAUSE).await;
                self.services.ports.ask(self.stream, Op::AwaitArrival(MessageId::MAX)).await
            };
            let read = tokio::select! {
                biased;
                room = pages.reserve() => match room {
                    Ok(room) => self.next_page(&mut after).await.map(|page| room.send(page)),
                    Err(_) => return,
                },
                gone = gone => gone.map(drop),
            };
            match read {
                Ok(()) => self.mailbox.wake(),
                Err(QueueError::Gone) => return drop(self.mailbox.post(Mail::Ended(id))),
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    /// Waits until there is a message that the reader wants.
    async fn next_page(&self, after: &mut MessageId) -> Result<Vec<StreamMessage>, QueueError> {
        let log = LogReader(&self.services, self.stream);
        loop {
            let page = log.page(*after, self.page_max).await?;
            let (through, has_more) = (page.through, page.has_more());
            let mut messages = log.open(page.messages).await?;
            if let Some(filter) = &self.filter {
                messages.retain(|message| filter(&message.delivery.parts()));
            }
            *after = through;
            if !messages.is_empty() {
                return Ok(messages);
            }
            if !has_more {
                self.services.ports.ask(self.stream, Op::AwaitArrival(through)).await?;
            }
        }
    }
}
