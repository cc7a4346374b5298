//! [`Topology`]: virtual hosts, exchanges, bindings, policies and settings.

use std::sync::Arc;

use futures_util::TryFutureExt;
use serde_json::Value;

use super::preview::{Preview, Proposal};
use super::{administer, vhost_records};
use crate::catalog::access::{Access, User};
use crate::catalog::definitions::{
    Binding, DefineError, Draft, Exchange, Import, ImportExtras, Policy, RouteError, VhostOptions, to_json,
};
use crate::model::message::Address;
use crate::model::rights::{Right, Role};
use crate::runtime::services::Services;

/// How much of an import goes into one change, which is also written to the log and must fit in a commit.
const IMPORT_STEP_BYTES: usize = 128 << 10;

/// Works on what is defined around the queues, with the rights of a [`crate::Broker`] handle. A change holds on every
/// live node by the time its call returns.
#[derive(Clone, Copy)]
pub struct Topology<'a> {
    services: &'a Arc<Services>,
    access: &'a Access,
}

impl<'a> Topology<'a> {
    pub(crate) fn new(services: &'a Arc<Services>, access: &'a Access) -> Self {
        Self { services, access }
    }

    pub fn has_vhost(self, name: &str) -> bool {
        self.services.catalog.read().has_vhost(name)
    }

    pub fn vhost_options(self, name: &str) -> Option<VhostOptions> {
        self.services.catalog.read().vhost_options(name).cloned()
    }

    pub fn exchange(self, vhost: &str, name: &str) -> Option<Exchange> {
        self.services.catalog.read().exchange(vhost, name).cloned()
    }

    /// Refuses an address that a client may not publish to.
    pub fn check_address(self, vhost: &str, address: &Address<'_>) -> Result<(), RouteError> {
        self.services.catalog.read().check_address(vhost, address)
    }

    /// `false` if it exists.
    pub async fn add_vhost(self, name: &str) -> Result<bool, DefineError> {
        let name = name.to_owned();
        administer(self.services, self.access, move |draft| draft.add_vhost(&name)).await
    }

    /// Adds the virtual host if it is missing, and returns whether it was. `edit` may be called more than once. A limit
    /// that is lowered removes nothing.
    pub async fn set_vhost(
        self,
        name: &str,
        edit: impl Fn(&mut VhostOptions) + Send + Sync + 'static,
    ) -> Result<bool, DefineError> {
        let name = name.to_owned();
        administer(self.services, self.access, move |draft| {
            let mut options = draft.current.vhost_options(&name).cloned().unwrap_or_default();
            edit(&mut options);
            draft.set_vhost(&name, options)
        })
        .await
    }

    /// Deletes all that it holds, in as many changes as that takes, and then closes its clients. `false` if there was none.
    pub async fn delete_vhost(self, name: &str) -> Result<bool, DefineError> {
        let clear = |is_gone| vhost_records::clear(self.services, name, is_gone).map_err(|_| DefineError::Unavailable);
        let (checked, shrunk) = (name.to_owned(), name.to_owned());
        if !administer(self.services, self.access, move |draft| draft.has_vhost_to_remove(&checked)).await? {
            return Ok(false);
        }
        // First, so that a failure leaves the host to be deleted again. Its clients can write until it is gone.
        clear(false).await?;
        let shrink = move |draft: &mut Draft<'_>| draft.shrink_vhost(&shrunk);
        while self.services.catalog.change(shrink.clone()).await? {}
        clear(true).await?;
        Ok(true)
    }

    /// It holds for living queues at once. `false` if it replaces one of that name.
    pub async fn set_policy(self, policy: Policy) -> Result<bool, DefineError> {
        administer(self.services, self.access, move |draft| draft.set_policy(&policy)).await
    }

    /// `false` if there was none.
    pub async fn delete_policy(self, vhost: &str, name: &str) -> Result<bool, DefineError> {
        let (vhost, name) = (vhost.to_owned(), name.to_owned());
        administer(self.services, self.access, move |draft| Ok(draft.remove_policy(&vhost, &name))).await
    }

    /// `false` if one of that name exists. It is left as it is, for the caller to compare.
    pub async fn declare_exchange(self, exchange: Exchange) -> Result<bool, DefineError> {
        self.access.check_new_exchange(&self.services.catalog.read(), &exchange)?;
        self.services.catalog.change(move |draft| draft.add_exchange(&exchange)).await
    }

    /// `false` if there was none.
    pub async fn delete_exchange(self, vhost: &str, name: &str, if_unused: bool) -> Result<bool, DefineError> {
        self.access.check_exchange(Right::Configure, vhost, name)?;
        let (vhost, name) = (vhost.to_owned(), name.to_owned());
        let deleted = self.services.catalog.change(move |draft| {
            let Some(exchange) = draft.current.exchange(&vhost, &name) else { return Ok(false) };
            if if_unused && draft.current.bindings_from(&vhost, &name).next().is_some() {
                return Err(DefineError::ExchangeInUse);
            }
            draft.remove_exchange(exchange);
            Ok(true)
        });
        deleted.await
    }

    /// With [`crate::Matching::Key`], the source's own kind is used, whichever is given.
    pub async fn bind(self, binding: Binding) -> Result<(), DefineError> {
        self.access.check_binding(&self.services.catalog.read(), &binding)?;
        self.services.catalog.change_queues(move |draft| draft.add_binding(&binding)).await
    }

    /// `false` if there was no such binding.
    pub async fn unbind(self, binding: Binding) -> Result<bool, DefineError> {
        self.access.check_binding(&self.services.catalog.read(), &binding)?;
        self.services.catalog.change_queues(move |draft| Ok(draft.remove_binding(&binding))).await
    }

    /// Overrides settings, all or none, by dotted key such as `mq.gc_interval`. `None` resets one.
    pub async fn set_settings(self, settings: Vec<(String, Option<Value>)>) -> Result<(), DefineError> {
        administer(self.services, self.access, move |draft| draft.set_settings(&settings)).await
    }

    /// What a change would do now. It fails as the change would, and changes nothing.
    pub async fn preview(self, proposal: Proposal) -> Result<Preview, DefineError> {
        Preview::of(self.services, self.access, proposal).await
    }

    /// For an import that has no [`Import::problems`]. If the store fails half-way, importing again completes it.
    pub async fn import(self, import: Import) -> Result<(), DefineError> {
        self.import_with(import, ImportExtras::default()).await
    }

    /// As [`Self::import`], with what that has no place for.
    pub async fn import_with(self, mut import: Import, mut extras: ImportExtras) -> Result<(), DefineError> {
        self.access.check_role(Role::Administrator)?;
        // Each of these adds several definitions.
        for vhost in &import.vhosts {
            self.add_vhost(vhost).await?;
        }
        // Policies come before queues, so that no queue ever lacks its limits.
        self.add_each(import.policies, |draft, policy| draft.set_policy(policy).map(drop)).await?;
        self.add_each(import.exchanges, |draft, exchange| draft.add_exchange(exchange).map(drop)).await?;
        // A group is checked against the stream that is there.
        let (groups, others): (Vec<_>, Vec<_>) =
            import.queues.into_iter().partition(|(.., spec)| spec.group_of().is_some());
        for queues in [others, groups] {
            self.add_each(queues, |draft, (vhost, name, spec)| match draft.current.queue(vhost, name) {
                Some(_) => Ok(()),
                None => draft.add_queue(vhost, name, spec).map(drop),
            })
            .await?;
        }
        self.add_each(import.bindings, |draft, binding| draft.add_binding(binding)).await?;
        for (vhost, options) in extras.vhost_options {
            self.set_vhost(&vhost, move |old| old.clone_from(&options)).await?;
        }
        // Whichever change is the last to be made, an administrator can sign in.
        import.users.sort_by_key(|user| !user.can_administer());
        let with_extras =
            |user: User| (extras.user_tags.remove(&user.name), extras.user_peeks.remove(&user.name), user);
        self.add_each(import.users.into_iter().map(with_extras).collect(), |draft, (tags, peek, user)| {
            let keys = draft.current.user(&user.name).map(|old| old.keys.clone()).unwrap_or_default();
            let mut record = draft.record_with(User { keys, ..user.clone() });
            tags.iter().for_each(|tags| record.tags.clone_from(tags));
            peek.iter().for_each(|peek| record.peek.clone_from(peek));
            draft.put_user_record(record)
        })
        .await
    }

    async fn add_each<T: serde::Serialize + Send + Sync + 'static>(
        self,
        items: Vec<T>,
        add: fn(&mut Draft<'_>, &T) -> Result<(), DefineError>,
    ) -> Result<(), DefineError> {
        let step_bytes = IMPORT_STEP_BYTES.min(self.services.storage.store().batch_bytes_max() / 32);
        let mut items = items.into_iter();
        while items.len() > 0 {
            let (mut some, mut bytes) = (Vec::new(), 0);
            while bytes < step_bytes
                && let Some(item) = items.next()
            {
                bytes += to_json(&item).len();
                some.push(item);
            }
            let add_some = move |draft: &mut Draft<'_>| {
                some.iter().try_for_each(|item| add(draft, item))?;
                draft.check_an_administrator_remains()
            };
            self.services.catalog.change(add_some).await?;
        }
        Ok(())
    }
}
