//! A relation's rows for a sink that rewrites its target: in key order, if they fit in memory.

use arrow::{
    array::RecordBatch,
    compute::{SortColumn, concat_batches, lexsort_to_indices, take_record_batch},
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use noetl_core::{MB, Result};
use noetl_pb::Relation;
use noetl_tables::RelationReader;

const SORTED_BYTES: u64 = 16 * MB;

pub(super) fn rows(
    reader: RelationReader,
    relation: &Relation,
) -> BoxStream<'static, Result<RecordBatch>> {
    let layout = relation.layout.clone().unwrap_or_default();
    let shown: Vec<usize> =
        (0..layout.columns.len()).filter(|column| !layout.columns[*column].hidden).collect();
    if reader.estimated_bytes() > SORTED_BYTES || layout.key.is_empty() {
        return reader.scan(&shown);
    }
    let sorted = async move {
        let all: Vec<usize> = (0..layout.columns.len()).collect();
        let batches: Vec<RecordBatch> = reader.scan(&all).try_collect().await?;
        let Some(first) = batches.first() else { return Ok(None) };
        let batch = concat_batches(&first.schema(), &batches)?;
        let by = |column: &u32| SortColumn {
            values: batch.column(*column as usize).clone(),
            options: None,
        };
        let order = lexsort_to_indices(&layout.key.iter().map(by).collect::<Vec<_>>(), None)?;
        Ok(Some(take_record_batch(&batch.project(&shown)?, &order)?))
    };
    futures::stream::once(sorted).filter_map(|batch: Result<_>| async { batch.transpose() }).boxed()
}
