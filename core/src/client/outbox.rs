//! [`Outbox`]: what a client has for its queues since it last flushed, merged into as few requests as order allows.

use std::sync::Arc;

use crate::model::command::{Op, Settlement};
use crate::model::entry::Entry;
use crate::model::ids::{ConsumerId, IdMap, MessageId, QueueId};
use crate::routing::mailbox::{Mailbox, Ticket};
use crate::runtime::order::{Order, ReplyTo};
use crate::runtime::ports::Ports;
use crate::store::staging::StagedBlob;

/// A publish request is carried out in one step, so its size bounds how far a commit can pass its budget.
const PUBLISH_ENTRIES_MAX: usize = 512;
const PUBLISH_BYTES: usize = 256 << 10;

#[derive(Default)]
struct Orders {
    orders: Vec<Order>,
    /// Of the last order, if that is a publish.
    publish_bytes: usize,
}

#[derive(Default)]
pub(super) struct Outbox(IdMap<QueueId, Orders>);

impl Outbox {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn push(&mut self, queue: QueueId, order: Order) {
        self.0.entry(queue).or_default().orders.push(order);
    }

    pub(super) fn publish(
        &mut self,
        queue: QueueId,
        entry: Entry,
        ticket: Ticket,
        blob: Option<&Arc<StagedBlob>>,
        mailbox: &Arc<Mailbox>,
    ) {
        let pending = self.0.entry(queue).or_default();
        let weight = entry.weight();
        match pending.orders.last_mut() {
            Some(Order::Request(Op::Publish(entries), ReplyTo::Publisher(_, tickets), staged))
                if entries.len() < PUBLISH_ENTRIES_MAX && pending.publish_bytes < PUBLISH_BYTES =>
            {
                pending.publish_bytes += weight;
                entries.push(entry);
                tickets.push(ticket);
                staged.extend(blob.cloned());
            }
            _ => {
                pending.publish_bytes = weight;
                let reply_to = ReplyTo::Publisher(mailbox.clone(), vec![ticket]);
                pending.orders.push(Order::Request(
                    Op::Publish(vec![entry]),
                    reply_to,
                    blob.cloned().into_iter().collect(),
                ));
            }
        }
    }

    pub(super) fn settle(&mut self, queue: QueueId, consumer: ConsumerId, message: MessageId, settlement: Settlement) {
        let orders = &mut self.0.entry(queue).or_default().orders;
        match orders.last_mut() {
            Some(Order::Request(Op::Settle(by, how, messages), ..)) if (*by, *how) == (Some(consumer), settlement) => {
                messages.push(message)
            }
            _ => orders.push(Order::request(Op::Settle(Some(consumer), settlement, vec![message]), ReplyTo::Nobody)),
        }
    }

    /// Takes out the publishes that refer to blobs, and returns their tickets.
    pub(super) fn withdraw_blob_publishes(&mut self) -> Vec<Ticket> {
        let has_blobs = |order: &mut Order| matches!(order, Order::Request(_, _, staged) if !staged.is_empty());
        let withdrawn = self.0.values_mut().flat_map(|pending| pending.orders.extract_if(.., has_blobs));
        let tickets =
            |order| if let Order::Request(_, ReplyTo::Publisher(_, tickets), _) = order { tickets } else { Vec::new() };
        withdrawn.flat_map(tickets).collect()
    }

    pub(super) fn withdraw_request(&mut self, queue: QueueId, ticket: Ticket) -> Option<Op> {
        let orders = &mut self.0.get_mut(&queue)?.orders;
        let is_it = |order: &Order| matches!(order, Order::Request(_, ReplyTo::Client(_, own), _) if *own == ticket);
        if let Order::Request(op, ..) = orders.remove(orders.iter().position(is_it)?) { Some(op) } else { None }
    }

    pub(super) fn send(&mut self, ports: &Arc<Ports>) {
        for (queue, pending) in self.0.drain() {
            ports.submit(queue, pending.orders);
        }
        self.0.shrink_to(4);
    }
}
