//! A connection's bytes: framing, limits and buffering.
//!
//! The client's messages are taken apart here, because pgwire's decoders panic on a short message and
//! replace invalid UTF-8 without a word.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use noetl_core::{Error, Result};
use pgwire::messages::{
    Message,
    response::{ErrorResponse, NoticeResponse},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::Instant,
};

use crate::sql;

/// The limit on a message until the client has logged in.
const MAX_STARTUP_BYTES: usize = 10_000;
const BUFFER_BYTES: usize = 64 * 1024;
const MAX_REPORT_CHARS: usize = 4000;
/// A statement runs at least this long, for a client that sends it and closes without waiting.
const DISCONNECT_GRACE: Duration = Duration::from_secs(1);

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

pub(super) struct Wire {
    socket: Box<dyn Socket>,
    input: BytesMut,
    scratch: BytesMut,
    pub output: Vec<u8>,
    pub max_message_bytes: usize,
    /// How long the client may leave a reply unread.
    pub write_timeout: Duration,
}

impl Wire {
    pub(super) fn new(socket: Box<dyn Socket>) -> Self {
        Self {
            socket,
            input: BytesMut::new(),
            scratch: BytesMut::new(),
            output: Vec::new(),
            max_message_bytes: MAX_STARTUP_BYTES,
            write_timeout: super::HANDSHAKE_TIMEOUT,
        }
    }

    /// Gives the socket up for TLS. Bytes sent ahead of the handshake would pass for encrypted ones.
    pub(super) fn into_socket(self) -> Result<Box<dyn Socket>> {
        if self.input.is_empty() {
            Ok(self.socket)
        } else {
            Err(protocol_violation("data before TLS"))
        }
    }

    /// A message with no type byte, as the first ones are.
    pub(super) async fn read_startup(&mut self) -> Result<Body> {
        self.fill(4).await?;
        let length = self.input.get_u32() as usize;
        if !(4..=self.max_message_bytes).contains(&length) {
            let most = self.max_message_bytes;
            let error =
                protocol_violation(&format!("a message of {length} bytes; the limit is {most}"));
            return Err(self.fatal(error).await);
        }
        self.fill(length - 4).await?;
        Ok(Body(self.input.split_to(length - 4).freeze()))
    }

    pub(super) async fn read(&mut self) -> Result<(u8, Body)> {
        self.fill(1).await?;
        Ok((self.input.get_u8(), self.read_startup().await?))
    }

    /// Replies go out only when there is nothing left to read, so a pipeline is answered in one write.
    async fn fill(&mut self, bytes: usize) -> Result<()> {
        while self.input.len() < bytes {
            self.flush().await?;
            self.input.reserve((bytes - self.input.len()).clamp(4096, BUFFER_BYTES));
            if self.socket.read_buf(&mut self.input).await? == 0 {
                return Err(Error::unavailable("the client closed the connection"));
            }
        }
        Ok(())
    }

    /// Resolves if the client goes away under a statement. What it sends meanwhile is kept for later.
    pub(super) async fn disconnected(&mut self, statement_start: Instant) -> Error {
        tokio::time::sleep_until(statement_start + DISCONNECT_GRACE).await;
        while self.input.len() < BUFFER_BYTES {
            self.input.reserve(4096);
            if !matches!(self.socket.read_buf(&mut self.input).await, Ok(1..)) {
                self.close();
                return Error::unavailable("the client closed the connection");
            }
        }
        std::future::pending().await
    }

    pub(super) fn send(&mut self, message: impl Message) -> Result<()> {
        self.scratch.clear();
        message.encode(&mut self.scratch).map_err(Error::exhausted)?;
        self.output.extend_from_slice(&self.scratch);
        Ok(())
    }

    /// Sends a message whose body is written in place.
    pub(super) fn send_with(&mut self, kind: u8, body: impl FnOnce(&mut Vec<u8>)) {
        self.output.push(kind);
        let start = self.output.len();
        self.output.extend([0; 4]);
        body(&mut self.output);
        let length = (self.output.len() - start) as u32;
        self.output[start..start + 4].copy_from_slice(&length.to_be_bytes());
    }

    pub(super) fn error(&mut self, error: &Error, position: Option<usize>) -> Result<()> {
        let mut fields = report("ERROR", sql::sqlstate(error), &error.to_string());
        fields.extend(position.map(|position| (b'P', position.to_string())));
        self.send(ErrorResponse::new(fields))
    }

    /// Whether [`Self::read`] would not wait.
    pub(super) fn has_message(&self) -> bool {
        matches!(self.input[..], [_, a, b, c, d, ..] if self.input.len() > u32::from_be_bytes([a, b, c, d]) as usize)
    }

    /// Whether the client has already sent the Sync that ends this request, with at most a Flush before it.
    pub(super) fn is_sync_next(&self) -> bool {
        matches!(self.input[..], [b'S', ..] | [b'H', _, _, _, _, b'S', ..])
    }

    pub(super) fn notice(&mut self, message: &str) -> Result<()> {
        self.send(NoticeResponse::new(report("NOTICE", "00000", message)))
    }

    pub(super) fn warning(&mut self, message: &str) -> Result<()> {
        self.send(NoticeResponse::new(report("WARNING", "01000", message)))
    }

    /// Ends the connection, and tells the client why if it still listens.
    pub(super) async fn fatal(&mut self, error: Error) -> Error {
        let fields = report("FATAL", sql::sqlstate(&error), &error.to_string());
        if self.send(ErrorResponse::new(fields)).is_ok() {
            let _ = self.flush().await;
        }
        self.close();
        error
    }

    /// Every later read fails, so the rest of a refused message cannot pass for new ones.
    fn close(&mut self) {
        self.socket = Box::new(tokio::io::empty());
        self.input.clear();
    }

    pub(super) fn is_full(&self) -> bool {
        self.output.len() >= BUFFER_BYTES
    }

    /// After a failure the socket is closed, since part of a message may have gone out.
    pub(super) async fn flush(&mut self) -> Result<()> {
        if self.output.is_empty() {
            return Ok(());
        }
        let write = async {
            self.socket.write_all(&self.output).await?;
            self.socket.flush().await
        };
        let written = tokio::time::timeout(self.write_timeout, write).await;
        self.output.clear();
        self.output.shrink_to(2 * BUFFER_BYTES);
        if !matches!(written, Ok(Ok(()))) {
            self.close();
            return Err(Error::unavailable("the client has gone, or does not read"));
        }
        Ok(())
    }
}

fn report(severity: &str, sqlstate: &str, message: &str) -> Vec<(u8, String)> {
    let message = message.chars().filter(|&c| c != '\0').take(MAX_REPORT_CHARS).collect();
    vec![(b'S', severity.into()), (b'V', severity.into()), (b'C', sqlstate.into()), (b'M', message)]
}

pub(super) fn protocol_violation(what: &str) -> Error {
    Error::invalid(format!("protocol violation: {what}")).with_sqlstate("08P01")
}

/// What is left of a client's message.
pub(super) struct Body(pub Bytes);

impl Body {
    fn take(&mut self, bytes: usize) -> Result<Bytes> {
        if self.0.len() < bytes {
            return Err(protocol_violation("a message ends too soon"));
        }
        Ok(self.0.split_to(bytes))
    }

    pub(super) fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }

    pub(super) fn short(&mut self) -> Result<u16> {
        Ok(self.take(2)?.get_u16())
    }

    pub(super) fn int(&mut self) -> Result<i32> {
        Ok(self.take(4)?.get_i32())
    }

    pub(super) fn string(&mut self) -> Result<String> {
        let length = self.0.iter().position(|&byte| byte == 0).unwrap_or(self.0.len());
        Ok(sql::utf8(&self.take(length + 1)?[..length])?.to_owned())
    }

    /// Bytes after their length. `None` is NULL.
    pub(super) fn value(&mut self) -> Result<Option<Bytes>> {
        usize::try_from(self.int()?).ok().map(|length| self.take(length)).transpose()
    }

    /// Items after their count.
    pub(super) fn list<T>(&mut self, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.short()?).map(|_| item(self)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn nothing_is_read_after_a_message_that_is_too_long() {
        let (mut client, server) = tokio::io::duplex(1024);
        client.write_all(b"d\x7f\0\0\0S\0\0\0\x04").await.unwrap();
        let mut wire = Wire::new(Box::new(server));
        assert!(wire.read().await.is_err());
        assert!(wire.read().await.is_err());
    }
}
