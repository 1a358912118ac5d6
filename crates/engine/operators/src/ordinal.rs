//! Maps integers, floats, dates and times to *ordinals*: `i64`s that sort as the values do, so that
//! one loop serves all these types.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, Int64Array, make_array},
    buffer::ScalarBuffer,
    datatypes::{DataType, Date32Type, Float32Type, Float64Type, Int16Type, Int32Type},
};
use noetl_core::Result;
use noetl_types::Type;

pub(crate) fn has_ordinals(of: &Type) -> bool {
    of.is_integer() || of.is_float() || matches!(of, Type::Date | Type::Time) || is_timestamp(of)
}

pub(crate) fn is_timestamp(of: &Type) -> bool {
    matches!(of, Type::Timestamp | Type::TimestampTz)
}

/// The ordinals of an array. Integers, dates and times are their own. Those of NULLs mean nothing.
pub(crate) fn ordinals(array: &dyn Array) -> ScalarBuffer<i64> {
    fn widen<T: Copy + Into<i64>>(values: &[T]) -> ScalarBuffer<i64> {
        values.iter().map(|value| (*value).into()).collect()
    }
    match array.data_type() {
        DataType::Int16 => widen(array.as_primitive::<Int16Type>().values()),
        DataType::Int32 => widen(array.as_primitive::<Int32Type>().values()),
        DataType::Date32 => widen(array.as_primitive::<Date32Type>().values()),
        DataType::Float32 | DataType::Float64 => {
            // Every NaN is the one greatest value.
            let bits = |value: f64| if value.is_nan() { f64::NAN.abs() } else { value }.to_bits();
            floats(array).iter().map(|value| flip(bits(*value) as i64)).collect()
        }
        _ => {
            let data = array.to_data();
            ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
        }
    }
}

pub(crate) fn from_ordinals(values: Int64Array, to: &Type) -> Result<ArrayRef> {
    let float = |value: i64| f64::from_bits(flip(value) as u64);
    Ok(match to {
        Type::Int2 => Arc::new(values.unary::<_, Int16Type>(|value| value as i16)),
        Type::Int4 => Arc::new(values.unary::<_, Int32Type>(|value| value as i32)),
        Type::Date => Arc::new(values.unary::<_, Date32Type>(|value| value as i32)),
        Type::Float4 => Arc::new(values.unary::<_, Float32Type>(|value| float(value) as f32)),
        Type::Float8 => Arc::new(values.unary::<_, Float64Type>(float)),
        _ => make_array(values.into_data().into_builder().data_type(to.arrow()).build()?),
    })
}

/// The values of a `real` or `double precision` array.
pub(crate) fn floats(array: &dyn Array) -> ScalarBuffer<f64> {
    match array.as_primitive_opt::<Float32Type>() {
        Some(reals) => reals.values().iter().map(|value| f64::from(*value)).collect(),
        None => array.as_primitive::<Float64Type>().values().clone(),
    }
}

/// The microseconds of a timestamp array, with NULL later than any time.
pub(crate) fn times(array: &dyn Array) -> ScalarBuffer<i64> {
    let values = ordinals(array);
    let Some(nulls) = array.nulls() else { return values };
    values.iter().zip(nulls).map(|(time, valid)| if valid { *time } else { i64::MAX }).collect()
}

/// Maps a float's bits to an integer that sorts as the float does. It is its own inverse.
fn flip(bits: i64) -> i64 {
    bits ^ (((bits >> 63) as u64) >> 1) as i64
}
