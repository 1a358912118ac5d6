//! Checks that a statement leaves each key with one row.

use noetl_core::{Error, Result};

use super::{
    Changes,
    overlay::{KeySet, Keys},
    partitions::{self, Partitions},
    target::Target,
};
use crate::{catalog::Stored, query::Batch};

/// Fails if two written rows share a key, or one has the key of a stored row that is not deleted.
pub(super) async fn check(target: &Target<'_>, changes: &Changes) -> Result<()> {
    let (keys, count) = (Keys::new(&target.stored), partitions::count(target, &changes.written)?);
    let deleted = Partitions::new(target, &changes.deleted, count).await?;
    let written = Partitions::new(target, &changes.written, count).await?;
    for partition in 0..count {
        let (mut freed, mut seen) = (KeySet::new(), KeySet::new());
        for batch in deleted.batches(partition) {
            freed.extend(keys.set(&[batch?])?);
        }
        for batch in written.batches(partition) {
            let batch = batch?;
            let stored = keys.set(&target.existing(&batch).await?)?;
            let is_taken = |key: &[u8]| {
                !seen.insert(key.into()) || stored.contains(key) && !freed.contains(key)
            };
            if let Some(row) = keys.of(&batch)?.iter().position(is_taken) {
                return Err(duplicate(&target.stored, &batch, row));
            }
        }
    }
    Ok(())
}

pub(super) fn duplicate(stored: &Stored, rows: &Batch, row: usize) -> Error {
    let key = noetl_types::row_text(&rows.pick(&stored.key).columns, row);
    Error::failed(format!("duplicate key {key} in table \"{}\"", stored.name))
        .with_sqlstate("23505")
}
