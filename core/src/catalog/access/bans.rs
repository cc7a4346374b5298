//! [`Bans`]: the client ids, users and addresses that are kept out, whatever their credentials.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::catalog::definitions::{Change, DefineError, Definition, Draft};
use crate::model::spec::{SpecError, check_name};
use crate::model::time::Timestamp;

const BANS_MAX: usize = 100_000;
const REASON_BYTES_MAX: usize = 255;
/// In one change.
const REMOVED_MAX: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum BanKind {
    ClientId,
    Username,
    PeerHost,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ban {
    pub kind: BanKind,
    pub who: String,
    pub by: String,
    pub reason: String,
    pub at: Timestamp,
    pub until: Option<Timestamp>,
}

impl Ban {
    /// It has no end.
    pub fn new(kind: BanKind, who: &str, at: Timestamp) -> Result<Self, SpecError> {
        let who = match kind {
            BanKind::PeerHost => address(who.parse().map_err(|_| SpecError::new("who", "is not an IP address"))?),
            _ => check_name(who).map(|()| who.into()).map_err(|_| SpecError::new("who", "must have 1 to 255 bytes"))?,
        };
        Ok(Self { kind, who, by: String::new(), reason: String::new(), at, until: None })
    }

    pub fn holds(&self, now: Timestamp) -> bool {
        self.until.is_none_or(|until| until > now)
    }
}

/// An address has many spellings.
fn address(address: IpAddr) -> String {
    address.to_canonical().to_string()
}

#[derive(Clone, Default)]
pub(crate) struct Bans(BTreeMap<BanKind, BTreeMap<String, Ban>>);

impl Bans {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Ban> {
        self.0.values().flat_map(BTreeMap::values)
    }

    fn get(&self, kind: BanKind, who: &str) -> Option<&Ban> {
        self.0.get(&kind)?.get(who)
    }

    pub(crate) fn put(&mut self, ban: Ban) {
        self.0.entry(ban.kind).or_default().insert(ban.who.clone(), ban);
    }

    pub(crate) fn remove(&mut self, ban: &Ban) {
        self.0.get_mut(&ban.kind).map(|bans| bans.remove(&ban.who));
    }

    pub(crate) fn keep_out(&self, client_id: &str, username: &str, peer: Option<IpAddr>, now: Timestamp) -> bool {
        let holds = |kind, who: &str| self.get(kind, who).is_some_and(|ban| ban.holds(now));
        !self.0.is_empty()
            && (holds(BanKind::ClientId, client_id)
                || holds(BanKind::Username, username)
                || peer.is_some_and(|peer| holds(BanKind::PeerHost, &address(peer))))
    }
}

impl Draft<'_> {
    /// It replaces any of the same kind and name, and clears some that have run out.
    pub(crate) fn put_ban(&mut self, ban: &Ban, now: Timestamp) -> Result<(), DefineError> {
        if ban.by.len().max(ban.reason.len()) > REASON_BYTES_MAX {
            return Err(
                SpecError::new("reason", format_args!("it and `by` may have {REASON_BYTES_MAX} bytes each")).into()
            );
        }
        if !ban.holds(now) {
            return Err(SpecError::new("until", "has passed").into());
        }
        let is_same = |other: &Ban| (other.kind, &other.who) == (ban.kind, &ban.who);
        let cleared = self.remove_bans(|other| !other.holds(now) && !is_same(other));
        let bans = self.current.ban_list();
        if bans.get(ban.kind, &ban.who).is_none()
            && bans.0.values().map(BTreeMap::len).sum::<usize>() - cleared >= BANS_MAX
        {
            return Err(SpecError::new("who", format_args!("there can be at most {BANS_MAX} bans")).into());
        }
        self.changes.push(Change::Put(Definition::Ban(Box::new(ban.clone()))));
        Ok(())
    }

    /// Returns how many it removed, which may not be all.
    pub(crate) fn remove_bans(&mut self, goes: impl Fn(&Ban) -> bool) -> usize {
        let (going, before) =
            (self.current.ban_list().iter().filter(|ban| goes(ban)).take(REMOVED_MAX), self.changes.len());
        self.changes.extend(going.map(|ban| Change::Remove(Definition::Ban(Box::new(ban.clone())))));
        self.changes.len() - before
    }
}
