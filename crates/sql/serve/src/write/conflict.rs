//! `INSERT … ON CONFLICT`.

use datafusion::sql::sqlparser::ast::{ConflictTarget, OnConflict, OnConflictAction, OnInsert};
use noetl_core::{Error, Result};

use super::{
    Changes,
    keys::{KeySet, Keys},
    partitions::{self, Partitions},
    target::Target,
    unique, update,
};
use crate::{
    catalog::{Stored, Unique},
    query::RowBuffer,
    sql::{folded, last_part, unsupported},
};

/// The unique indexes that the clause is about. `None` stands for the table's own key.
fn arbiters<'a>(stored: &'a Stored, on: &OnConflict) -> Result<Vec<Option<&'a Unique>>> {
    let mut all = [None].into_iter().chain(stored.uniques.iter().map(Some));
    let found = match &on.conflict_target {
        None if on.action == OnConflictAction::DoNothing => return Ok(all.collect()),
        None => all.next(),
        Some(ConflictTarget::Columns(names)) => {
            let columns = stored.listed_columns(&names.iter().map(folded).collect::<Vec<_>>())?;
            let is_same = |key: &[usize]| {
                key.len() == columns.len() && columns.iter().all(|column| key.contains(column))
            };
            all.find(|unique| is_same(unique.map_or(&stored.key, |unique| &unique.columns)))
        }
        Some(ConflictTarget::OnConstraint(name)) => {
            let is_it = |unique: &&Unique| unique.name.rsplit('.').next() == Some(&last_part(name));
            let is_key = stored.key_name() == last_part(name);
            stored.uniques.iter().find(is_it).map(Some).or(is_key.then_some(None))
        }
    };
    let message = "ON CONFLICT must name the table's primary key, or a unique constraint or index";
    Ok(vec![found.ok_or_else(|| Error::invalid(message).with_sqlstate("42P10"))?])
}

pub(super) async fn resolve(
    target: &mut Target<'_>,
    rows: RowBuffer,
    on: &OnInsert,
) -> Result<Changes> {
    let OnInsert::OnConflict(on) = on else { return Err(unsupported("ON DUPLICATE KEY")) };
    let stored = target.stored.clone();
    let arbiters = arbiters(&stored, on)?;
    let keys = arbiters.iter().map(|unique| {
        Keys::of_columns(&stored, unique.map_or(&stored.key, |unique| &unique.columns))
    });
    let keys: Vec<_> = keys.collect();
    let count = if arbiters == [None] { partitions::count(target, &rows)? } else { 1 };
    let (given, mut changes) = (Partitions::new(target, &rows, count).await?, Changes::default());
    for partition in 0..count {
        let mut seen = vec![KeySet::new(); keys.len()];
        for batch in given.batches(partition) {
            let (batch, mut existing, mut taken) = (batch?, Vec::new(), Vec::new());
            super::rules::check_not_null(&stored, &batch)?;
            for (arbiter, keys) in arbiters.iter().zip(&keys) {
                existing = match arbiter {
                    Some(unique) => unique::clashing(target, unique, &batch).await?,
                    None => target.existing(&batch).await?,
                };
                taken.push((keys.of(&batch)?, keys.set(&existing)?));
            }
            let (mut is_new, mut repeated) = (Vec::with_capacity(batch.rows), None);
            for row in 0..batch.rows {
                let values = || {
                    (0..keys.len())
                        .filter(|at| !keys[*at].has_null(&batch, row))
                        .map(|at| (at, taken[at].0.get(row)))
                };
                let is_repeat = values().any(|(at, value)| seen[at].contains(value));
                let is_free =
                    !is_repeat && values().all(|(at, value)| !taken[at].1.contains(value));
                values()
                    .filter(|_| is_free || keys.len() == 1)
                    .for_each(|(at, value)| _ = seen[at].insert(value.into()));
                repeated = repeated.or(is_repeat.then_some(row));
                is_new.push(is_free);
            }
            let new = batch.filter(&is_new.into())?;
            if !arbiters.contains(&None) && new.rows > 0 {
                unique::check(
                    target,
                    &Changes { written: vec![new.clone()].into(), ..Changes::default() },
                )
                .await?;
            }
            if let OnConflictAction::DoUpdate(action) = &on.action {
                if let Some(row) = repeated {
                    let error = unique::duplicate(&stored, &batch, row).with_sqlstate("21000");
                    return Err(error.context("ON CONFLICT DO UPDATE cannot change a row twice"));
                }
                update::on_conflict(
                    target,
                    &keys[0].columns,
                    existing,
                    batch,
                    action,
                    &mut changes,
                )
                .await?;
            }
            changes.written.push(target.scope.server, new)?;
        }
    }
    update::check_moves(target, changes).await
}
