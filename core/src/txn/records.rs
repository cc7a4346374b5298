//! [`ApplicationRecords`]: records in spaces that a program which embeds the broker names for itself.

use strum::VariantArray;

use super::transaction::{Transaction, TransactionError};
use crate::catalog::access::Access;
use crate::model::rights::{Denied, Role};
use crate::runtime::services::Services;
use crate::store::kinds::{ApplicationSpace, RecordKind, Space};
use crate::store::records::{Record, RecordPage};

/// Reads the records that [`Transaction::put`] writes. The spaces that the broker uses itself, for sessions and the
/// like, are open only to an administrator.
#[derive(Clone, Copy)]
pub struct ApplicationRecords<'a> {
    services: &'a Services,
    access: &'a Access,
}

impl<'a> ApplicationRecords<'a> {
    pub(crate) fn new(services: &'a Services, access: &'a Access) -> Self {
        Self { services, access }
    }

    pub async fn get(self, space: &str, key: &[u8]) -> Result<Option<Record>, TransactionError> {
        self.check_space(space)?;
        Ok(self.services.records.get(ApplicationSpace(space), key).await?)
    }

    /// Up to `max` records whose keys start with `prefix` and come after `after`. Large ones make a page shorter.
    pub async fn page(
        self,
        space: &str,
        prefix: &[u8],
        after: Option<&[u8]>,
        max: usize,
    ) -> Result<RecordPage, TransactionError> {
        self.check_space(space)?;
        Ok(self.services.records.page(ApplicationSpace(space), prefix, after, max).await?)
    }

    /// Refuses writes to the broker's own spaces. Strings have permissions of their own.
    pub(crate) fn check_writes(self, transaction: &Transaction) -> Result<(), Denied> {
        let is_guarded = |kind: &&RecordKind| !matches!(kind, RecordKind::Strings | RecordKind::StringExpiries);
        let mut guarded = RecordKind::VARIANTS.iter().filter(is_guarded);
        let is_refused =
            !self.access.is_unlimited() && guarded.any(|it| transaction.keys_written_in(*it).next().is_some());
        if is_refused { self.access.check_role(Role::Administrator) } else { Ok(()) }
    }

    fn check_space(self, space: &str) -> Result<(), Denied> {
        // A stored key is the space's name, a zero byte and the record's key.
        let is_own = RecordKind::VARIANTS.iter().any(|kind| space.split('\0').next() == Some(kind.name()));
        if is_own { self.access.check_role(Role::Administrator) } else { Ok(()) }
    }
}
