//! The functions whose value comes from the clock or from chance.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, FixedSizeBinaryBuilder, Float64Array, TimestampMicrosecondArray},
    datatypes::DataType,
};
use datafusion::{
    common::Result,
    logical_expr::{
        ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
    },
};
use noetl_types::Type;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Nondeterministic {
    name: &'static str,
    result: Type,
    signature: Signature,
    /// The time that it gives in place of the clock's.
    fixed_micros: Option<i64>,
}

/// A `now()` for one statement, which gives this time wherever and whenever it is evaluated.
pub fn now_at(micros: i64) -> Arc<ScalarUDF> {
    let (result, signature) = (Type::TimestampTz, Signature::nullary(Volatility::Stable));
    Arc::new(Nondeterministic { name: "now", result, signature, fixed_micros: Some(micros) }.into())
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
            Nondeterministic {
                name,
                result,
                signature: Signature::nullary(volatility),
                fixed_micros: None,
            }
            .into(),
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
                let micros = self.fixed_micros.unwrap_or_else(noetl_core::now_micros);
                let now = TimestampMicrosecondArray::from_value(micros, rows);
                Arc::new(now.with_data_type(self.result.arrow()))
            }
        };
        Ok(ColumnarValue::Array(array))
    }
}
