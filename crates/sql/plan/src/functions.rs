//! The functions that rewritten SQL calls. A view replaces them by operators, and an ad-hoc query
//! runs them.

use std::sync::Arc;

use datafusion::{
    arrow::{
        array::{ArrayRef, AsArray, Int64Builder, ListBuilder},
        compute::cast,
        datatypes::{DataType, Int64Type, IntervalMonthDayNanoType, TimeUnit},
    },
    common::{Result as DataFusionResult, ScalarValue},
    execution::SessionStateBuilder,
    logical_expr::{
        ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
    },
};
use noetl_core::{Error, Result};
use noetl_types::Type;

use crate::{analyze::external, scalar::MICROS_PER_DAY};

/// `hop_starts(time, slide, size)`: the starts of the windows that hold the time.
pub(crate) const HOP_STARTS: &str = "hop_starts";
/// Marks a qualified column, which keeps its own value where USING merges it with another.
pub(crate) const UNMERGED: &str = "unmerged";

/// The first term in the condition of an `ASOF JOIN`, and of a lookup join.
pub(crate) const AS_OF_JOIN: &str = "asof_join";
pub(crate) const LOOKUP_JOIN: &str = "lookup_join";

const MAX_WINDOWS_PER_ROW: i64 = 10_000;

/// Adds what a session needs, besides those of `noetl_expr`, to plan rewritten statements.
pub fn with_functions(mut session: SessionStateBuilder) -> SessionStateBuilder {
    let hop_starts = HopStarts(Signature::user_defined(Volatility::Immutable));
    let marker = |name| JoinMarker(name, Signature::nullary(Volatility::Immutable)).into();
    let unmerged = Unmerged(Signature::any(1, Volatility::Immutable));
    let scalars: [ScalarUDF; 4] =
        [hop_starts.into(), unmerged.into(), marker(AS_OF_JOIN), marker(LOOKUP_JOIN)];
    session.scalar_functions().get_or_insert_default().extend(scalars.map(Arc::new));
    session
        .window_functions()
        .get_or_insert_default()
        .extend(crate::session::functions().map(Arc::new));
    session
}

/// Takes the slide and size in microseconds, or `None` for one that has no fixed length.
pub(crate) fn check_hop(slide: Option<i64>, size: Option<i64>) -> Result<(i64, i64)> {
    match (slide, size) {
        (Some(slide @ 1..), Some(size @ 1..)) if size / slide <= MAX_WINDOWS_PER_ROW => {
            Ok((slide, size))
        }
        _ => Err(Error::invalid(format!(
            "HOP takes positive intervals without months, and a size of at most \
             {MAX_WINDOWS_PER_ROW} slides"
        ))),
    }
}

/// `None` for an interval that has no fixed length.
pub(crate) fn micros(intervals: &ArrayRef, row: usize) -> Option<i64> {
    let length = intervals.as_primitive::<IntervalMonthDayNanoType>().value(row);
    let days = i64::from(length.days).checked_mul(MICROS_PER_DAY)?;
    days.checked_add(length.nanoseconds / 1000).filter(|_| length.months == 0)
}

/// The type in which a window function takes a column of this type.
pub(crate) fn time_type(function: &str, column: Option<&DataType>) -> DataFusionResult<DataType> {
    match column {
        Some(time @ DataType::Timestamp(TimeUnit::Microsecond, _)) => Ok(time.clone()),
        Some(DataType::Date32) => Ok(Type::Timestamp.arrow()),
        _ => Err(external(Error::invalid(format!("{function} takes a timestamp or date column")))),
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct HopStarts(Signature);

impl ScalarUDFImpl for HopStarts {
    fn name(&self) -> &str {
        HOP_STARTS
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn coerce_types(&self, types: &[DataType]) -> DataFusionResult<Vec<DataType>> {
        Ok(vec![time_type("HOP", types.first())?, Type::Interval.arrow(), Type::Interval.arrow()])
    }

    fn return_type(&self, types: &[DataType]) -> DataFusionResult<DataType> {
        Ok(DataType::new_list(types[0].clone(), true))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> DataFusionResult<ColumnarValue> {
        let arrays = ColumnarValue::values_to_arrays(&args.args)?;
        let times = cast(&arrays[0], &DataType::Int64)?;
        let mut starts = ListBuilder::new(Int64Builder::new());
        for (row, time) in times.as_primitive::<Int64Type>().iter().enumerate() {
            let lengths = check_hop(micros(&arrays[1], row), micros(&arrays[2], row));
            let (slide, size) = lengths.map_err(external)?;
            starts.append_option(time.map(|time| {
                let ages = (time.rem_euclid(slide)..size).step_by(slide as usize);
                ages.map(move |age| Some(time.saturating_sub(age)))
            }));
        }
        let starts: ArrayRef = Arc::new(starts.finish());
        Ok(ColumnarValue::Array(cast(&starts, args.return_type())?))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Unmerged(Signature);

impl ScalarUDFImpl for Unmerged {
    fn name(&self) -> &str {
        UNMERGED
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> DataFusionResult<DataType> {
        Ok(types[0].clone())
    }

    fn invoke_with_args(&self, mut args: ScalarFunctionArgs) -> DataFusionResult<ColumnarValue> {
        Ok(args.args.remove(0))
    }
}

/// In an ad-hoc query a lookup is an ordinary join, so its marker is true.
#[derive(Debug, PartialEq, Eq, Hash)]
struct JoinMarker(&'static str, Signature);

impl ScalarUDFImpl for JoinMarker {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, _: &[DataType]) -> DataFusionResult<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> DataFusionResult<ColumnarValue> {
        match self.0 {
            LOOKUP_JOIN => Ok(ColumnarValue::Scalar(ScalarValue::from(true))),
            _ => Err(external(Error::invalid(
                "the condition of an ASOF JOIN is terms joined by AND",
            ))),
        }
    }
}
