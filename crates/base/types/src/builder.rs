//! Builds a column from values in PostgreSQL's text or binary form.

use std::{mem, sync::Arc};

use arrow::{
    array::*,
    buffer::OffsetBuffer,
    datatypes::{Field, IntervalMonthDayNano, i256},
};
use noetl_core::{Error, Result};

use crate::{Type, calendar, datetime, errors, interval, json, numeric, scalar};

/// Builds an Arrow array of one SQL type, parsing and checking each value as PostgreSQL does.
pub struct ColumnBuilder {
    ty: Type,
    values: ArrowBuilder,
}

enum ArrowBuilder {
    Bool(BooleanBuilder),
    Int2(Int16Builder),
    Int4(Int32Builder),
    Int8(Int64Builder),
    Float4(Float32Builder),
    Float8(Float64Builder),
    Decimal(Decimal128Builder),
    Numeric(Decimal256Builder),
    Text(StringBuilder),
    Bytea(BinaryBuilder),
    Uuid(FixedSizeBinaryBuilder),
    /// The `Vec` is scratch space for a value's canonical text.
    Jsonb(LargeStringBuilder, Vec<u8>),
    Date(Date32Builder),
    Time(Time64MicrosecondBuilder),
    Timestamp(TimestampMicrosecondBuilder),
    Interval(IntervalMonthDayNanoBuilder),
    Array(Box<ArrayColumnBuilder>),
}

/// Runs the same code on whichever Arrow builder holds the values.
macro_rules! each_builder {
    ($values:expr, $builder:ident => $body:expr) => {
        match $values {
            ArrowBuilder::Bool($builder) => $body,
            ArrowBuilder::Int2($builder) => $body,
            ArrowBuilder::Int4($builder) => $body,
            ArrowBuilder::Int8($builder) => $body,
            ArrowBuilder::Float4($builder) => $body,
            ArrowBuilder::Float8($builder) => $body,
            ArrowBuilder::Decimal($builder) => $body,
            ArrowBuilder::Numeric($builder) => $body,
            ArrowBuilder::Text($builder) => $body,
            ArrowBuilder::Bytea($builder) => $body,
            ArrowBuilder::Uuid($builder) => $body,
            ArrowBuilder::Jsonb($builder, _) => $body,
            ArrowBuilder::Date($builder) => $body,
            ArrowBuilder::Time($builder) => $body,
            ArrowBuilder::Timestamp($builder) => $body,
            ArrowBuilder::Interval($builder) => $body,
            ArrowBuilder::Array($builder) => $body,
        }
    };
}

fn primitives<T: ArrowPrimitiveType>(ty: &Type, capacity: usize) -> PrimitiveBuilder<T> {
    PrimitiveBuilder::with_capacity(capacity).with_data_type(ty.arrow())
}

impl ColumnBuilder {
    pub fn new(ty: &Type, capacity: usize) -> Self {
        let bytes = capacity * 8;
        let values = match ty {
            Type::Bool => ArrowBuilder::Bool(BooleanBuilder::with_capacity(capacity)),
            Type::Int2 => ArrowBuilder::Int2(primitives(ty, capacity)),
            Type::Int4 => ArrowBuilder::Int4(primitives(ty, capacity)),
            Type::Int8 => ArrowBuilder::Int8(primitives(ty, capacity)),
            Type::Float4 => ArrowBuilder::Float4(primitives(ty, capacity)),
            Type::Float8 => ArrowBuilder::Float8(primitives(ty, capacity)),
            Type::Decimal { .. } => ArrowBuilder::Decimal(primitives(ty, capacity)),
            Type::Numeric => ArrowBuilder::Numeric(primitives(ty, capacity)),
            Type::Text => ArrowBuilder::Text(StringBuilder::with_capacity(capacity, bytes)),
            Type::Bytea => ArrowBuilder::Bytea(BinaryBuilder::with_capacity(capacity, bytes)),
            Type::Uuid => ArrowBuilder::Uuid(FixedSizeBinaryBuilder::with_capacity(capacity, 16)),
            Type::Jsonb => {
                ArrowBuilder::Jsonb(LargeStringBuilder::with_capacity(capacity, bytes), Vec::new())
            }
            Type::Date => ArrowBuilder::Date(primitives(ty, capacity)),
            Type::Time => ArrowBuilder::Time(primitives(ty, capacity)),
            Type::Timestamp | Type::TimestampTz => {
                ArrowBuilder::Timestamp(primitives(ty, capacity))
            }
            Type::Interval => ArrowBuilder::Interval(primitives(ty, capacity)),
            Type::Array(element) => ArrowBuilder::Array(Box::new(ArrayColumnBuilder {
                elements: Self::new(element, capacity),
                lengths: Vec::with_capacity(capacity),
                nulls: NullBufferBuilder::new(capacity),
                kept: BooleanBuilder::new(),
            })),
        };
        Self { ty: ty.clone(), values }
    }

    pub fn sql_type(&self) -> &Type {
        &self.ty
    }

    pub fn len(&self) -> usize {
        each_builder!(&self.values, builder => builder.len())
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn push_null(&mut self) {
        each_builder!(&mut self.values, builder => builder.append_null());
    }

    /// Leaves the builder empty and ready for more.
    pub fn finish(&mut self) -> ArrayRef {
        each_builder!(&mut self.values, builder => Arc::new(builder.finish()))
    }

    /// Adds a value in PostgreSQL's input syntax. A failed push adds nothing.
    #[inline]
    pub fn push_text(&mut self, text: &str) -> Result<()> {
        let ty = &self.ty;
        match &mut self.values {
            ArrowBuilder::Bool(values) => values.append_value(scalar::parse_bool(text)?),
            ArrowBuilder::Int2(values) => values.append_value(scalar::parse_integer(text, ty)?),
            ArrowBuilder::Int4(values) => values.append_value(scalar::parse_integer(text, ty)?),
            ArrowBuilder::Int8(values) => values.append_value(scalar::parse_integer(text, ty)?),
            ArrowBuilder::Float4(values) => values.append_value(scalar::parse_float(text, ty)?),
            ArrowBuilder::Float8(values) => values.append_value(scalar::parse_float(text, ty)?),
            ArrowBuilder::Decimal(values) => values.append_value(parse_decimal(text, ty)?),
            ArrowBuilder::Numeric(values) => values.append_value(parse_numeric(text, ty)?),
            ArrowBuilder::Text(values) => {
                check_column_bytes(values.values_slice().len() + text.len())?;
                values.append_value(text);
            }
            ArrowBuilder::Bytea(values) => {
                check_column_bytes(values.values_slice().len() + text.len())?;
                values.append_value(scalar::parse_bytea(text)?);
            }
            ArrowBuilder::Uuid(values) => values.append_value(scalar::parse_uuid(text)?)?,
            ArrowBuilder::Jsonb(values, stored) => {
                stored.clear();
                json::canonical(text, stored)?;
                values.append_value(utf8(stored)?);
            }
            ArrowBuilder::Date(values) => values.append_value(datetime::parse_date(text)?),
            ArrowBuilder::Time(values) => values.append_value(datetime::parse_time(text)?),
            ArrowBuilder::Timestamp(values) => {
                values.append_value(datetime::parse_timestamp(text, ty)?)
            }
            ArrowBuilder::Interval(values) => values.append_value(interval::parse(text)?),
            ArrowBuilder::Array(lists) => lists.push_text(text)?,
        }
        Ok(())
    }

    /// Adds a value in PostgreSQL's wire format. A failed push adds nothing.
    pub fn push_binary(&mut self, bytes: &[u8]) -> Result<()> {
        let ty = &self.ty;
        match &mut self.values {
            ArrowBuilder::Bool(values) => values.append_value(fixed_bytes(bytes, ty)? != [0]),
            ArrowBuilder::Int2(values) => {
                values.append_value(i16::from_be_bytes(fixed_bytes(bytes, ty)?))
            }
            ArrowBuilder::Int4(values) => {
                values.append_value(i32::from_be_bytes(fixed_bytes(bytes, ty)?))
            }
            ArrowBuilder::Int8(values) => values.append_value(match bytes.try_into() {
                Ok(oid) => u32::from_be_bytes(oid).into(),
                Err(_) => i64::from_be_bytes(fixed_bytes(bytes, ty)?),
            }),
            ArrowBuilder::Float4(values) => {
                let value = f32::from_be_bytes(fixed_bytes(bytes, ty)?);
                values.append_value(if value.is_nan() { f32::NAN } else { value });
            }
            ArrowBuilder::Float8(values) => {
                let value = f64::from_be_bytes(fixed_bytes(bytes, ty)?);
                values.append_value(if value.is_nan() { f64::NAN } else { value });
            }
            ArrowBuilder::Decimal(values) => {
                values.append_value(read_numeric(bytes, ty)?.as_i128())
            }
            ArrowBuilder::Numeric(values) => values.append_value(read_numeric(bytes, ty)?),
            ArrowBuilder::Text(_) => self.push_text(utf8(bytes)?)?,
            ArrowBuilder::Bytea(values) => {
                check_column_bytes(values.values_slice().len() + bytes.len())?;
                values.append_value(bytes);
            }
            ArrowBuilder::Uuid(values) => values.append_value(fixed_bytes::<16>(bytes, ty)?)?,
            // `jsonb` starts with a version byte, and `json` does not.
            ArrowBuilder::Jsonb(..) => {
                self.push_text(utf8(bytes.strip_prefix(&[1]).unwrap_or(bytes))?)?
            }
            ArrowBuilder::Date(values) => values.append_value(read_date(fixed_bytes(bytes, ty)?)?),
            ArrowBuilder::Time(values) => match i64::from_be_bytes(fixed_bytes(bytes, ty)?) {
                micros @ 0..=calendar::DAY => values.append_value(micros),
                _ => return Err(errors::out_of_range(ty)),
            },
            ArrowBuilder::Timestamp(values) => {
                values.append_value(read_timestamp(fixed_bytes(bytes, ty)?)?)
            }
            ArrowBuilder::Interval(values) => {
                values.append_value(read_interval(fixed_bytes(bytes, ty)?)?)
            }
            ArrowBuilder::Array(lists) => lists.push_binary(bytes, ty)?,
        }
        Ok(())
    }
}

#[inline]
fn check_column_bytes(bytes: usize) -> Result<()> {
    match i32::try_from(bytes) {
        Ok(_) => Ok(()),
        Err(_) => Err(Error::exhausted("one column of one batch holds at most 2 GB")),
    }
}

#[inline]
fn parse_decimal(text: &str, ty: &Type) -> Result<i128> {
    let (precision, scale) = numeric::shape(ty);
    match numeric::parse_short(text.as_bytes(), scale) {
        Some(value) if value.abs() < numeric::pow10(precision) => Ok(value),
        _ => Ok(numeric::store_input(&numeric::parse_big(text)?, ty)?.as_i128()),
    }
}

#[inline]
fn parse_numeric(text: &str, ty: &Type) -> Result<i256> {
    const SHORT_SCALE: u8 = 18;
    let rest = i256::from_i128(numeric::pow10(crate::NUMERIC_SCALE - SHORT_SCALE));
    match numeric::parse_short(text.as_bytes(), SHORT_SCALE) {
        Some(value) => Ok(i256::from_i128(value).wrapping_mul(rest)),
        None => numeric::store_input(&numeric::parse_big(text)?, ty),
    }
}

fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| {
        Error::failed("invalid byte sequence for encoding \"UTF8\"").with_sqlstate("22021")
    })
}

fn fixed_bytes<const N: usize>(bytes: &[u8], ty: &Type) -> Result<[u8; N]> {
    bytes.try_into().map_err(|_| errors::bad_binary(ty))
}

fn read_numeric(bytes: &[u8], ty: &Type) -> Result<i256> {
    numeric::store_input(&numeric::read_binary(bytes)?, ty)
}

fn read_date(bytes: [u8; 4]) -> Result<i32> {
    match i32::from_be_bytes(bytes) {
        infinite @ (i32::MIN | i32::MAX) => Ok(infinite),
        days => calendar::checked_date(i64::from(days) + i64::from(calendar::DAYS_TO_2000)),
    }
}

fn read_timestamp(bytes: [u8; 8]) -> Result<i64> {
    match i64::from_be_bytes(bytes) {
        infinite @ (i64::MIN | i64::MAX) => Ok(infinite),
        micros => calendar::checked_timestamp(micros.checked_add(calendar::MICROS_TO_2000)),
    }
}

fn read_interval(bytes: [u8; 16]) -> Result<IntervalMonthDayNano> {
    let packed = i128::from_be_bytes(bytes);
    interval::new((packed as i32).into(), ((packed >> 32) as i32).into(), (packed >> 64) as i64)
}

/// Builds a column of SQL arrays.
struct ArrayColumnBuilder {
    elements: ColumnBuilder,
    lengths: Vec<usize>,
    nulls: NullBufferBuilder,
    /// False for the elements that a failed push left behind.
    kept: BooleanBuilder,
}

impl ArrayColumnBuilder {
    fn len(&self) -> usize {
        self.lengths.len()
    }

    fn append_null(&mut self) {
        self.lengths.push(0);
        self.nulls.append_null();
    }

    fn push(&mut self, fill: impl FnOnce(&mut ColumnBuilder) -> Result<()>) -> Result<()> {
        let filled = fill(&mut self.elements);
        let length = self.elements.len() - self.kept.len();
        self.kept.append_n(length, filled.is_ok());
        filled?;
        self.lengths.push(length);
        self.nulls.append_non_null();
        Ok(())
    }

    fn push_text(&mut self, text: &str) -> Result<()> {
        self.push(|elements| {
            for element in scalar::parse_array(text)? {
                match element {
                    Some(element) => elements.push_text(&element)?,
                    None => elements.push_null(),
                }
            }
            Ok(())
        })
    }

    fn push_binary(&mut self, mut rest: &[u8], ty: &Type) -> Result<()> {
        let word = |rest: &mut &[u8]| {
            Ok::<_, Error>(i32::from_be_bytes(fixed_bytes(
                rest.split_off(..4).unwrap_or_default(),
                ty,
            )?))
        };
        let (dimensions, _flags, _oid) = (word(&mut rest)?, word(&mut rest)?, word(&mut rest)?);
        let count = match dimensions {
            0 => 0,
            1 => match (word(&mut rest)?, word(&mut rest)?) {
                (count, 1) => count,
                _ => return Err(scalar::unsupported_array()),
            },
            _ => return Err(scalar::unsupported_array()),
        };
        self.push(|elements| {
            for _ in 0..count {
                match usize::try_from(word(&mut rest)?) {
                    Ok(length) => elements.push_binary(
                        rest.split_off(..length).ok_or_else(|| errors::bad_binary(ty))?,
                    )?,
                    Err(_) => elements.push_null(),
                }
            }
            if rest.is_empty() { Ok(()) } else { Err(errors::bad_binary(ty)) }
        })
    }

    fn finish(&mut self) -> ListArray {
        let elements = arrow::compute::filter(&self.elements.finish(), &self.kept.finish())
            .expect("there is a flag for each element");
        let field = Arc::new(Field::new_list_field(elements.data_type().clone(), true));
        let offsets = OffsetBuffer::from_lengths(mem::take(&mut self.lengths));
        ListArray::new(field, offsets, elements, self.nulls.finish())
    }
}

/// A column of one value, from its text form.
pub fn literal(ty: &Type, text: Option<&str>) -> Result<ArrayRef> {
    let mut builder = ColumnBuilder::new(ty, 1);
    match text {
        Some(text) => builder.push_text(text)?,
        None => builder.push_null(),
    }
    Ok(builder.finish())
}
