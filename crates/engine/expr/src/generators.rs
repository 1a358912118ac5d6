//! Puts the limit of `generate_series` on DataFusion's functions that make an array of any length.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray},
    compute::cast,
    datatypes::{DataType, Int64Type, IntervalMonthDayNanoType, TimeUnit},
};
use datafusion::{
    common::Result,
    logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature},
};
use noetl_types::interval;

use crate::{
    functions::{MAX_GENERATED_VALUES, too_many_values},
    sql::external,
};

pub(crate) fn limited(function: Arc<ScalarUDF>) -> Arc<ScalarUDF> {
    match function.name() {
        "range" | "array_repeat" | "array_resize" => Arc::new(Limited(function).into()),
        _ => function,
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Limited(Arc<ScalarUDF>);

impl Limited {
    /// How many values the arrays of a batch would hold together.
    fn size(&self, arguments: &[ArrayRef]) -> Result<i128> {
        let counts = match (self.name(), arguments) {
            ("range", [from, to, step @ ..]) => {
                let steps = step.first().map_or(Ok(vec![Some(1); to.len()]), numbers)?;
                let rows = numbers(from)?.into_iter().zip(numbers(to)?).zip(steps);
                rows.map(|((from, to), step)| (to? - from?).checked_div(step?)).collect()
            }
            (_, [count] | [_, count, ..]) => numbers(count)?,
            (_, []) => Vec::new(),
        };
        Ok(counts.into_iter().flatten().map(|count| count.max(0)).sum())
    }
}

/// Integers as they are, and times and intervals in microseconds.
fn numbers(values: &ArrayRef) -> Result<Vec<Option<i128>>> {
    if let Some(intervals) = values.as_primitive_opt::<IntervalMonthDayNanoType>() {
        return Ok(intervals.iter().map(|value| value.map(interval::span)).collect());
    }
    let values = match values.data_type().is_temporal() {
        true => cast(values, &DataType::Timestamp(TimeUnit::Microsecond, None))?,
        false => values.clone(),
    };
    let integers = cast(&values, &DataType::Int64)?;
    Ok(integers.as_primitive::<Int64Type>().iter().map(|value| value.map(i128::from)).collect())
}

impl ScalarUDFImpl for Limited {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.0.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if self.size(&ColumnarValue::values_to_arrays(&args.args)?)? > MAX_GENERATED_VALUES as i128
        {
            return Err(external(too_many_values(self.name())));
        }
        self.0.invoke_with_args(args)
    }
}
