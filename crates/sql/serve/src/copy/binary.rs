//! Reads COPY's binary format: a header, then for each row a count of fields, each after its length.

use bytes::Buf;
use noetl_core::{Context, Result};
use noetl_net::MAX_MESSAGE_BYTES;

use super::CopyIn;

/// The signature, no flags, and no extension.
pub(crate) const BINARY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

impl CopyIn {
    pub(super) fn push_binary(&mut self, data: &[u8]) -> Result<()> {
        let mut pending = std::mem::take(&mut self.raw);
        pending.extend_from_slice(data);
        let mut rest = &pending[..];
        while let Some(after) = self.take_part(rest)? {
            rest = after;
        }
        pending.drain(..pending.len() - rest.len());
        self.raw = pending;
        Ok(())
    }

    /// Reads the header or one field, and returns what follows. `None` if it is not all there yet.
    fn take_part<'a>(&mut self, mut rest: &'a [u8]) -> Result<Option<&'a [u8]>> {
        if self.ended && !rest.is_empty() {
            return Err(self.malformed("data follows the end mark"));
        }
        if !self.has_header {
            let Some((header, rest)) = rest.split_at_checked(BINARY_HEADER.len()) else {
                return Ok(None);
            };
            self.has_header = header == BINARY_HEADER;
            return if self.has_header {
                Ok(Some(rest))
            } else {
                Err(self.malformed("it lacks the binary format's header"))
            };
        }
        if self.field == 0 {
            let Ok(count) = rest.try_get_i16() else { return Ok(None) };
            self.ended = count == -1;
            if self.ended {
                return Ok(Some(rest));
            }
            if usize::try_from(count) != Ok(self.width()) {
                return Err(self
                    .malformed(&format!("a row has {count} fields for {} columns", self.width())));
            }
        }
        match rest.try_get_i32().map(usize::try_from) {
            Err(_) => return Ok(None),
            Ok(Err(_)) => self.builders[self.field].push_null(),
            Ok(Ok(length)) if length > MAX_MESSAGE_BYTES => {
                return Err(self.malformed("a field is longer than 64 MB"));
            }
            Ok(Ok(length)) => {
                let Some(value) = rest.split_off(..length) else { return Ok(None) };
                let (table, column) = (&self.copied.table, &self.copied.columns[self.field]);
                let pushed = match self.builders[self.field].sql_type() {
                    noetl_types::Type::Int8 if length != 8 => {
                        return Err(self.malformed("a binary bigint has 8 bytes"));
                    }
                    _ => self.builders[self.field].push_binary(value),
                };
                pushed.with_context(|| {
                    format!("COPY {table}, line {}, column \"{column}\"", self.line)
                })?;
                self.batch_bytes += length;
            }
        }
        self.field = (self.field + 1) % self.width();
        self.line += u64::from(self.field == 0);
        if self.field == 0 && self.is_batch_full() {
            self.end_batch()?;
        }
        Ok(Some(rest))
    }
}
