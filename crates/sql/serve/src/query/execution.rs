//! Runs queries so that they can be stopped, and hold nothing else up.
//!
//! DataFusion can compute for minutes without yielding, as in a join that few pairs pass. So it runs
//! apart from the sessions, which therefore answer a timeout or a cancel request at once. Each poll
//! also gives its runtime thread up, which lets the operating system share the cores among queries.
//! Once nobody waits for a query, its operators fail at their next batch.

use std::{
    any::Any,
    fmt,
    future::poll_fn,
    sync::{Arc, LazyLock},
};

use arrow::datatypes::DataType;
use datafusion::{
    common::{
        DataFusionError, Result as DfResult,
        tree_node::{Transformed, TreeNode, TreeNodeRecursion},
    },
    execution::{SendableRecordBatchStream, TaskContext, memory_pool::MemoryPool},
    logical_expr::{ColumnarValue, Volatility, create_udf},
    physical_expr::ScalarFunctionExpr,
    physical_plan::{
        self, ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr,
        PlanProperties, ReplaceChildrenOptions,
        joins::{HashJoinExec, NestedLoopJoinExec, NestedLoopJoinExecBuilder, utils::JoinFilter},
        metrics::MetricsSet,
        stream::RecordBatchStreamAdapter,
        windows::{BoundedWindowAggExec, WindowAggExec},
    },
};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use noetl_core::Result;
use tokio::{runtime::Runtime, task::block_in_place};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Batch, error,
    memory::{Passage, WindowMemory},
    rows::panicked,
};
use crate::server;

static QUERY_RUNTIME: LazyLock<Runtime> = LazyLock::new(|| server::runtime("noetl-query"));

/// Runs work on the query threads. Dropping the future abandons it.
pub(super) async fn offload<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let mut work = Box::pin(noetl_types::Locale::current().scope(work));
    let task = QUERY_RUNTIME.spawn(poll_fn(move |cx| block_in_place(|| work.as_mut().poll(cx))));
    AbortOnDropHandle::new(task).await.map_err(|_| panicked())?
}

/// A plan that computes for as long as its rows are wanted.
pub(super) struct Execution {
    pub plan: Arc<dyn ExecutionPlan>,
    stop: CancellationToken,
    context: Arc<TaskContext>,
}

impl Execution {
    pub(super) fn new(plan: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<Self> {
        let stop = CancellationToken::new();
        let plan = plan.transform_up(|operator| {
            let operator = with_stoppable_filter(operator, &stop)?;
            let operator = Stoppable { inner: operator, stop: stop.clone(), window: None };
            operator.counting_window(context.memory_pool()).map(Transformed::yes)
        });
        Ok(Self { plan: plan.map_err(error)?.data, stop, context })
    }

    /// Dropping the stream stops the query.
    pub(super) fn batches(self) -> BoxStream<'static, Result<Batch>> {
        let Self { plan, stop, context } = self;
        let start = async move { physical_plan::execute_stream(plan, context) };
        let batches = stream::once(start).try_flatten().map_err(error).boxed();
        let next = |(mut batches, running): (BoxStream<'static, Result<_>>, _)| async move {
            let step = offload(async move { Ok((batches.try_next().await?, batches)) });
            let (batch, batches): (Option<arrow::array::RecordBatch>, _) = step.await?;
            Ok(batch.map(|batch| (Batch::from(batch), (batches, running))))
        };
        stream::try_unfold((batches, stop.drop_guard()), next).boxed()
    }
}

fn check(stop: &CancellationToken) -> DfResult<()> {
    match stop.is_cancelled() {
        true => Err(DataFusionError::Execution("the query was stopped".into())),
        false => Ok(()),
    }
}

/// A join may test pairs for a long time without reading or emitting a batch.
fn with_stoppable_filter(
    operator: Arc<dyn ExecutionPlan>,
    stop: &CancellationToken,
) -> DfResult<Arc<dyn ExecutionPlan>> {
    let stoppable = |filter: &JoinFilter| -> DfResult<_> {
        let stop = stop.clone();
        let pass =
            Arc::new(move |verdicts: &[ColumnarValue]| check(&stop).map(|()| verdicts[0].clone()));
        let (boolean, schema) = (DataType::Boolean, filter.schema());
        let verdict = filter.expression().clone();
        let takes = vec![verdict.data_type(schema)?];
        let function = create_udf("stoppable", takes, boolean, Volatility::Volatile, pass);
        let call =
            ScalarFunctionExpr::try_new(function.into(), vec![verdict], schema, Arc::default());
        let columns = filter.column_indices().to_vec();
        Ok(Some(JoinFilter::new(Arc::new(call?), columns, schema.clone())))
    };
    if let Some(join) = operator.downcast_ref::<HashJoinExec>()
        && let Some(filter) = join.filter()
    {
        return join.builder().with_filter(stoppable(filter)?).build_exec();
    }
    if let Some(join) = operator.downcast_ref::<NestedLoopJoinExec>()
        && let Some(filter) = join.filter()
    {
        let join = NestedLoopJoinExecBuilder::from(join).with_filter(stoppable(filter)?);
        return Ok(Arc::new(join.build()?));
    }
    Ok(operator)
}

/// An operator that fails once the query is stopped, and is otherwise the one that it wraps.
#[derive(Debug)]
struct Stoppable {
    inner: Arc<dyn ExecutionPlan>,
    stop: CancellationToken,
    /// The window operator that its batches enter or leave.
    window: Option<(Passage, Arc<WindowMemory>)>,
}

impl Stoppable {
    fn around(&self, inner: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self { inner, stop: self.stop.clone(), window: self.window.clone() })
    }

    /// DataFusion does not count the rows that a window operator holds, so its two ends do.
    fn counting_window(self, pool: &Arc<dyn MemoryPool>) -> DfResult<Arc<dyn ExecutionPlan>> {
        if !self.inner.is::<WindowAggExec>() && !self.inner.is::<BoundedWindowAggExec>() {
            return Ok(Arc::new(self));
        }
        let (memory, stop) = (Arc::new(WindowMemory::new(pool)), self.stop);
        let end = |inner, passage| -> Arc<dyn ExecutionPlan> {
            Arc::new(Self { inner, stop: stop.clone(), window: Some((passage, memory.clone())) })
        };
        let inputs = self.inner.children().into_iter().map(|own| end(own.clone(), Passage::In));
        let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute);
        Ok(end(self.inner.clone().replace_children(inputs.collect(), options)?, Passage::Out))
    }
}

impl DisplayAs for Stoppable {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.inner.fmt_as(format, f)
    }
}

impl ExecutionPlan for Stoppable {
    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> DfResult<SendableRecordBatchStream> {
        let (mut inner, stop) = (self.inner.execute(partition, context)?, self.stop.clone());
        let (schema, window) = (inner.schema(), self.window.clone());
        let batches = stream::poll_fn(move |cx| {
            check(&stop)?;
            block_in_place(|| inner.poll_next_unpin(cx))
        });
        let batches = batches.map(move |batch| match &window {
            Some((passage, memory)) => memory.count(*passage, batch?),
            None => batch,
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches)))
    }

    fn name(&self) -> &str {
        self.inner.name()
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(self.inner.as_ref())
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.inner.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.inner.children()
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.inner.metrics()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> DfResult<TreeNodeRecursion>,
    ) -> DfResult<TreeNodeRecursion> {
        self.inner.apply_expressions(visit)
    }

    // A recursive query rebuilds its operators through the next four, for each round.

    fn replace_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
        options: ReplaceChildrenOptions,
    ) -> DfResult<Arc<dyn ExecutionPlan>> {
        Ok(self.around(self.inner.clone().replace_children(children, options)?))
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> DfResult<Arc<dyn ExecutionPlan>> {
        self.replace_children(
            children,
            ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute),
        )
    }

    fn reset_state(self: Arc<Self>) -> DfResult<Arc<dyn ExecutionPlan>> {
        Ok(self.around(self.inner.clone().reset_state()?))
    }

    fn with_new_state(&self, state: Arc<dyn Any + Send + Sync>) -> Option<Arc<dyn ExecutionPlan>> {
        Some(self.around(self.inner.with_new_state(state)?))
    }
}
