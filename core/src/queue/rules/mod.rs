//! The queue rules, by the stage of a message's life at which they apply.
//!
//! | Stage | Module |
//! |---|---|
//! | A message arrives, from a publisher or the inbox | [`admission`] |
//! | Its delay ends | [`scheduling`] |
//! | A group gets it from its stream | [`groups`] |
//! | It is given to a consumer, or taken | [`dispatch`] |
//! | Its delivery ends, or it is removed or dead-lettered | [`settlement`] |
//! | Its TTL, back-off or claim runs out | [`expiry`] |
//! | The queue is over a limit | [`trimming`] |
//!
//! [`lifetime`], [`stalls`], [`streams`] and [`trigger`] are rules for the queue as a whole. A rule that can block does so before it
//! changes anything, so its caller can simply try again.

pub(super) mod admission;
pub(super) mod dispatch;
pub(super) mod expiry;
pub(super) mod groups;
pub(super) mod lifetime;
pub(super) mod redrive;
pub(super) mod scheduling;
pub(super) mod settlement;
pub(super) mod stalls;
pub(super) mod streams;
pub(super) mod trigger;
pub(super) mod trimming;
