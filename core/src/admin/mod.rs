//! What is done to queues, exchanges and users other than moving messages. Each handle checks its holder's rights.

mod browse;
pub(crate) mod delayed;
mod examine;
pub(crate) mod explain;
mod idle_lists;
pub(crate) mod losses;
pub(crate) mod preview;
pub(crate) mod queues;
mod redrive;
mod scheduled;
pub(crate) mod streams;
pub(crate) mod topology;
pub(crate) mod traces;
pub(crate) mod usage;
pub(crate) mod users;
mod vhost_records;

use crate::catalog::access::Access;
use crate::catalog::definitions::{DefineError, Draft};
use crate::model::rights::{Denied, Role};
use crate::runtime::services::Services;

/// Makes a change that only an administrator may make.
async fn administer<T: Send + 'static>(
    services: &Services,
    access: &Access,
    plan: impl Fn(&mut Draft<'_>) -> Result<T, DefineError> + Send + Sync + 'static,
) -> Result<T, DefineError> {
    access.check_role(Role::Administrator)?;
    let access = access.clone();
    let changed = services.catalog.change(move |draft| match access.is_current(draft.current) {
        true => plan(draft),
        // Above all, someone else has made the first user since this one came in without an account.
        false => Err(Denied::Role(Role::Administrator).into()),
    });
    changed.await
}
