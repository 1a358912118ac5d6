//! PostgreSQL's casts. A value that does not fit is an error, never a wrapped or NULL one.

use std::sync::Arc;

use arrow::{array::*, compute, datatypes::*};
use noetl_core::{Error, Result};

use crate::{
    ColumnBuilder, ColumnWriter, Locale, Type, Zone, calendar,
    errors::out_of_range,
    foreign, interval,
    numeric::{self, shape},
};

pub fn can_cast(from: &Type, to: &Type) -> bool {
    use Type::*;
    match (from, to) {
        (Text, _) | (_, Text | Jsonb) => true,
        (Array(from), Array(to)) => can_cast(from, to),
        (Jsonb, to) => to.is_number() || *to == Bool,
        (Bool, integer) | (integer, Bool) if integer.is_integer() => true,
        (Date | Timestamp | TimestampTz, Date | Timestamp | TimestampTz)
        | (Timestamp | TimestampTz | Interval, Time)
        | (Time, Interval)
        | (Uuid, Bytea)
        | (Bytea, Uuid) => true,
        _ => from == to || from.is_number() && to.is_number(),
    }
}

pub fn cannot_cast(from: &Type, to: &Type) -> Error {
    Error::invalid(format!("cannot cast type {from} to {to}")).with_sqlstate("42846")
}

/// Casts an array of any Arrow type.
pub fn cast(array: &ArrayRef, to: &Type) -> Result<ArrayRef> {
    use Type::*;
    let target = to.arrow();
    if *array.data_type() == target {
        return Ok(array.clone());
    }
    if array.data_type().is_null() {
        return Ok(new_null_array(&target, array.len()));
    }
    if let (Some(element), Some(lists)) = (to.element(), foreign::as_lists(array)?) {
        let values = cast(lists.values(), element)?;
        let field = Arc::new(Field::new_list_field(element.arrow(), true));
        let (_, offsets, _, nulls) = lists.into_parts();
        return Ok(Arc::new(ListArray::try_new(field, offsets, values, nulls)?));
    }
    let from = Type::from_arrow(array.data_type())?;
    if *array.data_type() != from.arrow() {
        return cast(&foreign::normalize(array, &from, to)?, to);
    }
    if !can_cast(&from, to) {
        return Err(cannot_cast(&from, to));
    }
    let timestamps = || array.as_primitive::<TimestampMicrosecondType>();
    let zone = Locale::current().zone;
    match (&from, to) {
        (TimestampTz, Date | Time | Timestamp) if zone != Zone::UTC => {
            let local = |at| zone.to_local(at);
            cast(&convert::<_, TimestampMicrosecondType>(timestamps(), &Timestamp, local)?, to)
        }
        (Date | Timestamp, TimestampTz) if zone != Zone::UTC => {
            let local = cast(array, &Timestamp)?;
            let local = local.as_primitive::<TimestampMicrosecondType>();
            convert::<_, TimestampMicrosecondType>(local, to, |at| zone.to_utc(at))
        }
        (Text, _) => parse(array.as_string::<i32>().iter(), to),
        (Bool, Text) => {
            let words =
                array.as_boolean().iter().map(|v| v.map(|v| if v { "true" } else { "false" }));
            Ok(Arc::new(words.collect::<StringArray>()))
        }
        (_, Text) => cast_through_text(array, to, ColumnWriter::text),
        (_, Jsonb) => cast_through_text(array, to, ColumnWriter::json),
        // As text, `1` and `0` would pass for booleans.
        (Jsonb, Bool)
            if array
                .as_string::<i64>()
                .iter()
                .flatten()
                .any(|v| !matches!(v, "true" | "false")) =>
        {
            Err(Error::failed("only a jsonb boolean can be cast to boolean").with_sqlstate("22023"))
        }
        (Jsonb, Bool | Float4 | Float8) => parse(array.as_string::<i64>().iter(), to),
        (Jsonb, _) => cast(&parse(array.as_string::<i64>().iter(), &Numeric)?, to),
        (Uuid, _) | (_, Uuid) | (Bool, _) | (_, Bool) => foreign::arrow_cast(array, &target),
        (Date, _) => {
            let dates = array.as_primitive::<Date32Type>();
            convert::<_, TimestampMicrosecondType>(dates, to, calendar::date_to_timestamp)
        }
        (_, Date) => {
            convert::<_, Date32Type>(timestamps(), to, |v| Ok(calendar::timestamp_to_date(v)))
        }
        (Interval, _) => {
            let intervals = array.as_primitive::<IntervalMonthDayNanoType>();
            let clock = |v| Ok(interval::parts(v).2.rem_euclid(calendar::DAY));
            convert::<_, Time64MicrosecondType>(intervals, to, clock)
        }
        (Time, _) => {
            let times = array.as_primitive::<Time64MicrosecondType>();
            convert::<_, IntervalMonthDayNanoType>(times, to, |v| interval::new(0, 0, v))
        }
        (_, Time) => Ok(Arc::new(timestamps().unary_opt::<_, Time64MicrosecondType>(|v| {
            calendar::is_finite(v).then(|| v.rem_euclid(calendar::DAY))
        }))),
        (_, Timestamp | TimestampTz) => Ok(Arc::new(timestamps().clone().with_data_type(target))),
        _ => cast_number(array, &from, to),
    }
}

fn convert<I: ArrowPrimitiveType, O: ArrowPrimitiveType>(
    array: &PrimitiveArray<I>,
    to: &Type,
    convert: impl Fn(I::Native) -> Result<O::Native>,
) -> Result<ArrayRef> {
    Ok(Arc::new(array.try_unary::<_, O, _>(convert)?.with_data_type(to.arrow())))
}

fn parse<'a>(texts: impl ExactSizeIterator<Item = Option<&'a str>>, to: &Type) -> Result<ArrayRef> {
    let mut builder = ColumnBuilder::new(to, texts.len());
    for text in texts {
        match text {
            Some(text) => builder.push_text(text)?,
            None => builder.push_null(),
        }
    }
    Ok(builder.finish())
}

/// Writes each value out, and reads it back as another type.
fn cast_through_text<'a>(
    array: &'a ArrayRef,
    to: &Type,
    write: fn(&ColumnWriter<'a>, usize, &mut Vec<u8>),
) -> Result<ArrayRef> {
    let writer = ColumnWriter::new(array)?;
    let (mut builder, mut text) = (ColumnBuilder::new(to, array.len()), Vec::new());
    for row in 0..array.len() {
        if writer.is_null(row) {
            builder.push_null();
        } else {
            text.clear();
            write(&writer, row, &mut text);
            builder.push_binary(&text)?;
        }
    }
    Ok(builder.finish())
}

fn cast_number(array: &ArrayRef, from: &Type, to: &Type) -> Result<ArrayRef> {
    use Type::*;
    let native = || foreign::arrow_cast(array, &to.arrow()).map_err(|_| out_of_range(to));
    match (from, to) {
        (Int2 | Int4 | Int8, Int2 | Int4 | Int8 | Float4 | Float8) | (Float4, Float8) => native(),
        (Float8, Float4) => {
            convert::<_, Float32Type>(array.as_primitive::<Float64Type>(), to, |value| {
                let narrow = value as f32;
                if narrow == 0.0 && value != 0.0 {
                    return Err(
                        Error::failed("value out of range: underflow").with_sqlstate("22003")
                    );
                }
                let overflows = narrow.is_infinite() && value.is_finite();
                if overflows { Err(out_of_range(to)) } else { Ok(narrow) }
            })
        }
        (Float4 | Float8, _) => cast_float(&compute::cast(array, &DataType::Float64)?, from, to),
        (Int2 | Int4, _) => cast_number(&cast(array, &Int8)?, &Int8, to),
        (Int8, _) => {
            cast_exact(array.as_primitive::<Int64Type>(), |v| i256::from_i128(v.into()), 0, to)
        }
        (Decimal { precision, scale }, Decimal { precision: wider, scale: same })
            if scale == same && precision <= wider =>
        {
            Ok(Arc::new(array.as_primitive::<Decimal128Type>().clone().with_data_type(to.arrow())))
        }
        (Decimal { scale, .. }, _) => {
            cast_exact(array.as_primitive::<Decimal128Type>(), i256::from_i128, *scale, to)
        }
        _ => cast_exact(array.as_primitive::<Decimal256Type>(), |v| v, shape(from).1, to),
    }
}

fn cast_float(array: &ArrayRef, from: &Type, to: &Type) -> Result<ArrayRef> {
    let floats = array.as_primitive::<Float64Type>();
    if to.is_integer() {
        let round = |value: f64| {
            let limit = -(i64::MIN as f64);
            let whole = Some(value.round_ties_even()).filter(|v| (-limit..limit).contains(v));
            whole.map(|whole| whole as i64).ok_or_else(|| out_of_range(to))
        };
        return cast(&convert::<_, Int64Type>(floats, &Type::Int8, round)?, to);
    }
    // PostgreSQL keeps the digits that the float type guarantees.
    let places = if *from == Type::Float4 { 5 } else { 14 };
    let exact =
        |value: f64| numeric::from_big(&numeric::parse_big(&format!("{value:.places$e}"))?, to);
    match to {
        Type::Numeric => convert::<_, Decimal256Type>(floats, to, exact),
        _ => convert::<_, Decimal128Type>(floats, to, |value| Ok(exact(value)?.as_i128())),
    }
}

fn cast_exact<T: ArrowPrimitiveType>(
    array: &PrimitiveArray<T>,
    widen: impl Fn(T::Native) -> i256,
    scale: u8,
    to: &Type,
) -> Result<ArrayRef> {
    let (precision, to_scale) = shape(to);
    let exact = |value| numeric::checked(numeric::rescale(widen(value), scale, to_scale), to);
    match to {
        Type::Float4 | Type::Float8 => {
            let float = |value| Ok(numeric::to_f64(widen(value), scale));
            cast(&convert::<_, Float64Type>(array, &Type::Float8, float)?, to)
        }
        Type::Numeric => convert::<_, Decimal256Type>(array, to, exact),
        Type::Decimal { .. } if to_scale >= scale && T::DATA_TYPE.primitive_width() <= Some(16) => {
            let factor = numeric::pow10(to_scale - scale);
            let limit = numeric::pow10(precision - (to_scale - scale));
            convert::<_, Decimal128Type>(array, to, |value| match widen(value).as_i128() {
                value if value.abs() < limit => Ok(value * factor),
                _ => Err(out_of_range(to)),
            })
        }
        Type::Decimal { .. } => {
            // Dividing in 64 bits is many times quicker than in 256.
            let unit = scale.checked_sub(to_scale).and_then(|cut| 10_i64.checked_pow(cut.into()));
            let limit = numeric::pow10(precision);
            let short = |value: i256| {
                let (value, unit) = (i64::try_from(value.to_i128()?).ok()?, unit?);
                let rounded = i128::from(value.checked_add(value.signum() * (unit / 2))? / unit);
                (rounded.abs() < limit).then_some(rounded)
            };
            convert::<_, Decimal128Type>(array, to, |v| {
                short(widen(v)).map_or_else(|| Ok(exact(v)?.as_i128()), Ok)
            })
        }
        _ => {
            let whole = |value| exact(value)?.as_i128().try_into().map_err(|_| out_of_range(to));
            cast(&convert::<_, Int64Type>(array, &Type::Int8, whole)?, to)
        }
    }
}
