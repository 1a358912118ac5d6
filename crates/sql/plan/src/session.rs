//! The window functions that SESSION is rewritten to: `session_start(time, gap)` and `session_end`,
//! over a key's rows in order of time. A view replaces them by an operator, and an ad-hoc query runs them.

use std::sync::Arc;

use datafusion::{
    arrow::{
        array::{ArrayRef, AsArray, Int64Array},
        compute::cast,
        datatypes::{DataType, Field, FieldRef, Int64Type},
    },
    common::Result as DataFusionResult,
    logical_expr::{
        PartitionEvaluator, Signature, Volatility, WindowUDF, WindowUDFImpl,
        function::{PartitionEvaluatorArgs, WindowUDFFieldArgs},
    },
};
use noetl_core::{Error, Result};
use noetl_types::Type;

use crate::{
    analyze::external,
    functions::{micros, time_type},
};

pub(crate) const SESSION_START: &str = "session_start";
pub(crate) const SESSION_END: &str = "session_end";

pub(crate) fn functions() -> [WindowUDF; 2] {
    [SESSION_START, SESSION_END]
        .map(|name| Edge(name, Signature::user_defined(Volatility::Immutable)).into())
}

pub(crate) fn check_gap(micros: Option<i64>) -> Result<i64> {
    micros
        .filter(|gap| *gap > 0)
        .ok_or_else(|| Error::invalid("SESSION takes a positive interval without months"))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Edge(&'static str, Signature);

impl WindowUDFImpl for Edge {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn coerce_types(&self, types: &[DataType]) -> DataFusionResult<Vec<DataType>> {
        Ok(vec![time_type("SESSION", types.first())?, Type::Interval.arrow()])
    }

    fn field(&self, arguments: WindowUDFFieldArgs) -> DataFusionResult<FieldRef> {
        let time = arguments.input_fields().first().map(|field| field.data_type());
        Ok(Arc::new(Field::new(arguments.name(), time_type("SESSION", time)?, true)))
    }

    fn partition_evaluator(
        &self,
        _: PartitionEvaluatorArgs,
    ) -> DataFusionResult<Box<dyn PartitionEvaluator>> {
        Ok(Box::new(self.clone()))
    }
}

impl PartitionEvaluator for Edge {
    fn evaluate_all(&mut self, values: &[ArrayRef], rows: usize) -> DataFusionResult<ArrayRef> {
        let gap = if rows == 0 { 0 } else { check_gap(micros(&values[1], 0)).map_err(external)? };
        let times = cast(&values[0], &DataType::Int64)?;
        let times: Vec<_> = times.as_primitive::<Int64Type>().iter().collect();
        let are_near = |a: &Option<i64>, b: &Option<i64>| {
            a.zip(*b).is_some_and(|(a, b)| a.abs_diff(b) <= gap as u64)
        };
        let edges = times.chunk_by(are_near).flat_map(|session| {
            let times = session.iter().flatten();
            let edge = match self.0 {
                SESSION_START => times.min().copied(),
                _ => times.max().map(|last| last.saturating_add(gap)),
            };
            std::iter::repeat_n(edge, session.len())
        });
        Ok(cast(&edges.collect::<Int64Array>(), values[0].data_type())?)
    }
}
