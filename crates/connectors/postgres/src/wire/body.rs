//! The bodies of the protocol's messages: columns, values and errors.

use bytes::BufMut;
use noetl_core::{Error, ErrorKind, Result};
use noetl_database::SourceColumn;
use noetl_types::Type;

/// SQLSTATEs, or their starts, for trouble that may pass: a lost connection or a pooler's own error, a
/// deadlock, a lack of resources, a lock, or a server
/// that is stopping or starting.
const TRANSIENT: [&str; 9] =
    ["0800", "08P01", "25P03", "40001", "40P01", "53", "55006", "55P03", "57P0"];

/// A column as the server describes it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Field {
    pub(crate) name: String,
    pub(crate) oid: u32,
    pub(crate) typmod: i32,
}

impl Field {
    /// A type that NoETL lacks is carried as its text.
    pub(crate) fn sql_type(&self) -> Type {
        Type::from_oid(self.oid, self.typmod).unwrap_or(Type::Text)
    }

    pub(crate) fn source_column(&self) -> SourceColumn {
        let family = match self.oid {
            25 | 1043 => "text".to_owned(),
            20 | 21 | 23 => "integer".to_owned(),
            oid => format!("{oid} {}", self.typmod),
        };
        SourceColumn { name: self.name.clone(), family, is_padded: self.is_padded() }
    }

    /// Whether it is a `char(n)`.
    pub(crate) fn is_padded(&self) -> bool {
        self.oid == 1042
    }

    pub(crate) fn column(&self) -> noetl_pb::Column {
        noetl_pb::Column::new(&self.name, self.sql_type())
    }
}

/// Reads the parts of a message.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

#[cold]
pub(super) fn malformed() -> Error {
    Error::failed("a message from PostgreSQL is malformed")
}

impl<'a> Reader<'a> {
    #[inline]
    pub(crate) fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or_else(malformed)
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.bytes(N)?.try_into().map_err(|_| malformed())
    }

    pub(crate) fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub(crate) fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub(crate) fn i32(&mut self) -> Result<i32> {
        self.array().map(i32::from_be_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    pub(crate) fn string(&mut self) -> Result<String> {
        let text = self.bytes(memchr::memchr(0, self.0).ok_or_else(malformed)? + 1)?;
        Ok(String::from_utf8_lossy(&text[..text.len() - 1]).into_owned())
    }

    /// The body of a row description.
    pub(crate) fn fields(&mut self) -> Result<Vec<Field>> {
        let count = self.u16()?;
        let field = |_| {
            let (name, _origin, oid) = (self.string()?, self.bytes(6)?, self.i32()? as u32);
            let (_size, typmod, _format) = (self.u16()?, self.i32()?, self.u16()?);
            Ok(Field { name, oid, typmod })
        };
        (0..count).map(field).collect()
    }

    pub(super) fn row(&mut self) -> Result<Vec<Option<String>>> {
        let count = self.u16()?;
        let value = |_| match usize::try_from(self.i32()?) {
            Ok(length) => Ok(Some(String::from_utf8_lossy(self.bytes(length)?).into_owned())),
            Err(_) => Ok(None),
        };
        (0..count).map(value).collect()
    }
}

/// Appends a value after its length, or -1 for NULL.
pub(crate) fn write_field(value: Option<&[u8]>, out: &mut impl BufMut) {
    out.put_i32(value.map_or(-1, |value| value.len() as i32));
    out.put_slice(value.unwrap_or_default());
}

pub(super) fn server_error(mut body: Reader) -> Result<Error> {
    let (mut code, mut message) = (String::new(), String::new());
    loop {
        match body.u8()? {
            0 => break,
            b'C' => code = body.string()?,
            b'M' => message.insert_str(0, &body.string()?),
            b'D' | b'H' => message += &format!(". {}", body.string()?.trim_end_matches('.')),
            _ => drop(body.string()?),
        }
    }
    let kind = match code.as_str() {
        // A pooler has one code for all its errors.
        "08P01" if message.contains("authentication failed") => ErrorKind::Denied,
        code if TRANSIENT.iter().any(|start| code.starts_with(start)) => ErrorKind::Unavailable,
        "28000" | "28P01" | "42501" => ErrorKind::Denied,
        _ => ErrorKind::Failed,
    };
    Ok(Error::new(kind, message).with_sqlstate(&code))
}
