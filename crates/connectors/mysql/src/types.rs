//! MySQL's types: what each is in NoETL, and how its values are written as text.
//!
//! Values from a query and from the log both pass through here, so a row reads the same in either.

use std::{io::Write, ops::Range};

use encoding_rs::Encoding;
use mysql_async::{
    Value,
    consts::{ColumnFlags, ColumnType},
};
use noetl_database::rows::Cell;
use noetl_types::Type;
use serde::{Deserialize, Serialize};

const BINARY_CHARSET: u16 = 63;
const MOST_DECIMAL_DIGITS: u8 = 38;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Integer {
        bytes: u8,
        unsigned: bool,
    },
    Year,
    Bit {
        bits: u8,
    },
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Date,
    DateTime,
    Timestamp,
    Time,
    /// MariaDB's JSON is text with a check.
    Text {
        charset: String,
        is_json: bool,
    },
    /// The log leaves out the zeros that fill a `BINARY` up to its width.
    Binary {
        width: usize,
    },
    Enum(Vec<String>),
    Set(Vec<String>),
    Json,
    Uuid,
    Inet {
        width: usize,
    },
}

/// For one of MySQL's character sets.
pub(crate) fn encoding(charset: &str) -> Option<&'static Encoding> {
    let label = match charset {
        "utf8mb4" | "utf8mb3" => "utf-8",
        "ucs2" | "utf16" => "utf-16be",
        "utf16le" => "utf-16le",
        "cp932" => "shift_jis",
        "ujis" | "eucjpms" => "euc-jp",
        "euckr" => "euc-kr",
        "koi8r" => "koi8-r",
        "koi8u" => "koi8-u",
        "latin7" => "iso-8859-13",
        "macroman" => "macintosh",
        "tis620" => "tis-620",
        other => other,
    };
    Encoding::for_label(label.as_bytes())
}

impl Kind {
    /// Of a query's column, whose text the server has turned into UTF-8.
    pub(crate) fn of_result(column: &mysql_async::Column) -> Self {
        use ColumnType::*;
        let unsigned = column.flags().contains(ColumnFlags::UNSIGNED_FLAG);
        let (length, scale) = (column.column_length().min(255) as u8, column.decimals());
        match column.column_type() {
            MYSQL_TYPE_TINY => Self::Integer { bytes: 1, unsigned },
            MYSQL_TYPE_SHORT => Self::Integer { bytes: 2, unsigned },
            MYSQL_TYPE_INT24 => Self::Integer { bytes: 3, unsigned },
            MYSQL_TYPE_LONG => Self::Integer { bytes: 4, unsigned },
            MYSQL_TYPE_LONGLONG => Self::Integer { bytes: 8, unsigned },
            MYSQL_TYPE_YEAR => Self::Year,
            MYSQL_TYPE_BIT => Self::Bit { bits: length },
            MYSQL_TYPE_FLOAT => Self::Float,
            MYSQL_TYPE_DOUBLE => Self::Double,
            MYSQL_TYPE_DECIMAL | MYSQL_TYPE_NEWDECIMAL => {
                // The length counts the sign and the point.
                let precision = length.saturating_sub(u8::from(!unsigned) + u8::from(scale > 0));
                Self::Decimal { precision: precision.max(scale).max(1), scale }
            }
            MYSQL_TYPE_DATE | MYSQL_TYPE_NEWDATE => Self::Date,
            MYSQL_TYPE_DATETIME => Self::DateTime,
            MYSQL_TYPE_TIMESTAMP => Self::Timestamp,
            MYSQL_TYPE_TIME => Self::Time,
            MYSQL_TYPE_JSON => Self::Json,
            MYSQL_TYPE_NULL => Self::Text { charset: "utf8mb4".into(), is_json: false },
            _ if column.character_set() == BINARY_CHARSET => Self::Binary { width: 0 },
            _ => Self::Text { charset: "utf8mb4".into(), is_json: false },
        }
    }

    pub(crate) fn sql_type(&self) -> Type {
        match *self {
            Self::Integer { bytes, unsigned } => match bytes + u8::from(unsigned) {
                ..=2 => Type::Int2,
                3..=4 => Type::Int4,
                5..=8 => Type::Int8,
                _ => Type::Decimal { precision: 20, scale: 0 },
            },
            Self::Year => Type::Int2,
            Self::Bit { bits: 1 } => Type::Bool,
            Self::Bit { bits: ..64 } => Type::Int8,
            Self::Bit { .. } => Type::Decimal { precision: 20, scale: 0 },
            Self::Float => Type::Float4,
            Self::Double => Type::Float8,
            Self::Decimal { precision: precision @ ..=MOST_DECIMAL_DIGITS, scale } => {
                Type::Decimal { precision, scale }
            }
            Self::Decimal { .. } => Type::Numeric,
            Self::Date => Type::Date,
            Self::DateTime => Type::Timestamp,
            Self::Timestamp => Type::TimestampTz,
            // It runs from -838 to 838 hours.
            Self::Time => Type::Interval,
            Self::Json | Self::Text { is_json: true, .. } => Type::Jsonb,
            Self::Text { .. } | Self::Enum(_) | Self::Set(_) | Self::Inet { .. } => Type::Text,
            Self::Binary { .. } => Type::Bytea,
            Self::Uuid => Type::Uuid,
        }
    }

    fn write_number(&self, number: u64, out: &mut Vec<u8>) -> std::io::Result<()> {
        match self {
            // Number 0 is the empty string that stands for an invalid value.
            Self::Enum(labels) => match (number as usize).checked_sub(1).map(|at| labels.get(at)) {
                Some(Some(label)) => out.write_all(label.as_bytes()),
                Some(None) => Err(std::io::ErrorKind::InvalidData.into()),
                None => Ok(()),
            },
            Self::Set(labels) => {
                let members = labels.iter().enumerate().filter(|(bit, _)| number >> bit & 1 == 1);
                let members: Vec<_> = members.map(|(_, label)| label.as_str()).collect();
                out.write_all(members.join(",").as_bytes())
            }
            _ => write!(out, "{number}"),
        }
    }

    fn write_bytes(&self, bytes: &[u8], out: &mut Vec<u8>) -> std::io::Result<()> {
        let padded = |width: usize| [bytes, &vec![0; width.saturating_sub(bytes.len())]].concat();
        let number = |bytes: &[u8]| bytes.iter().fold(0, |all, byte| all << 8 | u128::from(*byte));
        match self {
            Self::Bit { .. } => write!(out, "{}", number(bytes)),
            Self::Binary { width } => write!(out, "\\x{}", hex::encode(padded(*width))),
            Self::Uuid => out.write_all(hex::encode(padded(16)).as_bytes()),
            Self::Inet { width: 4 } => {
                write!(out, "{}", std::net::Ipv4Addr::from(number(&padded(4)) as u32))
            }
            Self::Inet { .. } => write!(out, "{}", std::net::Ipv6Addr::from(number(&padded(16)))),
            Self::Text { charset, .. } if !charset.starts_with("utf8") => {
                let text = encoding(charset).and_then(|encoding| {
                    encoding.decode_without_bom_handling_and_without_replacement(bytes)
                });
                // What is not UTF-8 is refused by the decoder, which names the row and the column.
                out.write_all(text.as_deref().map_or(b"\xff", str::as_bytes))
            }
            _ => out.write_all(bytes),
        }
    }

    fn write(&self, value: &Value, out: &mut Vec<u8>) -> std::io::Result<()> {
        match *value {
            Value::NULL => Ok(()),
            Value::Bytes(ref bytes) => self.write_bytes(bytes, out),
            Value::Int(number @ ..0) => write!(out, "{number}"),
            Value::Int(number) => self.write_number(number as u64, out),
            Value::UInt(number) => self.write_number(number, out),
            Value::Float(number) => write!(out, "{number:e}"),
            Value::Double(number) => write!(out, "{number:e}"),
            Value::Date(year, month, day, hour, minute, second, micros) => {
                write!(out, "{year:04}-{month:02}-{day:02}")?;
                let zone = if *self == Self::Timestamp { "+00" } else { "" };
                match self {
                    Self::Date => Ok(()),
                    _ => write!(out, " {hour:02}:{minute:02}:{second:02}.{micros:06}{zone}"),
                }
            }
            Value::Time(is_negative, days, hours, minutes, seconds, micros) => {
                let (sign, hours) =
                    (if is_negative { "-" } else { "" }, days * 24 + u32::from(hours));
                write!(out, "{sign}{hours:02}:{minutes:02}:{seconds:02}.{micros:06}")
            }
        }
    }
}

/// The values of one row as text.
#[derive(Default)]
pub(crate) struct TextRow {
    text: Vec<u8>,
    values: Vec<Option<Range<usize>>>,
}

impl TextRow {
    pub(crate) fn clear(&mut self) {
        self.text.clear();
        self.values.clear();
    }

    /// A zero date is NULL. It fails if the value cannot be of this kind.
    pub(crate) fn push(&mut self, kind: &Kind, value: &Value) -> std::io::Result<()> {
        let start = self.text.len();
        let is_null = matches!(value, Value::NULL | Value::Date(0, 0, 0, ..));
        if !is_null {
            kind.write(value, &mut self.text)?;
        }
        self.values.push((!is_null).then_some(start..self.text.len()));
        Ok(())
    }

    pub(crate) fn cells(&self) -> Vec<Cell<'_>> {
        let cell = |range: &Option<Range<usize>>| {
            range.clone().map_or(Cell::Null, |range| Cell::Text(&self.text[range]))
        };
        self.values.iter().map(cell).collect()
    }
}
