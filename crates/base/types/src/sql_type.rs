//! The SQL types. Each is exactly one Arrow type, so an array alone tells what it holds.

use std::{fmt, str::FromStr, sync::Arc};

use arrow::datatypes::{DataType, Field, IntervalUnit, Schema, SchemaRef, TimeUnit};
use noetl_core::{Context, Error, Result};
use noetl_pb::Column;

/// The digits that an unconstrained `numeric` holds.
pub(crate) const NUMERIC_PRECISION: u8 = 76;
/// The digits after the decimal point that an unconstrained `numeric` holds.
pub const NUMERIC_SCALE: u8 = 30;
/// The widest `numeric(p,s)` that keeps its own precision and scale.
pub const MAX_DECIMAL_PRECISION: u8 = 38;

/// The SQL type of a column or value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    Bool,
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    /// `numeric(p,s)` of up to 38 digits.
    Decimal {
        precision: u8,
        scale: u8,
    },
    /// Any other `numeric`: 46 digits before the point and 30 after.
    Numeric,
    Text,
    Bytea,
    Uuid,
    Jsonb,
    Date,
    Time,
    Timestamp,
    TimestampTz,
    Interval,
    /// An array of one dimension.
    Array(Box<Type>),
}

/// Each type with its OID and that of its array. A type's first row is the one reported.
const OIDS: [(Type, u32, u32); 22] = [
    (Type::Bool, 16, 1000),
    (Type::Int2, 21, 1005),
    (Type::Int4, 23, 1007),
    (Type::Int8, 20, 1016),
    (Type::Float4, 700, 1021),
    (Type::Float8, 701, 1022),
    (Type::Numeric, 1700, 1231),
    (Type::Text, 25, 1009),
    (Type::Bytea, 17, 1001),
    (Type::Uuid, 2950, 2951),
    (Type::Jsonb, 3802, 3807),
    (Type::Date, 1082, 1182),
    (Type::Time, 1083, 1183),
    (Type::Timestamp, 1114, 1115),
    (Type::TimestampTz, 1184, 1185),
    (Type::Interval, 1186, 1187),
    (Type::Text, 1043, 1015),
    (Type::Text, 1042, 1014),
    (Type::Text, 19, 1003),
    (Type::Text, 18, 1002),
    (Type::Jsonb, 114, 199),
    (Type::Int8, 26, 1028),
];

impl Type {
    /// `numeric(precision, scale)`, or plain `numeric` where that is too wide.
    pub fn decimal(precision: i32, scale: i32) -> Self {
        if (1..=i32::from(MAX_DECIMAL_PRECISION)).contains(&precision)
            && (0..=precision).contains(&scale)
        {
            Self::Decimal { precision: precision as u8, scale: scale as u8 }
        } else {
            Self::Numeric
        }
    }

    /// The array of this type. Arrays do not nest.
    pub fn array(self) -> Self {
        match self {
            Self::Array(_) => self,
            element => Self::Array(Box::new(element)),
        }
    }

    pub fn element(&self) -> Option<&Self> {
        match self {
            Self::Array(element) => Some(element),
            _ => None,
        }
    }

    pub fn is_integer(&self) -> bool {
        matches!(self, Self::Int2 | Self::Int4 | Self::Int8)
    }

    pub fn is_float(&self) -> bool {
        matches!(self, Self::Float4 | Self::Float8)
    }

    /// Either form of `numeric`.
    pub fn is_decimal(&self) -> bool {
        matches!(self, Self::Decimal { .. } | Self::Numeric)
    }

    pub fn is_number(&self) -> bool {
        self.is_integer() || self.is_float() || self.is_decimal()
    }

    pub fn arrow(&self) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Int2 => DataType::Int16,
            Self::Int4 => DataType::Int32,
            Self::Int8 => DataType::Int64,
            Self::Float4 => DataType::Float32,
            Self::Float8 => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
            Self::Numeric => DataType::Decimal256(NUMERIC_PRECISION, NUMERIC_SCALE as i8),
            Self::Text => DataType::Utf8,
            Self::Bytea => DataType::Binary,
            Self::Uuid => DataType::FixedSizeBinary(16),
            Self::Jsonb => DataType::LargeUtf8,
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
            Self::Array(element) => {
                DataType::List(Arc::new(Field::new_list_field(element.arrow(), true)))
            }
        }
    }

    /// The nearest type that holds every value of an Arrow type.
    pub fn from_arrow(data_type: &DataType) -> Result<Self> {
        use DataType as Arrow;
        Ok(match data_type {
            Arrow::Boolean => Self::Bool,
            Arrow::Int8 | Arrow::UInt8 | Arrow::Int16 => Self::Int2,
            Arrow::UInt16 | Arrow::Int32 => Self::Int4,
            Arrow::UInt32 | Arrow::Int64 | Arrow::UInt64 => Self::Int8,
            Arrow::Float16 | Arrow::Float32 => Self::Float4,
            Arrow::Float64 => Self::Float8,
            Arrow::Decimal32(precision, scale)
            | Arrow::Decimal64(precision, scale)
            | Arrow::Decimal128(precision, scale) => {
                Self::decimal(i32::from(*precision), i32::from(*scale))
            }
            Arrow::Decimal256(..) => Self::Numeric,
            Arrow::Null | Arrow::Utf8 | Arrow::Utf8View => Self::Text,
            Arrow::LargeUtf8 | Arrow::Struct(_) | Arrow::Map(..) => Self::Jsonb,
            Arrow::FixedSizeBinary(16) => Self::Uuid,
            Arrow::Binary | Arrow::LargeBinary | Arrow::BinaryView | Arrow::FixedSizeBinary(_) => {
                Self::Bytea
            }
            Arrow::Date32 | Arrow::Date64 => Self::Date,
            Arrow::Time32(_) | Arrow::Time64(_) => Self::Time,
            Arrow::Timestamp(_, None) => Self::Timestamp,
            Arrow::Timestamp(_, Some(_)) => Self::TimestampTz,
            Arrow::Interval(_) | Arrow::Duration(_) => Self::Interval,
            Arrow::List(item) | Arrow::LargeList(item) | Arrow::FixedSizeList(item, _) => {
                match Self::from_arrow(item.data_type())? {
                    Self::Array(_) => Self::Jsonb,
                    element => element.array(),
                }
            }
            Arrow::Dictionary(_, values) => Self::from_arrow(values)?,
            other => {
                return Err(Error::invalid(format!("the Arrow type {other} has no SQL type"))
                    .with_sqlstate("0A000"));
            }
        })
    }

    pub fn oid(&self) -> u32 {
        let scalar = self.element().unwrap_or(self);
        let scalar = if scalar.is_decimal() { &Self::Numeric } else { scalar };
        let row = OIDS.iter().find(|row| row.0 == *scalar).expect("every scalar type has an OID");
        if self.element().is_some() { row.2 } else { row.1 }
    }

    /// PostgreSQL's type modifier: precision and scale packed together, or -1.
    pub fn typmod(&self) -> i32 {
        match self.element().unwrap_or(self) {
            Self::Decimal { precision, scale } => {
                (i32::from(*precision) << 16 | i32::from(*scale)) + 4
            }
            _ => -1,
        }
    }

    pub fn from_oid(oid: u32, typmod: i32) -> Option<Self> {
        let (scalar, _, array_oid) = OIDS.iter().find(|row| row.1 == oid || row.2 == oid)?;
        let scalar = match scalar {
            Self::Numeric if typmod >= 4 => {
                Self::decimal((typmod - 4) >> 16, (typmod - 4) & 0xffff)
            }
            other => other.clone(),
        };
        Some(if oid == *array_oid { scalar.array() } else { scalar })
    }

    fn named(name: &str, modifiers: &[i32]) -> Option<Self> {
        Some(match (name, modifiers) {
            ("bool" | "boolean", []) => Self::Bool,
            ("int2" | "smallint" | "smallserial" | "serial2", []) => Self::Int2,
            ("int4" | "int" | "integer" | "serial" | "serial4", []) => Self::Int4,
            ("int8" | "bigint" | "bigserial" | "serial8" | "oid", []) => Self::Int8,
            ("float4" | "real", []) | ("float", [1..=24]) => Self::Float4,
            ("float8" | "double precision" | "double" | "float", []) | ("float", [25..=53]) => {
                Self::Float8
            }
            ("numeric" | "decimal" | "dec", []) => Self::Numeric,
            ("numeric" | "decimal" | "dec", [digits @ 1..=1000]) => Self::decimal(*digits, 0),
            ("numeric" | "decimal" | "dec", [digits @ 1..=1000, scale]) => {
                Self::decimal(*digits, *scale)
            }
            ("text" | "name" | "string", [])
            | (
                "varchar" | "character varying" | "char varying" | "char" | "character" | "bpchar",
                [] | [_],
            ) => Self::Text,
            ("bytea", []) => Self::Bytea,
            ("uuid", []) => Self::Uuid,
            ("json" | "jsonb", []) => Self::Jsonb,
            ("date", []) => Self::Date,
            ("time" | "time without time zone", [] | [_]) => Self::Time,
            ("timestamp" | "timestamp without time zone", [] | [_]) => Self::Timestamp,
            ("timestamptz" | "timestamp with time zone", [] | [_]) => Self::TimestampTz,
            ("interval", [] | [_]) => Self::Interval,
            _ => return None,
        })
    }

    fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        if let Some(element) = text.strip_suffix("[]").or_else(|| text.strip_suffix(" array")) {
            return Self::parse(element.trim_end_matches("[]")).map(Self::array);
        }
        let text = text.strip_prefix("pg_catalog.").unwrap_or(text);
        let (before, modifiers, after) = match text.split_once('(') {
            Some((before, rest)) => {
                let (list, after) = rest.split_once(')')?;
                let numbers = list.split(',').map(|number| number.trim().parse().ok());
                (before, numbers.collect::<Option<Vec<i32>>>()?, after)
            }
            None => (text, Vec::new(), ""),
        };
        let words: Vec<_> = before.split_whitespace().chain(after.split_whitespace()).collect();
        Self::named(&words.join(" "), &modifiers)
    }
}

impl FromStr for Type {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(&text.to_ascii_lowercase()).ok_or_else(|| {
            Error::invalid(format!("type \"{text}\" does not exist")).with_sqlstate("42704")
        })
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bool => "boolean",
            Self::Int2 => "smallint",
            Self::Int4 => "integer",
            Self::Int8 => "bigint",
            Self::Float4 => "real",
            Self::Float8 => "double precision",
            Self::Decimal { precision, scale } => return write!(f, "numeric({precision},{scale})"),
            Self::Numeric => "numeric",
            Self::Text => "text",
            Self::Bytea => "bytea",
            Self::Uuid => "uuid",
            Self::Jsonb => "jsonb",
            Self::Date => "date",
            Self::Time => "time without time zone",
            Self::Timestamp => "timestamp without time zone",
            Self::TimestampTz => "timestamp with time zone",
            Self::Interval => "interval",
            Self::Array(element) => return write!(f, "{element}[]"),
        })
    }
}

pub fn types(columns: &[Column]) -> Result<Vec<Type>> {
    columns
        .iter()
        .map(|column| column.r#type.parse().with_context(|| format!("column `{}`", column.name)))
        .collect()
}

/// The Arrow schema of these columns. Every field is nullable.
pub fn schema(columns: &[Column]) -> Result<SchemaRef> {
    let fields = columns.iter().zip(types(columns)?);
    let fields = fields.map(|(column, ty)| Field::new(&column.name, ty.arrow(), true));
    Ok(Arc::new(Schema::new(fields.collect::<Vec<_>>())))
}

pub fn columns(schema: &Schema) -> Result<Vec<Column>> {
    let column = |field: &Arc<Field>| {
        let name = field.name();
        let ty = Type::from_arrow(field.data_type()).with_context(|| format!("column `{name}`"))?;
        Ok(Column { name: name.clone(), r#type: ty.to_string(), ..Default::default() })
    };
    schema.fields().iter().map(column).collect()
}
