//! Reads values back, one column at a time. Bytes that are not a value give an error.

use std::sync::Arc;

use arrow::{
    array::{
        ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, FixedSizeBinaryArray,
        LargeStringArray, ListArray, NullBufferBuilder, OffsetSizeTrait, PrimitiveArray,
        StringArray,
    },
    buffer::{Buffer, NullBuffer, OffsetBuffer},
    datatypes::{
        DataType, Date32Type, Decimal128Type, Decimal256Type, Float32Type, Float64Type, Int16Type,
        Int32Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType,
        Time64MicrosecondType, TimestampMicrosecondType,
    },
};
use noetl_core::{Error, Result};
use noetl_types::Type;

use crate::{
    Encoding,
    column::{DAYS_PER_MONTH, NANOS_PER_DAY, UUID_BYTES},
    encode::{END, ESCAPE, NULL_FIRST, NULL_LAST, SIGN},
    integer::{body_length, take_masked, take_wide},
};

#[cold]
pub(crate) fn damaged() -> Error {
    Error::corrupt("a stored row does not match its column types")
}

/// Decodes one value from the front of each row, and advances the rows. `inverted` is for a
/// descending key column, whose bytes are stored complemented.
pub(crate) fn column(
    of: &Type,
    encoding: Encoding,
    inverted: bool,
    rows: &mut [&[u8]],
) -> Result<ArrayRef> {
    let mask = if inverted { 0xFF } else { 0 };
    let int = |input: &mut &[u8]| take_masked(input, mask);
    let float_key = |input: &mut &[u8]| {
        let bits = u64::from_be_bytes(take_fixed(input, mask)?);
        Some(f64::from_bits(if bits & SIGN == 0 { !bits } else { bits ^ SIGN }))
    };
    Ok(match (of, encoding) {
        (Type::Bool, _) => {
            let (values, nulls) = each(rows, |input| Some(int(input)? != 0))?;
            Arc::new(BooleanArray::new(values.into(), nulls))
        }
        (Type::Int2, _) => primitive::<Int16Type>(of, rows, |i| int(i)?.try_into().ok())?,
        (Type::Int4, _) => primitive::<Int32Type>(of, rows, |i| int(i)?.try_into().ok())?,
        (Type::Date, _) => primitive::<Date32Type>(of, rows, |i| int(i)?.try_into().ok())?,
        (Type::Int8, _) => primitive::<Int64Type>(of, rows, int)?,
        (Type::Time, _) => primitive::<Time64MicrosecondType>(of, rows, int)?,
        (Type::Timestamp | Type::TimestampTz, _) => {
            primitive::<TimestampMicrosecondType>(of, rows, int)?
        }
        (Type::Decimal { .. }, _) => {
            primitive::<Decimal128Type>(of, rows, |i| take_wide(i, mask)?.to_i128())?
        }
        (Type::Numeric, _) => primitive::<Decimal256Type>(of, rows, |i| take_wide(i, mask))?,
        (Type::Float4, Encoding::Key) => {
            primitive::<Float32Type>(of, rows, |i| Some(float_key(i)? as f32))?
        }
        (Type::Float8, Encoding::Key) => primitive::<Float64Type>(of, rows, float_key)?,
        (Type::Float4, Encoding::Row) => {
            primitive::<Float32Type>(of, rows, |i| take_fixed(i, 0).map(f32::from_be_bytes))?
        }
        (Type::Float8, Encoding::Row) => {
            primitive::<Float64Type>(of, rows, |i| take_fixed(i, 0).map(f64::from_be_bytes))?
        }
        (Type::Interval, _) => {
            primitive::<IntervalMonthDayNanoType>(of, rows, |i| take_interval(i, encoding, mask))?
        }
        (Type::Uuid, _) => {
            let (values, nulls) = each(rows, |input| take_fixed::<UUID_BYTES>(input, mask))?;
            let values = Buffer::from_vec(values.into_flattened());
            Arc::new(FixedSizeBinaryArray::try_new(UUID_BYTES as i32, values, nulls)?)
        }
        (Type::Text, _) => {
            let (offsets, data, nulls) = strings(rows, encoding, mask)?;
            Arc::new(StringArray::try_new(offsets, data, nulls).map_err(|_| damaged())?)
        }
        (Type::Jsonb, _) => {
            let (offsets, data, nulls) = strings(rows, encoding, mask)?;
            Arc::new(LargeStringArray::try_new(offsets, data, nulls).map_err(|_| damaged())?)
        }
        (Type::Bytea, _) => {
            let (offsets, data, nulls) = strings(rows, encoding, mask)?;
            Arc::new(BinaryArray::try_new(offsets, data, nulls)?)
        }
        (Type::Array(element), _) => {
            let mut elements = Vec::new();
            let (lengths, nulls) = each(rows, |input| {
                let before = elements.len();
                take_list(element, encoding, mask, input, &mut |bytes| elements.push(bytes))?;
                Some(elements.len() - before)
            })?;
            let values = column(element, encoding, inverted, &mut elements)?;
            let DataType::List(field) = of.arrow() else { return Err(damaged()) };
            Arc::new(ListArray::try_new(field, offsets(lengths, values.len())?, values, nulls)?)
        }
    })
}

/// Splits one encoded value off the front of `input`, without decoding it.
pub(crate) fn take_value<'a>(
    of: &Type,
    encoding: Encoding,
    mask: u8,
    input: &mut &'a [u8],
) -> Option<&'a [u8]> {
    let first = *input.first()?;
    let mut rest = *input;
    let length = match (of, encoding) {
        _ if is_null(first) => 1,
        (Type::Float4, Encoding::Row) => 1 + 4,
        (Type::Float4 | Type::Float8, _) => 1 + 8,
        (Type::Uuid, _) => 1 + UUID_BYTES,
        (Type::Text | Type::Jsonb | Type::Bytea, _) => {
            take_string(&mut rest, encoding, mask)?;
            input.len() - rest.len()
        }
        (Type::Interval, _) => {
            take_interval(&mut rest, encoding, mask)?;
            input.len() - rest.len()
        }
        (Type::Array(element), _) => {
            take_list(element, encoding, mask, &mut rest, &mut |_| {})?;
            input.len() - rest.len()
        }
        _ => 1 + body_length(first ^ mask),
    };
    input.split_off(..length)
}

#[inline(always)]
fn is_null(first: u8) -> bool {
    first == NULL_FIRST || first == NULL_LAST
}

/// Calls `read` on each row whose next value is not NULL, and gives the default for the others.
#[inline(always)]
fn each<'a, T: Default>(
    rows: &mut [&'a [u8]],
    mut read: impl FnMut(&mut &'a [u8]) -> Option<T>,
) -> Result<(Vec<T>, Option<NullBuffer>)> {
    let mut values = Vec::with_capacity(rows.len());
    let mut nulls = NullBufferBuilder::new(rows.len());
    for row in rows {
        let (first, rest) = row.split_first().ok_or_else(damaged)?;
        if is_null(*first) {
            *row = rest;
            nulls.append_null();
            values.push(T::default());
        } else {
            nulls.append_non_null();
            values.push(read(row).ok_or_else(damaged)?);
        }
    }
    Ok((values, nulls.finish()))
}

fn primitive<T: ArrowPrimitiveType>(
    of: &Type,
    rows: &mut [&[u8]],
    read: impl FnMut(&mut &[u8]) -> Option<T::Native>,
) -> Result<ArrayRef> {
    let (values, nulls) = each(rows, read)?;
    Ok(Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(of.arrow())))
}

fn strings<O: OffsetSizeTrait>(
    rows: &mut [&[u8]],
    encoding: Encoding,
    mask: u8,
) -> Result<(OffsetBuffer<O>, Buffer, Option<NullBuffer>)> {
    let (stored, nulls) = each(rows, |input| take_string(input, encoding, mask))?;
    let mut data = Vec::with_capacity(stored.iter().map(|string| string.len()).sum());
    let unpack = |stored: &[u8]| {
        let start = data.len();
        if encoding == Encoding::Row || (mask == 0 && !stored.contains(&ESCAPE)) {
            data.extend_from_slice(stored);
        } else {
            let mut bytes = stored.iter().map(|byte| byte ^ mask);
            while let Some(byte) = bytes.next() {
                data.push(if byte == ESCAPE { bytes.next()?.checked_sub(1)? } else { byte });
            }
        }
        Some(data.len() - start)
    };
    let lengths = stored.into_iter().map(unpack).collect::<Option<_>>().ok_or_else(damaged)?;
    Ok((offsets(lengths, data.len())?, Buffer::from_vec(data), nulls))
}

fn offsets<O: OffsetSizeTrait>(lengths: Vec<usize>, total: usize) -> Result<OffsetBuffer<O>> {
    O::from_usize(total).ok_or_else(|| Error::exhausted("one batch of a column is over 2 GB"))?;
    Ok(OffsetBuffer::from_lengths(lengths))
}

/// A string as it is stored, without its framing.
#[inline(always)]
fn take_string<'a>(input: &mut &'a [u8], encoding: Encoding, mask: u8) -> Option<&'a [u8]> {
    if encoding == Encoding::Row {
        let length = take_masked(input, 0)?.try_into().ok()?;
        return input.split_off(..length);
    }
    let length = input.get(1..)?.iter().position(|byte| byte ^ mask == END)?;
    Some(&input.split_off(..length + 2)?[1..=length])
}

#[inline(always)]
fn take_fixed<const N: usize>(input: &mut &[u8], mask: u8) -> Option<[u8; N]> {
    let (bytes, rest) = input.get(1..)?.split_first_chunk::<N>()?;
    *input = rest;
    Some(bytes.map(|byte| byte ^ mask))
}

fn take_interval(input: &mut &[u8], encoding: Encoding, mask: u8) -> Option<IntervalMonthDayNano> {
    let (months, days, nanos) = if encoding == Encoding::Row {
        let mut part = || take_masked(input, 0).map(i128::from);
        (part()?, part()?, part()?)
    } else {
        let nanos = take_wide(input, mask)?.to_i128()?;
        let narrow = |value: i128| value.clamp(i32::MIN.into(), i32::MAX.into());
        let all_days = nanos / NANOS_PER_DAY;
        let months =
            if narrow(all_days) == all_days { 0 } else { narrow(all_days / DAYS_PER_MONTH) };
        let days = narrow(all_days - months * DAYS_PER_MONTH);
        (months, days, nanos - (months * DAYS_PER_MONTH + days) * NANOS_PER_DAY)
    };
    let (months, days) = (months.try_into().ok()?, days.try_into().ok()?);
    Some(IntervalMonthDayNano::new(months, days, nanos.try_into().ok()?))
}

fn take_list<'a>(
    element: &Type,
    encoding: Encoding,
    mask: u8,
    input: &mut &'a [u8],
    visit: &mut dyn FnMut(&'a [u8]),
) -> Option<()> {
    input.split_off_first()?;
    while input.first()? ^ mask != END {
        visit(take_value(element, encoding, mask, input)?);
    }
    input.split_off_first().map(drop)
}
