//! Errors about values, worded and coded as PostgreSQL does.

use noetl_core::Error;

use crate::Type;

const QUOTED_CHARS: usize = 120;

/// The start of a value, so that a huge one does not fill a log.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

#[cold]
pub(crate) fn syntax(ty: &Type, text: &str) -> Error {
    let (name, sqlstate) = match ty {
        Type::Decimal { .. } => ("numeric".to_owned(), "22P02"),
        Type::Jsonb => ("json".to_owned(), "22P02"),
        Type::Time => ("time".to_owned(), "22007"),
        Type::Timestamp => ("timestamp".to_owned(), "22007"),
        Type::Date | Type::TimestampTz | Type::Interval => (ty.to_string(), "22007"),
        _ => (ty.to_string(), "22P02"),
    };
    Error::failed(format!("invalid input syntax for type {name}: \"{}\"", excerpt(text)))
        .with_sqlstate(sqlstate)
}

#[cold]
pub(crate) fn input_range(ty: &Type, text: &str) -> Error {
    Error::failed(format!("value \"{}\" is out of range for type {ty}", excerpt(text)))
        .with_sqlstate("22003")
}

#[cold]
pub(crate) fn field_range(text: &str) -> Error {
    Error::failed(format!("date/time field value out of range: \"{}\"", excerpt(text)))
        .with_sqlstate("22008")
}

#[cold]
pub(crate) fn bad_binary(ty: &Type) -> Error {
    Error::failed(format!("incorrect binary data format for type {ty}")).with_sqlstate("22P03")
}

/// The error for a computed value that does not fit its type.
#[cold]
pub fn out_of_range(ty: &Type) -> Error {
    let (message, sqlstate) = match ty {
        Type::Float4 | Type::Float8 => ("value out of range: overflow".to_owned(), "22003"),
        Type::Decimal { precision, scale } => (
            format!(
                "numeric field overflow: a field with precision {precision}, scale {scale} must \
                 round to an absolute value less than 10^{}",
                precision - scale
            ),
            "22003",
        ),
        Type::Numeric => ("value overflows numeric format: the limit is 10^46".to_owned(), "22003"),
        Type::Timestamp | Type::TimestampTz => ("timestamp out of range".to_owned(), "22008"),
        Type::Date | Type::Time | Type::Interval => (format!("{ty} out of range"), "22008"),
        _ => (format!("{ty} out of range"), "22003"),
    };
    Error::failed(message).with_sqlstate(sqlstate)
}

#[cold]
pub fn division_by_zero() -> Error {
    Error::failed("division by zero").with_sqlstate("22012")
}
