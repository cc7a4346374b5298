//! [`Credit`]: how a connection shares its windows among its consumers.
//!
//! A queue sends only what it has been lent credit for, so a message never waits at a consumer that has no room. When
//! a window is short, credit goes first to consumers whose queues have reported a backlog, and is recalled for them from
//! those that are not using theirs.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::ConsumerId;

/// The most credit that one consumer has out at a time. It bounds the mailbox of a consumer without a window.
const LENT_MAX: u32 = 2048;
/// The most that a consumer without a limit may leave unsettled, since each such delivery takes memory.
const UNSETTLED_MAX: u32 = 250_000;

/// A limit on unsettled deliveries that several consumers of one client share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loan {
    Lend(ConsumerId, u32),
    Recall(ConsumerId, u32),
}

#[derive(Default)]
struct Window {
    size: Option<u32>,
    /// Whoever was served last is at the back.
    members: VecDeque<ConsumerId>,
    /// It was made for a single consumer, and goes with it.
    private: bool,
    changed: bool,
}

struct Share {
    window: WindowId,
    limit: Option<u32>,
    lent: u32,
    unsettled: u32,
    /// It takes no more deliveries, but what it holds still fills the window.
    cancelled: bool,
    starved: bool,
    recalling: bool,
}

impl Share {
    fn used(&self) -> u32 {
        self.lent + self.unsettled
    }

    fn wanted(&self) -> u32 {
        let room = self.limit.unwrap_or(UNSETTLED_MAX).saturating_sub(self.used());
        if self.cancelled { 0 } else { room.min(LENT_MAX.saturating_sub(self.lent)) }
    }
}

#[derive(Default)]
pub(super) struct Credit {
    windows: HashMap<WindowId, Window>,
    shares: HashMap<ConsumerId, Share>,
    changed: Vec<WindowId>,
    last_window: u64,
}

impl Credit {
    pub(super) fn open_window(&mut self, size: Option<u32>) -> WindowId {
        self.last_window += 1;
        self.windows.insert(WindowId(self.last_window), Window { size, ..Window::default() });
        WindowId(self.last_window)
    }

    pub(super) fn resize_window(&mut self, id: WindowId, size: Option<u32>) {
        self.windows.get_mut(&id).into_iter().for_each(|window| window.size = size);
        self.mark(id);
    }

    /// The window goes with its last consumer.
    pub(super) fn close_window(&mut self, id: WindowId) {
        if let Some(window) = self.windows.get_mut(&id) {
            window.private = true;
            if window.members.is_empty() {
                self.windows.remove(&id);
            }
        }
    }

    pub(super) fn add(&mut self, consumer: ConsumerId, shared: Option<WindowId>, limit: Option<u32>) {
        let window = shared.unwrap_or_else(|| self.open_window(None));
        let joined = self.windows.entry(window).or_default();
        joined.private |= shared.is_none();
        joined.members.push_front(consumer);
        let share = Share { window, limit, lent: 0, unsettled: 0, cancelled: false, starved: true, recalling: false };
        self.shares.insert(consumer, share);
        self.mark(window);
    }

    pub(super) fn remove(&mut self, consumer: ConsumerId) {
        let Some(Share { window: id, .. }) = self.shares.remove(&consumer) else { return };
        self.mark(id);
        let Some(window) = self.windows.get_mut(&id) else { return };
        window.members.retain(|member| *member != consumer);
        if window.private {
            self.close_window(id);
        }
    }

    pub(super) fn cancel(&mut self, consumer: ConsumerId) {
        self.update(consumer, |share| (share.cancelled, share.lent) = (true, 0));
    }

    pub(super) fn lent(&self, consumer: ConsumerId) -> u32 {
        self.shares.get(&consumer).map_or(0, |share| share.lent)
    }

    pub(super) fn delivered(&mut self, consumer: ConsumerId, count: u32) {
        self.update(consumer, |share| {
            (share.lent, share.unsettled) = (share.lent.saturating_sub(count), share.unsettled + count)
        });
    }

    pub(super) fn settled(&mut self, consumer: ConsumerId) {
        self.update(consumer, |share| share.unsettled = share.unsettled.saturating_sub(1));
    }

    /// With credit out, the report crossed a loan on the way, and the queue will report again if that is not enough.
    pub(super) fn starved(&mut self, consumer: ConsumerId) {
        if self.shares.get(&consumer).is_some_and(|share| share.lent == 0 && !share.starved) {
            self.update(consumer, |share| share.starved = true);
        }
    }

    pub(super) fn recalled(&mut self, consumer: ConsumerId, count: u32) {
        self.update(consumer, |share| (share.lent, share.recalling) = (share.lent.saturating_sub(count), false));
    }

    fn update(&mut self, consumer: ConsumerId, update: impl FnOnce(&mut Share)) {
        if let Some(share) = self.shares.get_mut(&consumer) {
            update(share);
            let window = share.window;
            self.mark(window);
        }
    }

    fn mark(&mut self, id: WindowId) {
        if self.changed.last() != Some(&id)
            && self.windows.get_mut(&id).is_some_and(|window| !std::mem::replace(&mut window.changed, true))
        {
            self.changed.push(id);
        }
    }

    /// The loans that follow from all that has changed since the last call.
    pub(super) fn rebalance(&mut self) -> Vec<Loan> {
        let mut loans = Vec::new();
        for id in self.changed.drain(..) {
            if let Some(window) = self.windows.get_mut(&id) {
                window.changed = false;
                window.rebalance(&mut self.shares, &mut loans);
            }
        }
        loans
    }
}

impl Window {
    fn rebalance(&mut self, shares: &mut HashMap<ConsumerId, Share>, loans: &mut Vec<Loan>) {
        let used: u32 = self.members.iter().map(|member| shares[member].used()).sum();
        let size = self.size.unwrap_or(u32::MAX);
        let mut free = size.saturating_sub(used);
        for starved_only in [true, false] {
            let wants = |share: &Share| share.wanted() > 0 && (share.starved || !starved_only);
            let mut line: Vec<ConsumerId> =
                self.members.iter().copied().filter(|member| wants(&shares[member])).collect();
            if !starved_only {
                line.sort_by_key(|member| shares[member].used());
            }
            for (place, member) in line.iter().enumerate() {
                let share = shares.get_mut(member).expect("every member has one");
                let amount = share.wanted().min(free.div_ceil((line.len() - place) as u32));
                if amount > 0 {
                    (share.lent, share.starved, free) = (share.lent + amount, false, free - amount);
                    loans.push(Loan::Lend(*member, amount));
                }
            }
            if self.size.is_some() && starved_only {
                self.members.make_contiguous().sort_by_key(|member| !shares[member].starved);
            }
        }
        let overdrawn = used > size;
        if overdrawn || self.members.iter().any(|member| shares[member].starved && shares[member].wanted() > 0) {
            for member in &self.members {
                let share = shares.get_mut(member).expect("every member has one");
                if share.lent > 0 && !std::mem::replace(&mut share.recalling, true) {
                    loans.push(Loan::Recall(*member, if overdrawn { share.lent } else { share.lent.div_ceil(2) }));
                }
            }
        }
    }
}
