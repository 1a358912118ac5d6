//! Reads row images: the values of a row before or after a change, as the log packs them.

use std::io;

use chrono::{DateTime, Datelike, Timelike};
use mysql_async::{
    Value,
    binlog::{
        events::TableMapEvent,
        jsonb::{JsonContainer, JsonDom, JsonNumber, JsonScalar},
        value::BinlogValue,
    },
    consts::ColumnType::{self, *},
};
use mysql_common::io::ParseBuf;

use super::table::Column;
use crate::types::{Kind, TextRow};

/// The type of each value in a table's images, with its widths.
pub(super) struct Layout(Vec<(ColumnType, Vec<u8>)>);

fn unreadable() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

fn can_hold(packed: ColumnType, kind: &Kind) -> bool {
    match packed {
        MYSQL_TYPE_TINY => matches!(kind, Kind::Integer { bytes: 1, .. }),
        MYSQL_TYPE_SHORT => matches!(kind, Kind::Integer { bytes: 2, .. }),
        MYSQL_TYPE_INT24 => matches!(kind, Kind::Integer { bytes: 3, .. }),
        MYSQL_TYPE_LONG => matches!(kind, Kind::Integer { bytes: 4, .. }),
        MYSQL_TYPE_LONGLONG => matches!(kind, Kind::Integer { bytes: 8, .. }),
        MYSQL_TYPE_YEAR => *kind == Kind::Year,
        MYSQL_TYPE_BIT => matches!(kind, Kind::Bit { .. }),
        MYSQL_TYPE_FLOAT => *kind == Kind::Float,
        MYSQL_TYPE_DOUBLE => *kind == Kind::Double,
        MYSQL_TYPE_NEWDECIMAL => matches!(kind, Kind::Decimal { .. }),
        MYSQL_TYPE_NEWDATE => *kind == Kind::Date,
        MYSQL_TYPE_DATETIME2 => *kind == Kind::DateTime,
        MYSQL_TYPE_TIMESTAMP2 => *kind == Kind::Timestamp,
        MYSQL_TYPE_TIME2 => *kind == Kind::Time,
        MYSQL_TYPE_ENUM => matches!(kind, Kind::Enum(_)),
        MYSQL_TYPE_SET => matches!(kind, Kind::Set(_)),
        MYSQL_TYPE_JSON => *kind == Kind::Json,
        _ => {
            matches!(kind, Kind::Text { .. } | Kind::Binary { .. } | Kind::Uuid | Kind::Inet { .. })
        }
    }
}

impl Layout {
    pub(super) fn of(map: &TableMapEvent<'_>) -> Option<Self> {
        let column =
            |at| Some((map.get_column_type(at).ok()??, map.get_column_metadata(at)?.to_vec()));
        (0..map.columns_count() as usize).map(column).collect::<Option<_>>().map(Self)
    }

    /// Reads one image, in which only the places that are `present` have a value or a NULL. It fails
    /// unless it has all these columns, as they were described.
    pub(super) fn read<'a>(
        &'a self,
        data: &mut ParseBuf<'a>,
        present: &[usize],
        columns: &[Column],
        row: &mut TextRow,
    ) -> io::Result<()> {
        let nulls = data.checked_eat(present.len().div_ceil(8)).ok_or_else(unreadable)?;
        let mut wanted = columns.iter().peekable();
        row.clear();
        for (nth, place) in present.iter().enumerate() {
            let (packed, widths) = self.0.get(*place).ok_or_else(unreadable)?;
            let kind = wanted.next_if(|column| column.place == *place).map(|column| &column.kind);
            let value = match nulls[nth / 8] >> (nth % 8) & 1 {
                0 => read_value(data, *packed, widths, kind)?,
                _ => Value::NULL,
            };
            match kind {
                Some(kind) if can_hold(*packed, kind) => row.push(kind, &value)?,
                Some(_) => return Err(unreadable()),
                None => {}
            }
        }
        wanted.next().map_or(Ok(()), |_| Err(unreadable()))
    }
}

/// A big-endian number of `whole` bytes and a fraction of `digits` digits. Returns it with the
/// number of bytes in the fraction, each of which holds two digits.
fn fixed_point(data: &mut ParseBuf<'_>, whole: usize, digits: u8) -> io::Result<(u64, u32)> {
    let fraction = usize::from(digits.min(6)).div_ceil(2);
    let bytes = data.checked_eat(whole + fraction).ok_or_else(unreadable)?;
    Ok((bytes.iter().fold(0, |all, byte| all << 8 | u64::from(*byte)), fraction as u32))
}

fn whole_and_micros(number: u64, fraction_bytes: u32) -> (u64, u32) {
    let bits = 8 * fraction_bytes;
    (number >> bits, (number & ((1 << bits) - 1)) as u32 * 100_u32.pow(3 - fraction_bytes))
}

/// As a query would return it. The library reads most types, but is wrong about negative times,
/// negative `MEDIUMINT`s and the year 0.
fn read_value<'a>(
    data: &mut ParseBuf<'a>,
    packed: ColumnType,
    widths: &'a [u8],
    kind: Option<&Kind>,
) -> io::Result<Value> {
    let unsigned = matches!(kind, Some(Kind::Integer { unsigned: true, .. }));
    let digits = widths.first().copied().unwrap_or_default();
    Ok(match packed {
        MYSQL_TYPE_INT24 if !unsigned => {
            let bytes = data.checked_eat(3).ok_or_else(unreadable)?;
            Value::Int((i32::from_le_bytes([0, bytes[0], bytes[1], bytes[2]]) >> 8).into())
        }
        MYSQL_TYPE_YEAR => match data.checked_eat_u8().ok_or_else(unreadable)? {
            0 => Value::Int(0),
            year => Value::Int(1900 + i64::from(year)),
        },
        MYSQL_TYPE_TIME2 => {
            let (number, fraction) = fixed_point(data, 3, digits)?;
            let zero = 1 << (23 + 8 * fraction);
            let (time, micros) = whole_and_micros(number.abs_diff(zero), fraction);
            let (hours, minutes, seconds) = (time >> 12, time >> 6 & 63, time & 63);
            Value::Time(
                number < zero,
                hours as u32 / 24,
                (hours % 24) as u8,
                minutes as u8,
                seconds as u8,
                micros,
            )
        }
        MYSQL_TYPE_TIMESTAMP2 => {
            let (number, fraction) = fixed_point(data, 4, digits)?;
            let (seconds, micros) = whole_and_micros(number, fraction);
            let at = DateTime::from_timestamp(seconds as i64, 0).filter(|_| number != 0);
            at.map_or(Value::NULL, |at| {
                let [month, day, hour, minute, second] =
                    [at.month(), at.day(), at.hour(), at.minute(), at.second()]
                        .map(|part| part as u8);
                Value::Date(at.year() as u16, month, day, hour, minute, second, micros)
            })
        }
        // A value of no bytes is what a `NOT NULL` column has in the rows from before it was added.
        MYSQL_TYPE_JSON if data.0.starts_with(&[0; 4]) => {
            data.skip(4);
            Value::Bytes(b"null".to_vec())
        }
        _ => match data.parse((packed, widths, unsigned, false))? {
            BinlogValue::Value(Value::Bytes(bits)) if packed == MYSQL_TYPE_SET => {
                Value::UInt(bits.iter().rev().fold(0, |all, byte| all << 8 | u64::from(*byte)))
            }
            BinlogValue::Value(value) => value,
            BinlogValue::Jsonb(json) => Value::Bytes(json_text(json.parse()?).into_bytes()),
            BinlogValue::JsonDiff(_) => return Err(unreadable()),
        },
    })
}

/// The library's own conversion would make a string of a decimal.
fn json_text(json: JsonDom) -> String {
    match json {
        JsonDom::Container(JsonContainer::Array(items)) => {
            format!("[{}]", items.into_iter().map(json_text).collect::<Vec<_>>().join(","))
        }
        JsonDom::Container(JsonContainer::Object(members)) => {
            let member =
                |(key, value)| format!("{}:{}", serde_json::Value::String(key), json_text(value));
            format!("{{{}}}", members.into_iter().map(member).collect::<Vec<_>>().join(","))
        }
        JsonDom::Scalar(JsonScalar::Number(JsonNumber::Decimal(number))) => number.to_string(),
        JsonDom::Scalar(scalar) => serde_json::Value::from(scalar).to_string(),
    }
}
