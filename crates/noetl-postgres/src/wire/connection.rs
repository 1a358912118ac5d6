//! Messages to and from a server. After an error, a connection is good only for `recover`.

use bytes::{BufMut, Bytes, BytesMut};
use noetl_core::{Error, ErrorKind, Result};
use noetl_types::Type;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const READ_BYTES: usize = 128 << 10;
/// The server's own limit.
const LARGEST_MESSAGE: usize = 1 << 30;
const HEADER_BYTES: usize = 5;

/// SQLSTATEs, or their starts, for trouble that may pass: a lost connection, a deadlock, a lack of
/// resources, a lock, or a server that is stopping or starting.
const TRANSIENT: [&str; 12] = [
    "08000", "08001", "08003", "08004", "08006", "25P03", "40001", "40P01", "53", "55006", "55P03",
    "57P0",
];

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

pub(crate) struct Message {
    pub(crate) tag: u8,
    pub(crate) body: Bytes,
}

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

    pub(crate) fn column(&self) -> noetl_proto::Column {
        noetl_proto::Column::new(&self.name, self.sql_type())
    }
}

/// The last rows that some statements returned, and how the last statement ended.
#[derive(Default)]
pub(crate) struct Reply {
    pub(crate) fields: Vec<Field>,
    pub(crate) rows: Vec<Vec<Option<String>>>,
    pub(crate) tag: String,
}

impl Reply {
    /// A value of the first row.
    pub(crate) fn value(&self, column: usize) -> Option<&str> {
        self.rows.first()?.get(column)?.as_deref()
    }

    /// How many rows the last statement touched.
    pub(crate) fn count(&self) -> Option<u64> {
        self.tag.rsplit(' ').next()?.parse().ok()
    }
}

/// Reads the parts of a message.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

#[cold]
fn malformed() -> Error {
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

    fn row(&mut self) -> Result<Vec<Option<String>>> {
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

fn server_error(mut body: Reader) -> Result<Error> {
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
        code if TRANSIENT.iter().any(|start| code.starts_with(start)) => ErrorKind::Unavailable,
        "28000" | "28P01" | "42501" => ErrorKind::Denied,
        _ => ErrorKind::Failed,
    };
    Ok(Error::new(kind, message).with_sqlstate(&code))
}

fn lost(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("the connection to PostgreSQL was lost: {cause}"))
}

pub(crate) struct Connection {
    stream: Box<dyn Stream>,
    input: BytesMut,
    /// Sent before the next wait for a message.
    pub(crate) output: BytesMut,
}

impl Connection {
    pub(super) fn new(stream: Box<dyn Stream>) -> Self {
        Self { stream, input: BytesMut::new(), output: BytesMut::new() }
    }

    pub(crate) async fn flush(&mut self) -> Result<()> {
        self.stream.write_all_buf(&mut self.output).await.map_err(lost)?;
        self.stream.flush().await.map_err(lost)
    }

    /// The next message, if it has arrived already. The server's errors come as errors.
    pub(crate) fn buffered(&mut self) -> Result<Option<Message>> {
        let Some([tag, length @ ..]) = self.input.first_chunk::<HEADER_BYTES>().copied() else {
            return Ok(None);
        };
        let size = u32::from_be_bytes(length) as usize + 1;
        if !(HEADER_BYTES..=LARGEST_MESSAGE).contains(&size) {
            return Err(malformed());
        }
        if self.input.len() < size {
            return Ok(None);
        }
        let body = self.input.split_to(size).split_off(HEADER_BYTES).freeze();
        if tag == b'E' {
            Err(server_error(Reader(&body))?)
        } else {
            Ok(Some(Message { tag, body }))
        }
    }

    /// Safe to cancel.
    pub(crate) async fn receive(&mut self) -> Result<Message> {
        loop {
            if let Some(message) = self.buffered()? {
                return Ok(message);
            }
            self.flush().await?;
            if self.input.capacity() - self.input.len() < READ_BYTES / 8 {
                self.input.reserve(READ_BYTES);
            }
            if self.stream.read_buf(&mut self.input).await.map_err(lost)? == 0 {
                return Err(lost("the server closed it"));
            }
        }
    }

    pub(crate) fn send_query(&mut self, sql: &str) -> Result<()> {
        Ok(frontend::query(sql, &mut self.output)?)
    }

    /// Prepares one statement as the unnamed one. An OID of 0 lets the server choose the type.
    pub(crate) fn send_parse(&mut self, sql: &str, parameter_oids: &[u32]) -> Result<()> {
        Ok(frontend::parse("", sql, parameter_oids.iter().copied(), &mut self.output)?)
    }

    /// Runs the unnamed statement with parameters and results in text.
    pub(crate) fn send_execute(&mut self, parameters: &[Option<String>]) -> Result<()> {
        // No portal name, no statement name and no format codes.
        let mut body = vec![0; 4];
        body.put_u16(parameters.len() as u16);
        parameters
            .iter()
            .for_each(|value| write_field(value.as_deref().map(str::as_bytes), &mut body));
        body.put_u16(0);
        self.send(b'B', &body);
        Ok(frontend::execute("", 0, &mut self.output)?)
    }

    pub(crate) fn send(&mut self, tag: u8, body: &[u8]) {
        self.output.put_u8(tag);
        self.output.put_u32(body.len() as u32 + 4);
        self.output.put_slice(body);
    }

    /// Runs any number of statements.
    pub(crate) async fn run(&mut self, sql: &str) -> Result<Reply> {
        self.send_query(sql)?;
        self.finish().await
    }

    /// Ends a series of prepared statements, and waits for them.
    pub(crate) async fn sync(&mut self) -> Result<Reply> {
        frontend::sync(&mut self.output);
        self.finish().await
    }

    /// Reads until the server is ready again.
    pub(crate) async fn finish(&mut self) -> Result<Reply> {
        const LARGEST_REPLY: usize = 64 << 20;
        let (mut reply, mut bytes) = (Reply::default(), 0);
        loop {
            let message = self.receive().await?;
            let mut body = Reader(&message.body);
            match message.tag {
                b'T' => (reply.fields, reply.rows) = (body.fields()?, Vec::new()),
                b'D' => {
                    bytes += message.body.len();
                    if bytes > LARGEST_REPLY {
                        return Err(Error::exhausted(
                            "a command returns at most 64 MB; use a source",
                        ));
                    }
                    reply.rows.push(body.row()?);
                }
                b'C' => reply.tag = body.string()?,
                b'G' => return Err(Error::failed("there is no input for COPY FROM STDIN")),
                b'Z' => return Ok(reply),
                _ => {}
            }
        }
    }

    /// Waits until the server takes the rows of a `COPY … FROM STDIN`.
    pub(crate) async fn start_copy(&mut self, sql: &str) -> Result<()> {
        self.send_query(sql)?;
        while self.receive().await?.tag != b'G' {}
        Ok(())
    }

    /// Makes the connection usable after the server refused a statement, and runs a rollback.
    pub(crate) async fn recover(&mut self, rollback: &str) -> Result<()> {
        self.finish().await?;
        self.run(rollback).await.map(drop)
    }
}

impl Drop for Connection {
    /// Says goodbye if that takes no waiting, which keeps the server's log quiet.
    fn drop(&mut self) {
        use futures::FutureExt;
        if self.output.is_empty() {
            frontend::terminate(&mut self.output);
            _ = self.flush().now_or_never();
        }
    }
}
