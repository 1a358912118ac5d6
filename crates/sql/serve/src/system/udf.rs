//! The system's functions, as DataFusion calls them.

use std::{fmt, hash::Hash, sync::Arc};

use arrow::{array::ArrayRef, datatypes::DataType};
use datafusion::{
    common::DataFusionError,
    logical_expr::{
        ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, TypeSignature,
        Volatility,
    },
};
use noetl_core::Result;
use noetl_types::{ColumnBuilder, ColumnWriter, Type};

use super::{
    call::Call,
    classes::System,
    functions::{Answer, find},
};

/// These change something, so they must run once for each row.
const VOLATILE: [&str; 5] = ["set_config", "nextval", "setval", "currval", "lastval"];

pub(super) fn named(name: &str, system: Arc<System>) -> Option<Arc<ScalarUDF>> {
    let (name, result, answer) = find(name)?;
    let volatility = if VOLATILE.contains(&name) || name.contains("_advisory_") {
        Volatility::Volatile
    } else {
        Volatility::Stable
    };
    let signature =
        Signature::one_of(vec![TypeSignature::VariadicAny, TypeSignature::Nullary], volatility);
    Some(Arc::new(
        SystemFunction { name, signature, result: result.parse().ok()?, answer, system }.into(),
    ))
}

struct SystemFunction {
    name: &'static str,
    signature: Signature,
    result: Type,
    answer: Answer,
    system: Arc<System>,
}

impl SystemFunction {
    fn invoke(&self, arguments: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
        let texts = arguments
            .iter()
            .map(|values| noetl_types::cast(values, &Type::Text))
            .collect::<Result<Vec<_>>>()?;
        let writers = texts
            .iter()
            .map(|values| ColumnWriter::new(values.as_ref()))
            .collect::<Result<Vec<_>>>()?;
        let call = |row| {
            let is_null = writers.first().is_some_and(|first| first.is_null(row));
            (!is_null).then(|| Call {
                system: &self.system,
                values: writers.iter().map(|own| own.string(row).unwrap_or_default()).collect(),
            })
        };
        let calls = Vec::from_iter((0..rows).map(call));
        // A batch takes all its numbers in one trip to meta.
        if self.name == "nextval"
            && let Some(Some(first)) = calls.first()
            && calls.iter().all(|own| own.as_ref().is_some_and(|own| own.values == first.values))
        {
            return Ok(Arc::new(arrow::array::Int64Array::from(first.next_values(rows)?)));
        }
        let mut builder = ColumnBuilder::new(&self.result, rows);
        for call in calls {
            match call.map_or(Ok(None), |call| (self.answer)(&call))? {
                Some(text) => builder.push_text(&text)?,
                None => builder.push_null(),
            }
        }
        Ok(builder.finish())
    }
}

impl fmt::Debug for SystemFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl PartialEq for SystemFunction {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for SystemFunction {}

impl Hash for SystemFunction {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for SystemFunction {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(self.result.arrow())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        let arguments = call
            .args
            .iter()
            .map(|values| values.to_array(call.number_rows))
            .collect::<Result<Vec<_>, _>>()?;
        self.invoke(&arguments, call.number_rows)
            .map(ColumnarValue::Array)
            .map_err(|error| DataFusionError::External(Box::new(error)))
    }
}
