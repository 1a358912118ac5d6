//! Checks that a statement leaves each key, and each value of a unique index, with one row.

use std::sync::Arc;

use futures::TryStreamExt;
use noetl_core::{Error, Result};

use super::{
    Changes,
    keys::{KeySet, Keys},
    partitions::{self, Partitions},
    target::Target,
};
use crate::{
    catalog::{Stored, Unique},
    query::{Batch, Scope},
};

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

/// The distinct values of some rows in the columns of an index, less those with a NULL.
fn values_of(stored: &Stored, unique: &Unique, rows: &Batch) -> Result<Batch> {
    let (keys, mut seen, mut numbers) =
        (Keys::of_columns(stored, &unique.columns), KeySet::new(), 0..);
    let is_new = |value: &[u8]| {
        numbers.next().is_some_and(|row| !keys.has_null(rows, row)) && seen.insert(value.into())
    };
    Ok(keys.retain(rows, is_new)?.pick(&unique.columns))
}

/// The values that a statement writes, each batch with the number of its index.
pub(super) fn values(stored: &Stored, changes: &Changes) -> Result<Vec<(usize, Batch)>> {
    let mut all = Vec::new();
    for batch in changes.written.batches() {
        let batch = batch?;
        for (number, unique) in stored.uniques.iter().enumerate() {
            all.push((number, values_of(stored, unique, &batch)?));
        }
    }
    Ok(all)
}

async fn with_values(
    scope: &Scope<'_>,
    stored: &Arc<Stored>,
    unique: &Unique,
    values: Batch,
) -> Result<Vec<Batch>> {
    if values.rows == 0 {
        return Ok(Vec::new());
    }
    let keys = Keys::of_columns(stored, &unique.columns);
    let wanted: KeySet = keys.encode(&values)?.iter().map(Box::from).collect();
    let found = scope.indexed_table(stored, Vec::new())?.with_values(unique, values);
    let matching = found
        .and_then(|rows| std::future::ready(keys.retain(&rows, |value| wanted.contains(value))));
    scope.limit.run(matching.try_collect()).await
}

/// The table's rows that clash with these in a unique index.
pub(super) async fn clashing(
    target: &Target<'_>,
    unique: &Unique,
    rows: &Batch,
) -> Result<Vec<Batch>> {
    with_values(&target.scope, &target.stored, unique, values_of(&target.stored, unique, rows)?)
        .await
}

/// Fails if two rows have one of these [`values`]. The scope must show the writes that they are from.
pub(super) async fn check_values(
    scope: &Scope<'_>,
    stored: &Arc<Stored>,
    written: Vec<(usize, Batch)>,
) -> Result<()> {
    for (number, values) in written {
        let (unique, mut seen) = (&stored.uniques[number], KeySet::new());
        for rows in with_values(scope, stored, unique, values).await? {
            let encoded = Keys::of_columns(stored, &unique.columns).of(&rows)?;
            if let Some(row) = encoded.iter().position(|value| !seen.insert(value.into())) {
                let value = noetl_types::row_text(&rows.pick(&unique.columns).columns, row);
                let message = format!(
                    "duplicate key value violates unique constraint \"{}\": {value}",
                    unique.name
                );
                return Err(Error::failed(message).with_sqlstate("23505"));
            }
        }
    }
    Ok(())
}
