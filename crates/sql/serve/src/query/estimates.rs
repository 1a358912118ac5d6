//! Tells DataFusion the size of a scan, so that it builds each join's hash table of the smaller side.

use std::{fmt, sync::Arc};

use datafusion::{
    common::{
        ColumnStatistics, Result, Statistics, stats::Precision, tree_node::TreeNodeRecursion,
    },
    execution::{SendableRecordBatchStream, TaskContext},
    physical_plan::{
        DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
        statistics::StatisticsArgs, streaming::StreamingTableExec,
    },
};

/// A scan with its estimates. None is marked exact, since DataFusion would answer queries from it.
#[derive(Debug)]
pub(super) struct Estimated {
    scan: StreamingTableExec,
    label: String,
    statistics: Statistics,
}

impl Estimated {
    /// `distinct` has the number of different values in each column, or 0 where that is unknown.
    pub(super) fn new(
        scan: StreamingTableExec,
        label: String,
        rows: u64,
        distinct: impl Iterator<Item = u64>,
    ) -> Self {
        let column = |distinct: u64| match distinct.min(rows) {
            0 => ColumnStatistics::new_unknown(),
            count => ColumnStatistics::new_unknown()
                .with_distinct_count(Precision::Inexact(count as usize)),
        };
        let statistics = Statistics {
            num_rows: Precision::Inexact(rows as usize),
            total_byte_size: Precision::Absent,
            column_statistics: distinct.map(column).collect(),
        };
        Self { scan, label, statistics }
    }
}

impl DisplayAs for Estimated {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let rows = self.statistics.num_rows.get_value().unwrap_or(&0);
        write!(f, "{}: about {rows} rows", self.label)
    }
}

impl ExecutionPlan for Estimated {
    fn name(&self) -> &str {
        "StoredScan"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.scan.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, part: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.scan.execute(part, context)
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let parts = args.partition().map_or(1, |_| self.scan.partitions().len());
        let num_rows = self.statistics.num_rows.map(|rows| rows.div_ceil(parts));
        Ok(Arc::new(Statistics { num_rows, ..self.statistics.clone() }))
    }
}
