//! [`Credit`]: how a connection shares its windows among its consumers.
//!
//! A queue sends only what it has been lent credit for, so a message never waits at a consumer that has no room. When
//! a window is short, credit goes first to consumers whose queues have reported a backlog, and is recalled for them from
//! those that are not using theirs.
//!
//! Consumers without a window share the pool, which is a window on credit alone. It bounds what waits for a connection
//! that has stopped reading. Each has an equal part of it, or what a busy one frees would drift to the idle ones.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::model::ids::ConsumerId;
use crate::model::small::{SmallMap, SmallSet};

/// The most credit that one consumer has out at a time.
const LENT_MAX: u32 = 2048;
const POOL: WindowId = WindowId(0);
const POOL_SIZE: u32 = 4 * LENT_MAX;
/// The most that a consumer without a limit may leave unsettled, since each such delivery takes memory.
const UNSETTLED_MAX: u32 = 250_000;
/// How many others are asked for credit at once on behalf of each starved consumer. It asks again if that is too little.
const RECALLS_EACH: usize = 8;

/// A limit on unsettled deliveries that several consumers of one client share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loan {
    Lend(ConsumerId, u32),
    Recall(ConsumerId, u32),
}

/// Its members stand in lines, so that a change costs no look at those whom it does not concern.
#[derive(Default)]
struct Window {
    size: Option<u32>,
    members: usize,
    used: u64,
    /// Those that want credit for a backlog, by how long ago they were served.
    starved: SmallSet<(u64, ConsumerId)>,
    /// All that want credit, by how little they use, and then by how long ago they were served.
    wanting: SmallSet<(u32, u64, ConsumerId)>,
    /// Those with credit that is not being recalled, by how much.
    recallable: SmallSet<(Reverse<u32>, ConsumerId)>,
    turns: u64,
    is_pool: bool,
    /// How many stand in its lines, or would if they wanted anything.
    counted: u32,
    /// It goes with its last member.
    closed: bool,
    changed: bool,
}

struct Share {
    window: Option<WindowId>,
    limit: Option<u32>,
    lent: u32,
    unsettled: u32,
    /// It takes no more deliveries, but what it holds still fills the window.
    cancelled: bool,
    starved: bool,
    recalling: bool,
    /// When it was last lent anything.
    turn: u64,
    /// Its window or the pool. It is in neither from a change until the next rebalance, so that only the first of a
    /// batch of changes touches the lines.
    in_line: Option<WindowId>,
}

impl Share {
    fn used(&self) -> u32 {
        self.lent + self.unsettled
    }

    fn wanted(&self, lent_max: u32) -> u32 {
        let room = self.limit.unwrap_or(UNSETTLED_MAX).saturating_sub(self.used());
        if self.cancelled { 0 } else { room.min(lent_max.saturating_sub(self.lent)) }
    }
}

#[derive(Default)]
pub(super) struct Credit {
    windows: SmallMap<WindowId, Window>,
    shares: SmallMap<ConsumerId, Share>,
    out_of_line: Vec<ConsumerId>,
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
        let Some(window) = self.windows.get_mut(&id) else { return };
        if std::mem::replace(&mut window.size, size).is_some() != size.is_some() {
            // They move into the pool, or out of it.
            let members = self.shares.iter().filter(|(_, share)| share.window == Some(id));
            let members: BTreeSet<ConsumerId> = members.map(|(member, _)| *member).collect();
            members.into_iter().for_each(|member| self.update(member, |_| {}));
        }
        self.mark(id);
    }

    /// The window goes with its last consumer.
    pub(super) fn close_window(&mut self, id: WindowId) {
        if let Some(window) = self.windows.get_mut(&id) {
            window.closed = true;
            if window.members == 0 {
                self.windows.remove(&id);
            }
        }
    }

    pub(super) fn add(&mut self, consumer: ConsumerId, window: Option<WindowId>, limit: Option<u32>) {
        if let Some(window) = window {
            self.windows.get_or_insert_with(window, Window::default).members += 1;
        }
        let share = Share {
            window,
            limit,
            lent: 0,
            unsettled: 0,
            cancelled: false,
            starved: true,
            recalling: false,
            turn: 0,
            in_line: None,
        };
        self.shares.insert(consumer, share);
        self.out_of_line.push(consumer);
    }

    pub(super) fn remove(&mut self, consumer: ConsumerId) {
        self.update(consumer, |_| {});
        let Some(Share { window: Some(id), .. }) = self.shares.remove(&consumer) else { return };
        let Some(window) = self.windows.get_mut(&id) else { return };
        window.members -= 1;
        if window.closed {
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

    /// Others are asked in its place, since its queue may be out of reach for long.
    pub(super) fn recall_is_overdue(&mut self, consumer: ConsumerId) {
        self.update(consumer, |_| {});
    }

    fn update(&mut self, consumer: ConsumerId, update: impl FnOnce(&mut Share)) {
        let Some(share) = self.shares.get_mut(&consumer) else { return };
        let Some(window) = share.in_line else { return update(share) };
        self.windows.get_mut(&window).into_iter().for_each(|window| window.step_out(consumer, share));
        share.in_line = None;
        update(share);
        self.out_of_line.push(consumer);
        self.mark(window);
    }

    fn mark(&mut self, id: WindowId) {
        if self.windows.get_mut(&id).is_some_and(|window| !std::mem::replace(&mut window.changed, true)) {
            self.changed.push(id);
        }
    }

    /// The loans that follow from all that has changed since the last call.
    pub(super) fn rebalance(&mut self) -> Vec<Loan> {
        while let Some(consumer) = self.out_of_line.pop() {
            let Some(share) = self.shares.get_mut(&consumer).filter(|share| share.in_line.is_none()) else { continue };
            let is_sized = |id: &WindowId| self.windows.get(id).is_some_and(|window| window.size.is_some());
            let id = share.window.filter(is_sized).unwrap_or(POOL);
            let pool = || Window { size: Some(POOL_SIZE), is_pool: true, ..Window::default() };
            self.windows.get_or_insert_with(id, pool).line_up(consumer, share);
            share.in_line = Some(id);
            self.mark(id);
        }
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
    fn used_by(&self, share: &Share) -> u32 {
        if self.is_pool { share.lent } else { share.used() }
    }

    /// It goes by halves, so that few of those who join cause a recall.
    fn lent_max(&self) -> u32 {
        if self.is_pool { (POOL_SIZE / self.counted.next_power_of_two()).clamp(1, LENT_MAX) } else { LENT_MAX }
    }

    fn line_up(&mut self, id: ConsumerId, share: &Share) {
        (self.used, self.counted) = (self.used + u64::from(self.used_by(share)), self.counted + 1);
        if share.wanted(self.lent_max()) > 0 {
            self.wanting.insert((self.used_by(share), share.turn, id));
            self.starved.extend(share.starved.then_some((share.turn, id)));
        }
        self.recallable.extend((share.lent > 0 && !share.recalling).then_some((Reverse(share.lent), id)));
    }

    fn step_out(&mut self, id: ConsumerId, share: &Share) {
        (self.used, self.counted) = (self.used - u64::from(self.used_by(share)), self.counted - 1);
        self.wanting.remove(&(self.used_by(share), share.turn, id));
        self.starved.remove(&(share.turn, id));
        self.recallable.remove(&(Reverse(share.lent), id));
    }

    fn free(&self) -> u32 {
        self.size.map_or(u32::MAX, |size| u64::from(size).saturating_sub(self.used) as u32)
    }

    fn change(
        &mut self,
        id: ConsumerId,
        shares: &mut SmallMap<ConsumerId, Share>,
        change: impl FnOnce(&mut Share) -> Loan,
    ) -> Loan {
        let share = shares.get_mut(&id).expect("every member has one");
        self.step_out(id, share);
        let loan = change(share);
        self.line_up(id, share);
        loan
    }

    /// Shares what is free among the members of one line.
    fn lend(&mut self, starved_only: bool, shares: &mut SmallMap<ConsumerId, Share>, loans: &mut Vec<Loan>) {
        // Each that is served takes at least one.
        let (most, lent_max) = (self.free() as usize, self.lent_max());
        let (waiting, line): (usize, Vec<ConsumerId>) = match starved_only {
            true => (self.starved.len(), self.starved.iter().take(most).map(|(_, id)| *id).collect()),
            false => (self.wanting.len(), self.wanting.iter().take(most).map(|(.., id)| *id).collect()),
        };
        for (place, id) in line.into_iter().enumerate() {
            self.turns += 1;
            let (fair, turn) = (self.free().div_ceil((waiting - place) as u32), self.turns);
            let loan = self.change(id, shares, |share| {
                let amount = share.wanted(lent_max).min(fair);
                (share.lent, share.starved, share.turn) = (share.lent + amount, false, turn);
                Loan::Lend(id, amount)
            });
            // Its part of the pool may have shrunk since it lined up.
            loans.extend((loan != Loan::Lend(id, 0)).then_some(loan));
        }
    }

    fn rebalance(&mut self, shares: &mut SmallMap<ConsumerId, Share>, loans: &mut Vec<Loan>) {
        self.lend(true, shares, loans);
        // Those late in the line may have wanted less than was kept for them.
        while self.free() > 0 && !self.wanting.is_empty() {
            self.lend(false, shares, loans);
        }
        if self.is_pool { self.even_out(shares, loans) } else { self.recall(shares, loans) }
    }

    fn recall(&mut self, shares: &mut SmallMap<ConsumerId, Share>, loans: &mut Vec<Loan>) {
        let overdrawn = self.size.is_some_and(|size| self.used > size.into());
        for _ in 0..if overdrawn { usize::MAX } else { RECALLS_EACH * self.starved.len() } {
            let Some(&(_, id)) = self.recallable.first() else { break };
            loans.push(self.change(id, shares, |share| {
                share.recalling = true;
                Loan::Recall(id, if overdrawn { share.lent } else { share.lent.div_ceil(2) })
            }));
        }
    }

    fn even_out(&mut self, shares: &mut SmallMap<ConsumerId, Share>, loans: &mut Vec<Loan>) {
        let lent_max = self.lent_max();
        while let Some(&(Reverse(lent), id)) = self.recallable.first().filter(|(lent, _)| lent.0 > lent_max) {
            loans.push(self.change(id, shares, |share| {
                share.recalling = true;
                Loan::Recall(id, lent - lent_max)
            }));
        }
        // The client asked for no limit, so queues that do not answer a recall must not stop the others.
        while let Some(&(_, id)) = self.starved.first() {
            loans.push(self.change(id, shares, |share| {
                (share.lent, share.starved) = (share.lent + 1, false);
                Loan::Lend(id, 1)
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_window_is_never_overlent_and_never_idle_while_a_member_wants_credit(
            size in 1..40u32,
            steps in proptest::collection::vec((0..8, 0..20u64, any::<bool>()), 0..300),
        ) {
            let mut credit = Credit::default();
            let window = credit.open_window(Some(size));
            for (step, id, rebalances) in steps {
                let id = ConsumerId(id);
                match step {
                    0 | 1 if credit.shares.get(&id).is_none() => credit.add(id, Some(window), (step == 0).then_some(3)),
                    2 => credit.delivered(id, credit.lent(id).min(2)),
                    3 => credit.settled(id),
                    4 => credit.starved(id),
                    5 => credit.recalled(id, credit.lent(id).div_ceil(2)),
                    6 => credit.cancel(id),
                    _ => credit.remove(id),
                }
                if rebalances {
                    prop_assert!(credit.rebalance().iter().all(|(Loan::Lend(_, amount) | Loan::Recall(_, amount))| *amount > 0));
                    let shares = || credit.shares.iter().map(|(_, share)| share);
                    let used: u32 = shares().map(Share::used).sum();
                    prop_assert_eq!(u64::from(used), credit.windows[&window].used);
                    prop_assert!(used == size || used < size && shares().all(|share| share.wanted(LENT_MAX) == 0));
                    let is_starved = shares().any(|share| share.starved && share.wanted(LENT_MAX) > 0);
                    prop_assert!(!is_starved || shares().all(|share| share.lent == 0) || shares().any(|share| share.recalling));
                }
            }
        }
    }
}
