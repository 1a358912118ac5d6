//! A query's second plan, for when its first does not fit in memory.
//!
//! Hash joins and sets of distinct values are the fastest, but are held whole. The second plan sorts
//! instead, which spills.

use std::sync::Arc;

use datafusion::{
    common::tree_node::TreeNode,
    config::ConfigOptions,
    physical_plan::{
        ExecutionPlan,
        aggregates::AggregateExec,
        joins::HashJoinExec,
        statistics::{StatisticsArgs, StatisticsContext},
    },
};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use noetl_core::Result;

use super::{
    Batch, Execution, OUT_OF_MEMORY, Planned,
    memory::{batch_rows, capacity},
    offload,
};

/// What a row takes in a hash table beside its values, and a guess at a value of no fixed size.
const ROW_BYTES: usize = 48;
const VALUE_BYTES: usize = 32;

fn any_hash_join(plan: &Arc<dyn ExecutionPlan>, test: impl Fn(&HashJoinExec) -> bool) -> bool {
    plan.exists(|operator| Ok(operator.downcast_ref().is_some_and(&test))).unwrap_or(false)
}

fn any_distinct(plan: &Arc<dyn ExecutionPlan>) -> bool {
    let has_one = |node: &AggregateExec| node.aggr_expr().iter().any(|call| call.is_distinct());
    plan.exists(|operator| Ok(operator.downcast_ref().is_some_and(has_one))).unwrap_or(false)
}

/// Whether these are the options of a second plan.
pub(super) fn spills(options: &ConfigOptions) -> bool {
    !options.optimizer.prefer_hash_join
}

impl Planned {
    /// Whether the estimates say that a hash join would take over half of the statements' memory.
    pub(super) fn needs_merge_joins(&self, plan: &Arc<dyn ExecutionPlan>) -> bool {
        let (statistics, room) =
            (StatisticsContext::new(), capacity(&*self.state.runtime_env().memory_pool) / 2);
        any_hash_join(plan, |join| {
            let built = statistics.compute(&**join.left(), &StatisticsArgs::new());
            let rows = built.ok().and_then(|built| built.num_rows.get_value().copied());
            let schema = join.left().schema();
            let widths = schema.fields().iter().map(|field| field.data_type().primitive_width());
            let row_bytes: usize = widths.map(|width| width.unwrap_or(VALUE_BYTES)).sum();
            rows.unwrap_or(0).saturating_mul(ROW_BYTES + row_bytes) > room
        })
    }

    pub(super) fn use_spilling_plan(&mut self) {
        let cores = self.state.config().target_partitions();
        let rows = batch_rows(&*self.state.runtime_env().memory_pool, cores);
        *self.state.config_mut() = self.state.config().clone().with_batch_size(rows);
        let options = self.state.config_mut().options_mut();
        options.optimizer.prefer_hash_join = false;
        // DataFusion plans them only for several partitions.
        options.execution.target_partitions = cores.max(2);
    }

    /// The rows of `execution`. If it runs out of memory before the first, the estimates may have
    /// been wrong, and it starts again with the second plan.
    pub(super) fn batches(mut self, execution: Execution) -> BoxStream<'static, Result<Batch>> {
        let may_retry = !spills(self.state.config_options())
            && (any_hash_join(&execution.plan, |_| true) || any_distinct(&execution.plan));
        let mut batches = execution.batches().fuse();
        if !may_retry {
            return batches.boxed();
        }
        let start = async move {
            match batches.next().await {
                Some(Err(error)) if error.sqlstate() == Some(OUT_OF_MEMORY) => {
                    drop(batches);
                    self.use_spilling_plan();
                    offload(async move { self.execution().await }).await.map(Execution::batches)
                }
                first => Ok(stream::iter(first).chain(batches).boxed()),
            }
        };
        stream::once(start).try_flatten().boxed()
    }
}
