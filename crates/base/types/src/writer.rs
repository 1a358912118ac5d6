//! Writes a column's values in PostgreSQL's text or binary form, or as JSON.

use arrow::{array::*, buffer::NullBuffer, datatypes::*};
use noetl_core::{Error, Result};

use crate::{NUMERIC_SCALE, Type, calendar, datetime, errors, interval, json, numeric, scalar};

/// Formats the values of one Arrow array, a row at a time.
pub struct ColumnWriter<'a> {
    nulls: Option<NullBuffer>,
    values: TypedValues<'a>,
}

enum TypedValues<'a> {
    Null,
    Bool(&'a BooleanArray),
    Int2(&'a [i16]),
    Int4(&'a [i32]),
    Int8(&'a [i64]),
    Float4(&'a [f32]),
    Float8(&'a [f64]),
    Decimal(&'a [i128], u8),
    Numeric(&'a [i256]),
    Text(&'a StringArray),
    Bytea(&'a BinaryArray),
    Uuid(&'a FixedSizeBinaryArray),
    Jsonb(&'a LargeStringArray),
    Date(&'a [i32]),
    Time(&'a [i64]),
    Timestamp { micros: &'a [i64], zone: Option<crate::Zone> },
    Interval(&'a [IntervalMonthDayNano]),
    Array { lists: &'a ListArray, elements: Box<ColumnWriter<'a>>, element_oid: u32 },
}

fn values<T: ArrowPrimitiveType>(array: &dyn Array) -> &[T::Native] {
    array.as_primitive::<T>().values()
}

fn write_integer(value: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

impl<'a> ColumnWriter<'a> {
    /// The array's type must be the [`Type::arrow`] of some SQL type; `cast` any other first.
    pub fn new(array: &'a dyn Array) -> Result<Self> {
        let ty = Type::from_arrow(array.data_type())?;
        let values = match ty {
            _ if array.data_type().is_null() => TypedValues::Null,
            Type::Array(element) if matches!(array.data_type(), DataType::List(_)) => {
                let lists = array.as_list();
                let elements = Box::new(Self::new(lists.values())?);
                TypedValues::Array { lists, elements, element_oid: element.oid() }
            }
            _ if *array.data_type() != ty.arrow() => {
                let found = array.data_type();
                return Err(Error::internal(format!("a {found} column was not cast to {ty}")));
            }
            Type::Bool => TypedValues::Bool(array.as_boolean()),
            Type::Int2 => TypedValues::Int2(values::<Int16Type>(array)),
            Type::Int4 => TypedValues::Int4(values::<Int32Type>(array)),
            Type::Int8 => TypedValues::Int8(values::<Int64Type>(array)),
            Type::Float4 => TypedValues::Float4(values::<Float32Type>(array)),
            Type::Float8 => TypedValues::Float8(values::<Float64Type>(array)),
            Type::Decimal { scale, .. } => {
                TypedValues::Decimal(values::<Decimal128Type>(array), scale)
            }
            Type::Numeric => TypedValues::Numeric(values::<Decimal256Type>(array)),
            Type::Text => TypedValues::Text(array.as_string()),
            Type::Bytea => TypedValues::Bytea(array.as_binary()),
            Type::Uuid => TypedValues::Uuid(array.as_fixed_size_binary()),
            Type::Jsonb => TypedValues::Jsonb(array.as_string()),
            Type::Date => TypedValues::Date(values::<Date32Type>(array)),
            Type::Time => TypedValues::Time(values::<Time64MicrosecondType>(array)),
            Type::Timestamp | Type::TimestampTz => TypedValues::Timestamp {
                micros: values::<TimestampMicrosecondType>(array),
                zone: (ty == Type::TimestampTz).then(|| crate::Locale::current().zone),
            },
            Type::Interval => TypedValues::Interval(values::<IntervalMonthDayNanoType>(array)),
            Type::Array(_) => unreachable!("an array of the right Arrow type is a list"),
        };
        Ok(Self { nulls: array.logical_nulls(), values })
    }

    #[inline]
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    /// Appends the text form of a value that is not NULL.
    pub fn text(&self, row: usize, out: &mut Vec<u8>) {
        match &self.values {
            TypedValues::Null => {}
            TypedValues::Bool(values) => out.push(if values.value(row) { b't' } else { b'f' }),
            TypedValues::Int2(values) => write_integer(values[row], out),
            TypedValues::Int4(values) => write_integer(values[row], out),
            TypedValues::Int8(values) => write_integer(values[row], out),
            TypedValues::Float4(values) => scalar::write_float(values[row], 1e6, out),
            TypedValues::Float8(values) => scalar::write_float(values[row], 1e15, out),
            TypedValues::Decimal(values, scale) => {
                numeric::write_text(i256::from_i128(values[row]), *scale, false, out);
            }
            TypedValues::Numeric(values) => {
                numeric::write_text(values[row], NUMERIC_SCALE, true, out)
            }
            TypedValues::Text(values) => out.extend_from_slice(values.value(row).as_bytes()),
            TypedValues::Bytea(values) => scalar::write_bytea(values.value(row), out),
            TypedValues::Uuid(values) => {
                let uuid = uuid::Uuid::from_slice(values.value(row)).unwrap_or_default();
                out.extend_from_slice(uuid.hyphenated().encode_lower(&mut [0; 36]).as_bytes());
            }
            TypedValues::Jsonb(values) => out.extend_from_slice(values.value(row).as_bytes()),
            TypedValues::Date(values) => datetime::write_date(values[row], out),
            TypedValues::Time(values) => datetime::write_time(values[row].max(0), out),
            TypedValues::Timestamp { micros, zone } => match zone {
                Some(zone) => datetime::write_zoned(micros[row], *zone, false, out),
                None => datetime::write_timestamp(micros[row], b' ', b"", out),
            },
            TypedValues::Interval(values) => interval::write(values[row], out),
            TypedValues::Array { lists, elements, .. } => {
                write_list(lists, row, *b"{}", out, |element, out| {
                    if elements.is_null(element) {
                        return out.extend_from_slice(b"NULL");
                    }
                    let start = out.len();
                    elements.text(element, out);
                    scalar::quote_element(start, out);
                });
            }
        }
    }

    /// The text form, or `None` for NULL. It allocates, so prefer [`Self::text`] in a loop.
    pub fn string(&self, row: usize) -> Option<String> {
        (!self.is_null(row)).then(|| {
            let mut text = Vec::new();
            self.text(row, &mut text);
            String::from_utf8_lossy(&text).into_owned()
        })
    }

    /// Appends the wire form of a value that is not NULL, without its length.
    pub fn binary(&self, row: usize, out: &mut Vec<u8>) {
        match &self.values {
            TypedValues::Null | TypedValues::Text(_) => self.text(row, out),
            TypedValues::Bool(values) => out.push(values.value(row).into()),
            TypedValues::Int2(values) => out.extend(values[row].to_be_bytes()),
            TypedValues::Int4(values) => out.extend(values[row].to_be_bytes()),
            TypedValues::Int8(values) | TypedValues::Time(values) => {
                out.extend(values[row].to_be_bytes())
            }
            TypedValues::Float4(values) => out.extend(values[row].to_be_bytes()),
            TypedValues::Float8(values) => out.extend(values[row].to_be_bytes()),
            TypedValues::Decimal(values, scale) => {
                numeric::write_binary(i256::from_i128(values[row]), *scale, false, out);
            }
            TypedValues::Numeric(values) => {
                numeric::write_binary(values[row], NUMERIC_SCALE, true, out)
            }
            TypedValues::Bytea(values) => out.extend_from_slice(values.value(row)),
            TypedValues::Uuid(values) => out.extend_from_slice(values.value(row)),
            TypedValues::Jsonb(values) => {
                out.push(1);
                out.extend_from_slice(values.value(row).as_bytes());
            }
            TypedValues::Date(values) => {
                let finite = calendar::is_finite_date(values[row]);
                let shift = if finite { calendar::DAYS_TO_2000 } else { 0 };
                out.extend(values[row].saturating_sub(shift).to_be_bytes());
            }
            TypedValues::Timestamp { micros, .. } => {
                let finite = calendar::is_finite(micros[row]);
                let shift = if finite { calendar::MICROS_TO_2000 } else { 0 };
                out.extend(micros[row].saturating_sub(shift).to_be_bytes());
            }
            TypedValues::Interval(values) => {
                out.extend((values[row].nanoseconds / 1000).to_be_bytes());
                out.extend(values[row].days.to_be_bytes());
                out.extend(values[row].months.to_be_bytes());
            }
            TypedValues::Array { lists, elements, element_oid } => {
                let range = element_range(lists, row);
                let has_null = range.clone().any(|element| elements.is_null(element));
                let dimensions = u32::from(!range.is_empty());
                let header = [dimensions, has_null.into(), *element_oid, range.len() as u32, 1];
                let words = 3 + 2 * dimensions as usize;
                out.extend(header[..words].iter().flat_map(|word| word.to_be_bytes()));
                range.for_each(|element| elements.binary_field(element, out));
            }
        }
    }

    /// Appends the wire form after its length, which is -1 for NULL.
    pub fn binary_field(&self, row: usize, out: &mut Vec<u8>) {
        out.extend((-1_i32).to_be_bytes());
        if !self.is_null(row) {
            let start = out.len();
            self.binary(row, out);
            let length = (out.len() - start) as u32;
            out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        }
    }

    /// Appends any value, NULL too, as `to_json` gives it, with no spaces.
    pub fn json(&self, row: usize, out: &mut Vec<u8>) {
        if self.is_null(row) {
            return out.extend_from_slice(b"null");
        }
        match &self.values {
            TypedValues::Bool(values) => {
                out.extend_from_slice(if values.value(row) { b"true" } else { b"false" });
            }
            TypedValues::Int2(_)
            | TypedValues::Int4(_)
            | TypedValues::Int8(_)
            | TypedValues::Decimal(..)
            | TypedValues::Numeric(_) => self.text(row, out),
            TypedValues::Float4(values) if values[row].is_finite() => self.text(row, out),
            TypedValues::Float8(values) if values[row].is_finite() => self.text(row, out),
            TypedValues::Text(values) => json::write_string(values.value(row), out),
            TypedValues::Jsonb(values) => json::write_compact(values.value(row), out),
            TypedValues::Array { lists, elements, .. } => {
                write_list(lists, row, *b"[]", out, |element, out| elements.json(element, out));
            }
            other => {
                out.push(b'"');
                match other {
                    TypedValues::Timestamp { micros, zone } => match zone {
                        Some(zone) => datetime::write_zoned(micros[row], *zone, true, out),
                        None => datetime::write_timestamp(micros[row], b'T', b"", out),
                    },
                    TypedValues::Bytea(_) => {
                        out.push(b'\\');
                        self.text(row, out);
                    }
                    _ => self.text(row, out),
                }
                out.push(b'"');
            }
        }
    }
}

/// Where a list's elements lie among the array's values.
pub fn element_range(lists: &ListArray, row: usize) -> std::ops::Range<usize> {
    let offsets = lists.value_offsets();
    offsets[row] as usize..offsets[row + 1] as usize
}

fn write_list(
    lists: &ListArray,
    row: usize,
    [open, close]: [u8; 2],
    out: &mut Vec<u8>,
    write: impl Fn(usize, &mut Vec<u8>),
) {
    out.push(open);
    for (index, element) in element_range(lists, row).enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(element, out);
    }
    out.push(close);
}

/// A row as `(1, abc, NULL)`, with long values cut short, for error messages.
pub fn row_text(columns: &[ArrayRef], row: usize) -> String {
    let value = |column: &ArrayRef| match ColumnWriter::new(column).map(|w| w.string(row)) {
        Ok(Some(text)) => errors::excerpt(&text),
        Ok(None) => "NULL".to_owned(),
        Err(_) => "?".to_owned(),
    };
    format!("({})", columns.iter().map(value).collect::<Vec<_>>().join(", "))
}
