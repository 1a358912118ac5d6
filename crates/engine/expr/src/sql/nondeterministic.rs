//! The functions whose value comes from the clock or from chance.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, FixedSizeBinaryBuilder, Float64Array, TimestampMicrosecondArray},
    datatypes::DataType,
};
use datafusion::{
    common::{Result, ScalarValue},
    logical_expr::{
        ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
        lit,
        simplify::{ExprSimplifyResult, SimplifyContext},
    },
};
use noetl_types::Type;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Nondeterministic {
    name: &'static str,
    result: Type,
    signature: Signature,
}

pub(super) fn functions() -> Vec<Arc<ScalarUDF>> {
    let functions = [
        ("now", Type::TimestampTz, Volatility::Stable),
        ("clock_timestamp", Type::TimestampTz, Volatility::Volatile),
        ("random", Type::Float8, Volatility::Volatile),
        ("gen_random_uuid", Type::Uuid, Volatility::Volatile),
    ];
    let function = |(name, result, volatility)| {
        Arc::new(
            Nondeterministic { name, result, signature: Signature::nullary(volatility) }.into(),
        )
    };
    functions.map(function).into()
}

impl ScalarUDFImpl for Nondeterministic {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.result.arrow())
    }

    /// `now()` is the start of the query, wherever it appears.
    fn simplify(&self, args: Vec<Expr>, context: &SimplifyContext) -> Result<ExprSimplifyResult> {
        Ok(match context.query_execution_start_time().filter(|_| self.name == "now") {
            Some(start) => ExprSimplifyResult::Simplified(lit(ScalarValue::TimestampMicrosecond(
                Some(start.timestamp_micros()),
                Some("UTC".into()),
            ))),
            None => ExprSimplifyResult::Original(args),
        })
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let rows = args.number_rows;
        let array: ArrayRef = match self.result {
            Type::Float8 => {
                Arc::new(Float64Array::from_iter_values((0..rows).map(|_| rand::random())))
            }
            Type::Uuid => {
                let mut builder = FixedSizeBinaryBuilder::with_capacity(rows, 16);
                (0..rows).try_for_each(|_| builder.append_value(uuid::Uuid::new_v4()))?;
                Arc::new(builder.finish())
            }
            _ => {
                let now = TimestampMicrosecondArray::from_value(noetl_core::now_micros(), rows);
                Arc::new(now.with_data_type(self.result.arrow()))
            }
        };
        Ok(ColumnarValue::Array(array))
    }
}
