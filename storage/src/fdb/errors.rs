//! Sorts FoundationDB's error codes into permanent errors, passing errors and unknown outcomes.

use foundationdb::FdbError;

use crate::{Batch, StoreError, Write};

const TRANSACTION_TOO_LARGE: i32 = 2101;
const KEY_TOO_LARGE: i32 = 2102;
const VALUE_TOO_LARGE: i32 = 2103;

/// For any call that cannot have written anything.
pub(super) fn of_read(error: FdbError) -> StoreError {
    match is_permanent(error) {
        true => StoreError::Failed(describe(error)),
        false => StoreError::Unavailable(describe(error)),
    }
}

pub(super) fn of_commit(error: FdbError, batch: &Batch) -> StoreError {
    let longest = |length: fn(&Write) -> usize| batch.writes.iter().map(length).max().unwrap_or(0);
    // The library does not say what its limit is. Only a cluster with lowered limits gets here, so it is below `bytes`.
    let too_large = |what, bytes: usize| StoreError::TooLarge { what, bytes, limit: bytes.saturating_sub(1) };
    match error.code() {
        TRANSACTION_TOO_LARGE => too_large("batch", batch.bytes()),
        KEY_TOO_LARGE => too_large("key", longest(|write| write.key().len())),
        VALUE_TOO_LARGE => {
            too_large("value", longest(|write| if let Write::Put(_, value) = write { value.len() } else { 0 }))
        }
        _ if is_permanent(error) || error.is_retryable_not_committed() => of_read(error),
        // The library's `is_maybe_committed` leaves out time-outs, after which a commit may land all the same.
        _ => StoreError::OutcomeUnknown(describe(error)),
    }
}

/// Whether the same call would always fail in the same way: the 2000s are misuse of the API, the 6000s denied access.
fn is_permanent(error: FdbError) -> bool {
    /// These two end without a restart, when the cluster's upgrade is over or a certificate has been renewed.
    const INCOMPATIBLE_PROTOCOL_VERSION: i32 = 2100;
    const TLS_ERROR: i32 = 2107;
    !matches!(error.code(), INCOMPATIBLE_PROTOCOL_VERSION | TLS_ERROR)
        && matches!(error.code(), 2000..2300 | 6000..7000)
}

fn describe(error: FdbError) -> String {
    format!("FoundationDB error {}: {}", error.code(), error.message())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foundationdb_errors_are_sorted_by_what_a_retry_would_do() {
        let of = |code| of_commit(FdbError::from_code(code), Batch::default().put("key", "value"));
        for (code, named) in [(2101, "batch"), (2102, "key"), (2103, "value")] {
            assert!(matches!(of(code), StoreError::TooLarge { what, .. } if what == named));
        }
        let (key_outside_legal_range, permission_denied) = (2004, 6000);
        for code in [key_outside_legal_range, permission_denied] {
            assert!(matches!(of(code), StoreError::Failed(_)));
        }
        let (transaction_too_old, database_locked) = (1007, 1038);
        for code in [transaction_too_old, database_locked] {
            assert!(matches!(of(code), StoreError::Unavailable(_)));
        }
        let (commit_unknown_result, timed_out) = (1021, 1031);
        for code in [commit_unknown_result, timed_out] {
            assert!(matches!(of(code), StoreError::OutcomeUnknown(_)));
            assert!(matches!(of_read(FdbError::from_code(code)), StoreError::Unavailable(_)));
        }
    }
}
