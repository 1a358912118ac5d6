//! A faster way to write a whole batch of the usual columns: integers, and strings that need no
//! escapes. It gives the bytes that [`crate::encode`] does, in a buffer that is sized once.

use arrow::{buffer::NullBuffer, compute::SortOptions};

use crate::{
    Encoding, Rows,
    column::{ColumnView, ValueBuffers, span},
    encode::{END, PRESENT, needs_escapes, null_byte},
    integer,
};

/// A string up to this long is copied as one fixed-size block. The next value overwrites the
/// excess.
const SHORT_BYTES: usize = 16;

pub(crate) struct FastColumn<'a> {
    values: FastValues<'a>,
    nulls: Option<&'a NullBuffer>,
    null_byte: u8,
    /// XORed with each encoded integer: all ones in a descending column, and else zero.
    mask: u64,
    max_bytes: usize,
}

enum FastValues<'a> {
    Int32(&'a [i32]),
    Int64(&'a [i64]),
    RowString(&'a [i32], &'a [u8]),
    KeyString(&'a [i32], &'a [u8]),
}

impl<'a> FastColumn<'a> {
    pub(crate) fn of(
        column: &ColumnView<'a>,
        order: SortOptions,
        encoding: Encoding,
        rows: usize,
    ) -> Option<Self> {
        let mut max_bytes = rows * integer::MAX_BYTES;
        let values = match column.values {
            ValueBuffers::Int32(values) => FastValues::Int32(values),
            ValueBuffers::Int64(values) => FastValues::Int64(values),
            ValueBuffers::Bytes(offsets, data) if !order.descending => {
                let used = &data[offsets[0] as usize..offsets[rows] as usize];
                max_bytes += used.len();
                match encoding {
                    Encoding::Row => FastValues::RowString(offsets, data),
                    Encoding::Key if needs_escapes(used) => return None,
                    Encoding::Key => FastValues::KeyString(offsets, data),
                }
            }
            _ => return None,
        };
        let mask = if order.descending { u64::MAX } else { 0 };
        Some(Self { values, nulls: column.nulls, null_byte: null_byte(order), mask, max_bytes })
    }

    /// Writes a row's value at `at`, and returns where it ends.
    #[inline(always)]
    fn write(&self, row: usize, out: &mut [u8], at: usize) -> usize {
        if self.nulls.is_some_and(|nulls| nulls.is_null(row)) {
            out[at] = self.null_byte;
            return at + 1;
        }
        match self.values {
            FastValues::Int32(values) => write_integer(values[row].into(), self.mask, out, at),
            FastValues::Int64(values) => write_integer(values[row], self.mask, out, at),
            FastValues::RowString(offsets, data) => {
                let span = span(offsets, row);
                let at = write_integer(span.len() as i64, 0, out, at);
                copy(&data[span.start..], span.len(), out, at)
            }
            FastValues::KeyString(offsets, data) => {
                let span = span(offsets, row);
                out[at] = PRESENT;
                let end = copy(&data[span.start..], span.len(), out, at + 1);
                out[end] = END;
                end + 1
            }
        }
    }
}

pub(crate) fn write_all(columns: &[FastColumn<'_>], rows: usize, out: &mut Rows) {
    let max_bytes = columns.iter().map(|column| column.max_bytes).sum::<usize>() + SHORT_BYTES;
    out.fill(rows, max_bytes, |row, out, at| {
        columns.iter().fold(at, |at, column| column.write(row, out, at))
    });
}

#[inline(always)]
fn write_integer(value: i64, mask: u64, out: &mut [u8], at: usize) -> usize {
    let (marker, body, length) = integer::parts(value);
    let out = &mut out[at..at + integer::MAX_BYTES];
    out[0] = marker ^ mask as u8;
    out[1..].copy_from_slice(&(body ^ mask).to_be_bytes());
    at + 1 + length
}

#[inline(always)]
fn copy(source: &[u8], length: usize, out: &mut [u8], at: usize) -> usize {
    match source.first_chunk::<SHORT_BYTES>() {
        Some(block) if length <= SHORT_BYTES => out[at..at + SHORT_BYTES].copy_from_slice(block),
        _ => out[at..at + length].copy_from_slice(&source[..length]),
    }
    at + length
}
