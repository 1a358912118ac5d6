//! `RETURNING`. Its rows are worked out before the write is handed over, so that an error leaves no
//! trace.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{Query, SelectItem};
use noetl_core::Result;

use super::target::{GIVEN, Target};
use crate::{
    query::{self, Batch, RowBuffer, Rows},
    sql::{self, quoted},
};

/// The query for the items, over these whole rows.
pub(super) fn query(
    target: &mut Target,
    items: &[SelectItem],
    rows: Option<Batch>,
) -> Result<Box<Query>> {
    let stored = target.stored.clone();
    let schema = Arc::new(stored.arrow.project(&stored.visible)?);
    target.provide_rows(GIVEN, schema, rows.map(|batch| batch.pick(&stored.visible)))?;
    let template = format!("SELECT 1 FROM {} AS {}", quoted(GIVEN), quoted(&target.alias));
    sql::select_from_template(&template, |select| select.projection = items.to_vec())
}

/// Anything but columns may be a subquery, which reads other keys.
pub(super) fn is_plain(target: &Target, items: &[SelectItem]) -> bool {
    query::outputs(&target.stored, &target.row_scope(), items).is_some()
}

pub(super) async fn rows(
    target: &mut Target<'_>,
    items: &[SelectItem],
    affected: &RowBuffer,
) -> Result<Rows> {
    let (server, mut returned) = (target.scope.server, RowBuffer::default());
    let mut batches = affected.batches();
    let columns = match query::outputs(&target.stored, &target.row_scope(), items) {
        Some((picked, columns)) => {
            batches.try_for_each(|batch| returned.push(server, batch?.pick(&picked)))?;
            columns
        }
        None => {
            let mut batch = batches.next().transpose()?;
            loop {
                let query = query(target, items, batch)?;
                let mut rows = target.scope.query(query, target.parameters).await?;
                while let Some(batch) = rows.next(usize::MAX).await? {
                    returned.push(server, batch)?;
                }
                batch = batches.next().transpose()?;
                if batch.is_none() {
                    break rows.columns;
                }
            }
        }
    };
    Ok(Rows::buffered(columns, returned))
}
