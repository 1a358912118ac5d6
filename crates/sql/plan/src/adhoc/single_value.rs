//! The aggregate behind a scalar subquery: its one value, or an error if it has more.

use std::sync::Arc;

use datafusion::{
    arrow::{
        array::{ArrayRef, AsArray},
        datatypes::DataType,
    },
    common::{Result, ScalarValue},
    logical_expr::{Accumulator, AggregateUDF, Volatility, create_udaf},
};
use noetl_core::Error;

use crate::analyze::external;

pub(super) fn single_value(value_type: DataType) -> AggregateUDF {
    let state = vec![value_type.clone(), DataType::Boolean];
    create_udaf(
        "single_value",
        vec![value_type.clone()],
        Arc::new(value_type),
        Volatility::Immutable,
        Arc::new(|args| {
            let value = ScalarValue::try_from(args.return_type())?;
            Ok(Box::new(SingleValue { value, is_set: false }))
        }),
        Arc::new(state),
    )
}

#[derive(Debug)]
struct SingleValue {
    value: ScalarValue,
    is_set: bool,
}

impl SingleValue {
    fn set(&mut self, values: &ArrayRef, row: usize) -> Result<()> {
        if std::mem::replace(&mut self.is_set, true) {
            let error =
                Error::failed("more than one row returned by a subquery used as an expression");
            return Err(external(error.with_sqlstate("21000")));
        }
        self.value = ScalarValue::try_from_array(values, row)?.compacted();
        Ok(())
    }
}

impl Accumulator for SingleValue {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        (0..values[0].len()).try_for_each(|row| self.set(&values[0], row))
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        states[1].as_boolean().values().set_indices().try_for_each(|row| self.set(&states[0], row))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.value.clone(), self.is_set.into()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.value.clone())
    }

    fn size(&self) -> usize {
        size_of::<bool>() + self.value.size()
    }
}
