//! Messages to and from a server. After an error, a connection is good only for `recover`.

use bytes::{BufMut, Bytes, BytesMut};
use noetl_core::{Error, Result};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{
    body::{Field, Reader, malformed, server_error, write_field},
    watchdog::Watchdog,
};

const READ_BYTES: usize = 128 << 10;
/// The server's own limit.
const LARGEST_MESSAGE: usize = 1 << 30;
const HEADER_BYTES: usize = 5;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

pub(crate) struct Message {
    pub(crate) tag: u8,
    pub(crate) body: Bytes,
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

fn lost(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("the connection to PostgreSQL was lost: {cause}"))
}

/// Waits for the server, but not on a dead connection.
async fn watched<T>(
    watchdog: Option<&Watchdog>,
    wait: impl Future<Output = std::io::Result<T>>,
) -> Result<T> {
    let Some(watchdog) = watchdog else { return wait.await.map_err(lost) };
    tokio::select! {
        biased;
        outcome = wait => outcome.map_err(lost),
        error = watchdog.until_dead() => Err(error),
    }
}

pub(crate) struct Connection {
    stream: Box<dyn Stream>,
    input: BytesMut,
    /// Sent before the next wait for a message.
    pub(crate) output: BytesMut,
    /// Absent while signing in, which has a time limit of its own.
    pub(super) watchdog: Option<Box<Watchdog>>,
    /// As `server_version_num` has it.
    pub(crate) server_version: u32,
}

impl Connection {
    pub(super) fn new(stream: Box<dyn Stream>) -> Self {
        Self {
            stream,
            input: BytesMut::new(),
            output: BytesMut::new(),
            watchdog: None,
            server_version: 0,
        }
    }

    /// Whether a pooler is between, so that a setting may pass to other clients, or be lost.
    pub(crate) fn is_pooled(&self) -> bool {
        self.watchdog.as_ref().is_some_and(|watchdog| watchdog.process.is_none())
    }

    pub(crate) async fn flush(&mut self) -> Result<()> {
        let write = async {
            self.stream.write_all_buf(&mut self.output).await?;
            self.stream.flush().await
        };
        watched(self.watchdog.as_deref(), write).await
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
            let read = self.stream.read_buf(&mut self.input);
            if watched(self.watchdog.as_deref(), read).await? == 0 {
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
            self.watchdog = None;
            frontend::terminate(&mut self.output);
            _ = self.flush().now_or_never();
        }
    }
}
