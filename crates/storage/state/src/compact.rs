//! Merges runs, as a stream: it holds a few blocks of each input and one run of output.

use std::{collections::BTreeSet, sync::Arc};

use noetl_core::{Epoch, RELATION_LOG_SLOT, Result, table_id, table_node};
use noetl_proto::{Merge, Run, Tree};

use crate::{StateStore, lookup, run::RunBuilder};

/// The merge yields to other tasks, and can be cancelled, each time that it has read this much.
const SLICE_BYTES: usize = 256 << 10;

impl StateStore {
    /// Merges the input runs, and uploads and returns the runs that replace them, of which there
    /// may be none.
    pub async fn merge(&self, lease: u64, merge: &Merge) -> Result<Vec<Run>> {
        let inputs =
            self.snapshot(merge.pipeline, Tree { runs: merge.inputs.clone() }, Arc::new(()));
        let max_epoch = merge.inputs.iter().map(|run| run.max_epoch).max().unwrap_or(0);
        let live: BTreeSet<u64> = merge.live_nodes.iter().copied().collect();
        let stored = merge.inputs.iter().flat_map(|run| &run.tables).map(|stored| stored.table);
        let tables: BTreeSet<_> =
            stored.filter(|table| live.contains(&table_node(*table))).collect();

        let mut builder = RunBuilder::new(lease, merge.target_level, max_epoch, self.0.run_bytes);
        let mut outputs = Vec::new();
        for table in tables {
            let indexes = lookup::indexes(&inputs, &inputs.runs_of(table)[..1]).await?;
            let uncached = indexes[0].sections.iter().any(|s| s.table == table && s.uncached);
            builder.start_table(table, uncached);

            let node = table_node(table);
            let trimmed = merge.trimmed_logs.get(&node).filter(|_| table == table_id(node, 0));
            let is_relation_log = table == table_id(node, RELATION_LOG_SLOT);
            let trimmed =
                trimmed.or(merge.trimmed_relation_logs.get(&node).filter(|_| is_relation_log));
            let from = trimmed.map_or(Vec::new(), |epoch| log_key_after(*epoch));
            let mut cursor = inputs.table(table).scan(&from, None);
            let mut more = true;
            while more {
                let mut bytes = 0;
                let slice = cursor.visit(|(key, value)| {
                    if value.is_some() || !merge.bottom {
                        builder.add((key, value));
                    }
                    bytes += key.len() + value.map_or(0, <[u8]>::len);
                    bytes < SLICE_BYTES
                });
                more = slice.await?;
                for run in builder.take_finished() {
                    outputs.push(run.upload(&self.0).await?);
                }
                tokio::task::yield_now().await;
            }
        }
        for run in builder.finish() {
            outputs.push(run.upload(&self.0).await?);
        }
        Ok(outputs)
    }
}

/// The first key of a change log after `epoch`. A log's keys start with vnode 0, then the epoch.
fn log_key_after(epoch: Epoch) -> Vec<u8> {
    [&[0, 0][..], &epoch.saturating_add(1).to_be_bytes()].concat()
}
