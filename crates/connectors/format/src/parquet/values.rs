//! Turns what the library read of a column into values that a cast cannot get wrong.

use std::sync::Arc;

use arrow::{
    array::*,
    buffer::OffsetBuffer,
    compute::{self, is_null, nullif},
    datatypes::*,
};
use noetl_core::{Error, Result};
use noetl_types::{
    NUMERIC_SCALE, Type,
    calendar::{DAY, checked_date, checked_timestamp, days_from_civil},
    cast, interval, numeric, out_of_range,
};

use super::footer::Leaf;

/// The Julian day number of 1970-01-01.
const JULIAN_DAY_OF_1970: i64 = 2_440_588;
const FIRST_GREGORIAN_DAY: i64 = days_from_civil(1582, 10, 15);

/// One pass over a column's leaves.
pub(super) struct Conversion<'a> {
    /// Those that are missing are plain.
    pub leaves: &'a [Leaf],
    pub is_julian: bool,
}

fn with_type(field: &FieldRef, values: &ArrayRef) -> FieldRef {
    let is_nullable = field.is_nullable() || values.logical_null_count() > 0;
    Arc::new(Field::new(field.name(), values.data_type().clone(), is_nullable))
}

/// Without the values that a slice leaves out, so that a bad one of those blames no other row.
fn own_values(offsets: &OffsetBuffer<i32>, values: &dyn Array) -> (OffsetBuffer<i32>, ArrayRef) {
    let (start, end) = (offsets[0] as usize, offsets[offsets.len() - 1] as usize);
    (OffsetBuffer::from_lengths(offsets.lengths()), values.slice(start, end - start))
}

impl Conversion<'_> {
    /// `goal` is the type that the result will be cast to, if that is known.
    pub(super) fn convert(&mut self, array: &ArrayRef, goal: Option<&Type>) -> Result<ArrayRef> {
        let nulls = array.nulls().cloned();
        Ok(match array.data_type() {
            DataType::List(item) => {
                let lists = array.as_list::<i32>();
                let (offsets, values) = own_values(lists.offsets(), lists.values());
                let values = self.convert(&values, goal.and_then(Type::element))?;
                Arc::new(ListArray::try_new(with_type(item, &values), offsets, values, nulls)?)
            }
            DataType::Map(entry, is_sorted) => {
                let (offsets, entries) =
                    own_values(array.as_map().offsets(), array.as_map().entries());
                let entries = self.convert(&entries, None)?;
                let entry = with_type(entry, &entries);
                Arc::new(MapArray::try_new(
                    entry,
                    offsets,
                    entries.as_struct().clone(),
                    nulls,
                    *is_sorted,
                )?)
            }
            DataType::Struct(fields) => {
                let (absent, mut columns) = (is_null(array)?, Vec::new());
                for column in array.as_struct().columns() {
                    // A required field of a struct that is NULL holds filler.
                    let has_filler = nulls.is_some() && !column.data_type().is_null();
                    let column = if has_filler { nullif(column, &absent)? } else { column.clone() };
                    columns.push(self.convert(&column, None)?);
                }
                let fields =
                    fields.iter().zip(&columns).map(|(field, values)| with_type(field, values));
                Arc::new(StructArray::try_new(fields.collect(), columns, nulls)?)
            }
            _ => {
                let leaf = self.leaves.split_off_first().copied().unwrap_or(Leaf::Plain);
                self.leaf(leaf, array, goal)?
            }
        })
    }

    fn leaf(&self, leaf: Leaf, array: &ArrayRef, goal: Option<&Type>) -> Result<ArrayRef> {
        use DataType::{Binary, FixedSizeBinary};
        let wants_bytes = matches!(goal, Some(Type::Bytea | Type::Uuid));
        let words = |bytes: &[u8]| [0, 1, 2].map(|at| u32::from_le_bytes(bytes.as_chunks().0[at]));
        Ok(match (leaf, array.data_type()) {
            (Leaf::Int96, FixedSizeBinary(12)) => {
                let instant = |bytes| {
                    let [low, high, day] = words(bytes);
                    let nanos = i64::from(high as i32) << 32 | i64::from(low);
                    let midnight = (i64::from(day as i32) - JULIAN_DAY_OF_1970).checked_mul(DAY);
                    self.instant(midnight.and_then(|own| own.checked_add(nanos.div_euclid(1000))))
                };
                let values =
                    array.as_fixed_size_binary().iter().map(|own| own.map(instant).transpose());
                Arc::new(values.collect::<Result<TimestampMicrosecondArray>>()?)
            }
            (Leaf::Interval, FixedSizeBinary(12)) => {
                let span = |bytes| {
                    let [months, days, millis] = words(bytes);
                    interval::new(months.into(), days.into(), i64::from(millis) * 1000)
                };
                let values =
                    array.as_fixed_size_binary().iter().map(|own| own.map(span).transpose());
                Arc::new(values.collect::<Result<IntervalMonthDayNanoArray>>()?)
            }
            (Leaf::Json, _) if goal != Some(&Type::Text) => cast(array, &Type::Jsonb)?,
            (Leaf::Enum, _) if !wants_bytes => as_text(array)?,
            (Leaf::Plain, Binary | FixedSizeBinary(_)) if goal.is_some() && !wants_bytes => {
                as_text(array)?
            }
            (Leaf::Plain, FixedSizeBinary(_)) => compute::cast(array, &Binary)?,
            (_, DataType::UInt64) if !goal.is_some_and(Type::is_integer) => {
                cast(array, &Type::decimal(20, 0))?
            }
            (_, DataType::Decimal256(_, scale))
                if goal.is_none_or(|goal| *goal == Type::Numeric) =>
            {
                check_scale(array.as_primitive(), *scale as u8)?;
                array.clone()
            }
            (_, DataType::Date32) => {
                let day = |day| match day {
                    i32::MAX => Ok(day),
                    // DuckDB's -infinity is the negative of its infinity.
                    _ if day <= -i32::MAX => Ok(i32::MIN),
                    _ => self.check_calendar(day.into()).and_then(|()| checked_date(day.into())),
                };
                Arc::new(array.as_primitive::<Date32Type>().try_unary::<_, Date32Type, _>(day)?)
            }
            (_, DataType::Timestamp(unit, zone)) => {
                let instant = |count| match count {
                    i64::MAX => Ok(count),
                    _ if count <= -i64::MAX => Ok(i64::MIN),
                    _ => self.instant(micros(count, *unit)),
                };
                let instants =
                    counts(array)?.try_unary::<_, TimestampMicrosecondType, _>(instant)?;
                Arc::new(instants.with_timezone_opt(zone.clone()))
            }
            (_, DataType::Time32(unit) | DataType::Time64(unit)) => {
                let time = |count| {
                    micros(count, *unit)
                        .filter(|own| (0..=DAY).contains(own))
                        .ok_or_else(|| out_of_range(&Type::Time))
                };
                Arc::new(counts(array)?.try_unary::<_, Time64MicrosecondType, _>(time)?)
            }
            _ => array.clone(),
        })
    }

    fn instant(&self, micros: Option<i64>) -> Result<i64> {
        let micros = checked_timestamp(micros)?;
        self.check_calendar(micros.div_euclid(DAY)).map(|()| micros)
    }

    fn check_calendar(&self, day: i64) -> Result<()> {
        if self.is_julian && day < FIRST_GREGORIAN_DAY {
            return Err(Error::failed(
                "it is before 1582-10-15, and Spark wrote it in the Julian calendar; write the file \
                 with a rebase mode of CORRECTED",
            ));
        }
        Ok(())
    }
}

fn counts(array: &ArrayRef) -> Result<Int64Array> {
    let width = if array.data_type().primitive_width() == Some(4) {
        DataType::Int32
    } else {
        DataType::Int64
    };
    Ok(compute::cast(&compute::cast(array, &width)?, &DataType::Int64)?.as_primitive().clone())
}

fn micros(count: i64, unit: TimeUnit) -> Option<i64> {
    match unit {
        TimeUnit::Second => count.checked_mul(1_000_000),
        TimeUnit::Millisecond => count.checked_mul(1000),
        TimeUnit::Microsecond => Some(count),
        TimeUnit::Nanosecond => Some(count.div_euclid(1000)),
    }
}

fn as_text(array: &ArrayRef) -> Result<ArrayRef> {
    let bytes = compute::cast(array, &DataType::Binary)?.as_binary().clone();
    let text = StringArray::try_from_binary(bytes);
    Ok(Arc::new(text.map_err(|_| Error::failed("its bytes are not UTF-8; declare it as bytea"))?))
}

fn check_scale(values: &Decimal256Array, scale: u8) -> Result<()> {
    let unit = numeric::wide_pow10(scale.saturating_sub(NUMERIC_SCALE));
    if scale > NUMERIC_SCALE
        && values.iter().flatten().any(|value| value.wrapping_rem(unit) != i256::ZERO)
    {
        return Err(Error::failed(format!(
            "it has more than {NUMERIC_SCALE} digits after the point; declare a scale to round it to"
        )));
    }
    Ok(())
}
