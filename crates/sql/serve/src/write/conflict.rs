//! `INSERT … ON CONFLICT`.

use datafusion::sql::sqlparser::ast::{ConflictTarget, OnConflictAction, OnInsert};
use noetl_core::{Error, Result};

use super::{
    Changes,
    overlay::{KeySet, Keys},
    partitions::{self, Partitions},
    target::Target,
    unique, update,
};
use crate::{
    query::RowBuffer,
    sql::{folded, unsupported},
};

pub(super) async fn resolve(
    target: &mut Target<'_>,
    rows: RowBuffer,
    on: &OnInsert,
) -> Result<Changes> {
    let OnInsert::OnConflict(on) = on else { return Err(unsupported("ON DUPLICATE KEY")) };
    let stored = target.stored.clone();
    if let Some(ConflictTarget::Columns(names)) = &on.conflict_target {
        let columns = stored.listed_columns(&names.iter().map(folded).collect::<Vec<_>>())?;
        if columns.len() != stored.key.len() || !columns.iter().all(|c| stored.key.contains(c)) {
            let message = "the columns of ON CONFLICT must be the table's primary key";
            return Err(Error::invalid(message).with_sqlstate("42P10"));
        }
    }
    let (keys, count) = (Keys::new(&stored), partitions::count(target, &rows)?);
    let (given, mut changes) = (Partitions::new(target, &rows, count).await?, Changes::default());
    for partition in 0..count {
        let mut seen = KeySet::new();
        for batch in given.batches(partition) {
            let batch = batch?;
            super::check_not_null(&stored, &batch)?;
            let existing = target.existing(&batch).await?;
            let (taken, encoded) = (keys.set(&existing)?, keys.of(&batch)?);
            let firsts: Vec<bool> = encoded.iter().map(|key| seen.insert(key.into())).collect();
            let is_new =
                encoded.iter().zip(&firsts).map(|(key, first)| *first && !taken.contains(key));
            let new = batch.filter(&Vec::from_iter(is_new).into())?;
            if let OnConflictAction::DoUpdate(action) = &on.action {
                if let Some(row) = firsts.iter().position(|first| !first) {
                    let error = unique::duplicate(&stored, &batch, row).with_sqlstate("21000");
                    return Err(error.context("ON CONFLICT DO UPDATE cannot change a row twice"));
                }
                update::on_conflict(target, existing, batch, action, &mut changes).await?;
            }
            changes.written.push(target.scope.server, new)?;
        }
    }
    update::check_moves(target, changes).await
}
