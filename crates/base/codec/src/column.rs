//! An Arrow array, downcast once to the buffers that hold its values.

use arrow::{
    array::{Array, ArrowPrimitiveType, AsArray},
    buffer::{BooleanBuffer, NullBuffer},
    datatypes::{
        DataType, Date32Type, Decimal128Type, Decimal256Type, Float32Type, Float64Type, Int16Type,
        Int32Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit,
        Time64MicrosecondType, TimeUnit, TimestampMicrosecondType, i256,
    },
};
use noetl_core::{Error, Result};

pub(crate) const NANOS_PER_DAY: i128 = 86_400_000_000_000;
pub(crate) const DAYS_PER_MONTH: i128 = 30;
pub(crate) const UUID_BYTES: usize = 16;

pub(crate) struct ColumnView<'a> {
    pub(crate) nulls: Option<&'a NullBuffer>,
    pub(crate) values: ValueBuffers<'a>,
}

pub(crate) enum ValueBuffers<'a> {
    Bool(&'a BooleanBuffer),
    Int16(&'a [i16]),
    Int32(&'a [i32]),
    Int64(&'a [i64]),
    Int128(&'a [i128]),
    Int256(&'a [i256]),
    Float32(&'a [f32]),
    Float64(&'a [f64]),
    Interval(&'a [IntervalMonthDayNano]),
    Uuid(&'a [[u8; UUID_BYTES]]),
    Bytes(&'a [i32], &'a [u8]),
    LargeBytes(&'a [i64], &'a [u8]),
    List(&'a [i32], Box<ColumnView<'a>>),
}

impl<'a> ColumnView<'a> {
    pub(crate) fn new(array: &'a dyn Array) -> Result<Self> {
        fn of<T: ArrowPrimitiveType>(array: &dyn Array) -> &[T::Native] {
            array.as_primitive::<T>().values()
        }
        let values = match array.data_type() {
            DataType::Boolean => ValueBuffers::Bool(array.as_boolean().values()),
            DataType::Int16 => ValueBuffers::Int16(of::<Int16Type>(array)),
            DataType::Int32 => ValueBuffers::Int32(of::<Int32Type>(array)),
            DataType::Date32 => ValueBuffers::Int32(of::<Date32Type>(array)),
            DataType::Int64 => ValueBuffers::Int64(of::<Int64Type>(array)),
            DataType::Time64(TimeUnit::Microsecond) => {
                ValueBuffers::Int64(of::<Time64MicrosecondType>(array))
            }
            DataType::Timestamp(TimeUnit::Microsecond, _) => {
                ValueBuffers::Int64(of::<TimestampMicrosecondType>(array))
            }
            DataType::Decimal128(..) => ValueBuffers::Int128(of::<Decimal128Type>(array)),
            DataType::Decimal256(..) => ValueBuffers::Int256(of::<Decimal256Type>(array)),
            DataType::Float32 => ValueBuffers::Float32(of::<Float32Type>(array)),
            DataType::Float64 => ValueBuffers::Float64(of::<Float64Type>(array)),
            DataType::Interval(IntervalUnit::MonthDayNano) => {
                ValueBuffers::Interval(of::<IntervalMonthDayNanoType>(array))
            }
            DataType::FixedSizeBinary(16) => {
                ValueBuffers::Uuid(array.as_fixed_size_binary().value_data().as_chunks().0)
            }
            DataType::Utf8 => {
                let text = array.as_string::<i32>();
                ValueBuffers::Bytes(text.value_offsets(), text.value_data())
            }
            DataType::Binary => {
                let binary = array.as_binary::<i32>();
                ValueBuffers::Bytes(binary.value_offsets(), binary.value_data())
            }
            DataType::LargeUtf8 => {
                let text = array.as_string::<i64>();
                ValueBuffers::LargeBytes(text.value_offsets(), text.value_data())
            }
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                ValueBuffers::List(list.value_offsets(), Box::new(Self::new(list.values())?))
            }
            other => return Err(Error::internal(format!("{other} is not a stored type"))),
        };
        Ok(Self { nulls: array.nulls().filter(|nulls| nulls.null_count() > 0), values })
    }

    #[inline(always)]
    pub(crate) fn is_null(&self, row: usize) -> bool {
        self.nulls.is_some_and(|nulls| nulls.is_null(row))
    }
}

#[inline(always)]
pub(crate) fn span(offsets: &[impl Into<i64> + Copy], row: usize) -> std::ops::Range<usize> {
    offsets[row].into() as usize..offsets[row + 1].into() as usize
}

/// A float's bits, normalised so that values that SQL calls equal (`0` and `-0`, any two NaNs)
/// match.
#[inline]
pub(crate) fn canonical_bits(value: f64) -> u64 {
    if value.is_nan() { 0x7FF8 << 48 } else { (value + 0.0).to_bits() }
}

/// The length by which PostgreSQL compares intervals.
pub(crate) fn interval_nanos(interval: IntervalMonthDayNano) -> i128 {
    let days = i128::from(interval.months) * DAYS_PER_MONTH + i128::from(interval.days);
    days * NANOS_PER_DAY + i128::from(interval.nanoseconds)
}
