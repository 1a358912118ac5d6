//! The integers and byte strings that stored values are made of.

use noetl_codec::integer;
use noetl_core::{Error, Result};

#[inline]
pub(crate) fn put_int(out: &mut Vec<u8>, value: i64) {
    integer::put(value, out);
}

/// Writes an `i128` as two integers, the second of which is 0 if the value fits in the first.
#[inline]
pub(crate) fn put_wide(out: &mut Vec<u8>, value: i128) {
    let low = value as i64;
    put_int(out, low);
    put_int(out, (value.wrapping_sub(i128::from(low)) >> 64) as i64);
}

#[inline]
pub(crate) fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_int(out, bytes.len() as i64);
    out.extend_from_slice(bytes);
}

/// Reads back, in order, what the `put_` functions wrote.
pub(crate) struct ValueReader<'a>(&'a [u8]);

impl<'a> ValueReader<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn int(&mut self) -> Result<i64> {
        integer::take(&mut self.0).ok_or_else(damaged)
    }

    #[inline]
    pub(crate) fn wide(&mut self) -> Result<i128> {
        let low = i128::from(self.int()?);
        Ok((i128::from(self.int()?) << 64).wrapping_add(low))
    }

    #[inline]
    pub(crate) fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.int()? as usize;
        let (bytes, rest) = self.0.split_at_checked(length).ok_or_else(damaged)?;
        self.0 = rest;
        Ok(bytes)
    }
}

#[cold]
fn damaged() -> Error {
    Error::corrupt("an operator's stored value is cut short")
}
