//! Calls DataFusion's scalar functions, for the names that have no kernel here.

use std::sync::{Arc, LazyLock};

use arrow::{
    array::ArrayRef,
    compute::{CastOptions, cast_with_options},
    datatypes::{DataType, Field, FieldRef},
};
use datafusion::{
    common::{ScalarValue, config::ConfigOptions},
    execution::SessionStateDefaults,
    logical_expr::{
        ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
        type_coercion::functions::fields_with_udf,
    },
};
use noetl_core::Result;
use noetl_types::Type;

use crate::{call::Value, coerce::Argument, error, generators, registry};

/// Those that speak of Arrow's types or of files have no place in SQL here.
pub(crate) static FUNCTIONS: LazyLock<Vec<Arc<ScalarUDF>>> = LazyLock::new(|| {
    let mut functions = SessionStateDefaults::default_scalar_functions();
    functions.retain(|function| {
        let name = function.name();
        !registry::contains(name) && !name.starts_with("arrow_") && !name.contains("file")
    });
    functions.into_iter().map(generators::limited).collect()
});

#[derive(Debug)]
pub(crate) struct Foreign {
    function: Arc<ScalarUDF>,
    arguments: Vec<FieldRef>,
    result: FieldRef,
    options: Arc<ConfigOptions>,
}

impl Foreign {
    /// Each argument comes with its value, if that is constant.
    pub(crate) fn new(name: &str, arguments: &[(&Type, Option<&ArrayRef>)]) -> Result<Self> {
        let Some(function) = FUNCTIONS.iter().find(|function| function.name() == name) else {
            let types: Vec<_> = arguments.iter().map(|a| Argument::Typed(a.0.clone())).collect();
            return Err(registry::no_such_function(name, &types));
        };
        let fields: Vec<_> =
            arguments.iter().map(|a| Arc::new(Field::new("", a.0.arrow(), true))).collect();
        let fields = fields_with_udf(&fields, function.as_ref()).map_err(error)?;
        let constants = arguments.iter().map(|a| ScalarValue::try_from_array(a.1?, 0).ok());
        let constants: Vec<_> = constants.collect();
        let scalar_arguments = &constants.iter().map(Option::as_ref).collect::<Vec<_>>();
        let result = function
            .return_field_from_args(ReturnFieldArgs { arg_fields: &fields, scalar_arguments });
        let result = result.map_err(error)?;
        Ok(Self { function: function.clone(), arguments: fields, result, options: Arc::default() })
    }

    pub(crate) fn invoke(&self, args: &[Value], rows: usize) -> Result<Value> {
        let convert = |(arg, field): (&Value, &FieldRef)| {
            let options = CastOptions { safe: false, ..Default::default() };
            to_columnar(Value {
                array: cast_with_options(&arg.array, field.data_type(), &options)?,
                ..*arg
            })
        };
        let scalar = args.iter().all(|arg| arg.scalar);
        let number_rows = if scalar { 1 } else { rows };
        let result = self.function.invoke_with_args(ScalarFunctionArgs {
            args: args.iter().zip(&self.arguments).map(convert).collect::<Result<_>>()?,
            arg_fields: self.arguments.clone(),
            number_rows,
            return_field: self.result.clone(),
            config_options: self.options.clone(),
        });
        Ok(Value { array: result.and_then(|r| r.into_array(number_rows)).map_err(error)?, scalar })
    }
}

/// The SQL type of a DataFusion function's result. Its long strings are text, not `jsonb`.
pub(crate) fn result_type(data_type: &DataType) -> Result<Type> {
    if *data_type == DataType::LargeUtf8 { Ok(Type::Text) } else { Type::from_arrow(data_type) }
}

pub(crate) fn to_columnar(value: Value) -> Result<ColumnarValue> {
    Ok(match value.scalar {
        true => ColumnarValue::Scalar(ScalarValue::try_from_array(&value.array, 0).map_err(error)?),
        false => ColumnarValue::Array(value.array),
    })
}

pub(crate) fn from_columnar(value: &ColumnarValue) -> Result<Value> {
    Ok(match value {
        ColumnarValue::Scalar(scalar) => Value::scalar(scalar.to_array().map_err(error)?),
        ColumnarValue::Array(array) => Value::column(array.clone()),
    })
}
