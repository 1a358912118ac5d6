//! The query for the rows that an UPDATE or DELETE changes.
//!
//! Planning takes time in the square of the columns that a query names. So a wide table's query
//! names only the key, and the rest of each row is then read by that key.

use std::collections::HashMap;

use arrow::{array::Array, compute::interleave};
use datafusion::sql::sqlparser::ast::{Expr, Query, TableFactor, TableWithJoins};
use noetl_core::{Error, Result};
use noetl_plan::{Part, table_alias, walk};

use super::{
    keys::{KeySet, Keys},
    partitions::{self, Partitions},
    target::{TARGET, Target},
};
use crate::{
    catalog::Stored,
    query::{Batch, RowBuffer},
    sql::{self, quoted, quoted_ident},
};

const MAX_NAMED_COLUMNS: usize = 64;

fn is_wide(stored: &Stored) -> bool {
    stored.columns.len() > MAX_NAMED_COLUMNS
}

pub(super) fn qualified(table: &str, column: &str) -> Expr {
    Expr::CompoundIdentifier(vec![quoted_ident(table), quoted_ident(column)])
}

/// A query for the table's rows that meet the condition, and the `values` of each.
pub(super) fn query(
    target: &Target,
    others: &[TableWithJoins],
    condition: Option<Expr>,
    values: &[Expr],
) -> Result<Box<Query>> {
    let stored = &target.stored;
    let named = match is_wide(stored) {
        true => stored.key.clone(),
        false => (0..stored.columns.len()).collect(),
    };
    let template = format!("SELECT 1 FROM {} AS {}", quoted(TARGET), quoted(&target.alias));
    let mut query = sql::select_from_template(&template, |select| {
        let old = named.iter().map(|old| qualified(&target.alias, &stored.columns[*old].name));
        let items = old.chain(values.iter().cloned()).enumerate();
        select.projection =
            items.map(|(position, expr)| sql::select_item(expr, position)).collect();
        select.from.extend_from_slice(others);
        select.selection = condition;
    })?;
    if stored.primary_key().is_none() && stored.columns.iter().all(|column| column.name != "ctid") {
        name_hidden_key(target, &mut query)?;
    }
    Ok(query)
}

/// Lets `ctid` stand for a table's hidden key, which is all that tells its equal rows apart.
fn name_hidden_key(target: &Target, query: &mut Query) -> Result<()> {
    let (stored, mut is_named) = (&target.stored, false);
    walk(query, &mut |part| {
        let name = match part {
            Part::Expr(Expr::Identifier(name)) => Some(name),
            Part::Expr(Expr::CompoundIdentifier(path)) => path.last_mut(),
            _ => None,
        };
        if let Some(name) = name.filter(|name| sql::folded(name) == "ctid") {
            (*name, is_named) = (quoted_ident(&stored.columns[stored.key[0]].name), true);
        }
        Ok(())
    })?;
    walk(query, &mut |part| {
        if is_named
            && let Part::Table(TableFactor::Table { name, alias, .. }) = part
            && target.scope.relation(&sql::Name::of(name)?).is_ok_and(|other| other.id == stored.id)
        {
            alias.get_or_insert_with(|| table_alias(quoted_ident(sql::last_part(name)), []));
            *name = vec![quoted_ident(TARGET)].into();
        }
        Ok(())
    })
}

/// Runs such a query, and calls `visit` with whole rows, each followed by its values. A row that
/// matches several rows of the other tables counts once.
pub(super) async fn for_each(
    target: &Target<'_>,
    query: Box<Query>,
    mut visit: impl FnMut(Batch) -> Result<()> + Send,
) -> Result<()> {
    let joins = query.body.as_select().is_some_and(|select| select.from.len() > 1);
    let (keys, mut matches) = (Keys::new(&target.stored), RowBuffer::default());
    let mut rows = target.scope.query(query, target.parameters).await?;
    while let Some(mut batch) = rows.next(usize::MAX).await? {
        if is_wide(&target.stored) {
            batch = with_whole_rows(target, &keys, batch).await?;
        }
        match joins {
            true => matches.push(target.scope.server, batch)?,
            false => visit(batch)?,
        }
    }
    let count = partitions::count(target, &matches)?;
    let matches = Partitions::new(target, &matches, count).await?;
    for partition in 0..count {
        let mut seen = KeySet::new();
        for batch in matches.batches(partition) {
            visit(keys.retain(&batch?, |key| seen.insert(key.into()))?)?;
            target.yield_now().await?;
        }
    }
    Ok(())
}

/// Replaces the key columns that a batch starts with by the rows that have those keys.
async fn with_whole_rows(target: &Target<'_>, keys: &Keys, mut batch: Batch) -> Result<Batch> {
    let values = batch.columns.split_off(target.stored.key.len());
    let wanted = keys.encode(&batch)?;
    let found = target.with_keys(batch.columns).await?;
    let mut places = HashMap::new();
    for (number, part) in found.iter().enumerate() {
        let encoded = keys.of(part)?;
        places.extend(encoded.iter().enumerate().map(|(row, key)| (key.to_vec(), (number, row))));
    }
    let places: Option<Vec<_>> = wanted.iter().map(|key| places.get(key).copied()).collect();
    let places = places.ok_or_else(|| Error::internal("a row is not under its own key"))?;
    let column = |column: usize| {
        let parts: Vec<&dyn Array> = found.iter().map(|part| &*part.columns[column]).collect();
        interleave(&parts, &places)
    };
    let columns = (0..target.stored.columns.len()).map(column).collect::<Result<_, _>>()?;
    let mut whole = Batch { columns, rows: places.len() };
    whole.columns.extend(values);
    Ok(whole)
}
