//! [`VhostOptions`]: what is said of a virtual host besides its name.

use serde::{Deserialize, Serialize};

use super::Definitions;
use super::draft::{DefineError, Draft};
use super::records::{Change, Definition, to_json};
use crate::model::spec::SpecError;

const OPTIONS_BYTES_MAX: usize = 16 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct VhostOptions {
    pub description: String,
    pub tags: Vec<String>,
    /// `classic` or `quorum`, for a declaration in RabbitMQ's terms that names no type.
    pub default_queue_type: Option<String>,
    /// Over all nodes, and all protocols but HTTP.
    pub max_connections: Option<u64>,
    pub max_queues: Option<u64>,
}

impl VhostOptions {
    pub fn check(&self) -> Result<(), SpecError> {
        if to_json(self).len() > OPTIONS_BYTES_MAX {
            return Err(SpecError::new("description", "may have 16 KiB, together with the tags"));
        }
        match self.default_queue_type.as_deref() {
            None | Some("classic" | "quorum") => Ok(()),
            Some(_) => Err(SpecError::new("default_queue_type", "must be classic or quorum")),
        }
    }
}

/// A virtual host has as many connections as its [`VhostOptions::max_connections`] allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("connection limit ({0}) is reached")]
#[non_exhaustive]
pub struct TooManyConnections(pub u64);

impl Definitions {
    /// `None` if there is no such virtual host.
    pub fn vhost_options(&self, vhost: &str) -> Option<&VhostOptions> {
        self.vhosts.get(vhost).map(|vhost| &vhost.options)
    }

    /// How many more queues the virtual host's own limit allows.
    pub(crate) fn room_in_vhost(&self, vhost: &str) -> u64 {
        let room = self.vhosts.get(vhost).and_then(|it| Some(it.options.max_queues?.saturating_sub(it.visible_queues)));
        room.unwrap_or(u64::MAX)
    }

    /// As [`Self::room_in_vhost`], under the broker's limit too.
    pub(crate) fn room_for_queues(&self, vhost: &str) -> u64 {
        self.room_in_vhost(vhost).min(self.settings.mq.max_queue_count.saturating_sub(self.visible_queues))
    }
}

impl Draft<'_> {
    /// Adds the virtual host if it is missing, and returns whether it was.
    pub(crate) fn set_vhost(&mut self, name: &str, options: VhostOptions) -> Result<bool, DefineError> {
        options.check()?;
        let is_new = self.add_vhost(name)?;
        if options != self.current.vhost_options(name).cloned().unwrap_or_default() {
            self.changes.push(Change::Put(Definition::VhostWith { name: name.into(), options }));
        }
        Ok(is_new)
    }

    pub(super) fn check_vhost_has_room(&self, name: &str) -> Result<(), DefineError> {
        let Some(vhost) = self.current.vhosts.get(name) else { return Ok(()) };
        let Some(most) = vhost.options.max_queues else { return Ok(()) };
        let is_added = |change: &&Change| {
            matches!(change, Change::Put(Definition::Queue(queue))
                if queue.vhost == name && !queue.spec.internal && self.current.queue_by_id(queue.id).is_none())
        };
        match vhost.visible_queues + (self.changes.iter().filter(is_added).count() as u64) < most {
            true => Ok(()),
            false => {
                Err(SpecError::new("vhost", format_args!("queue limit in vhost '{name}' ({most}) is reached")).into())
            }
        }
    }
}
