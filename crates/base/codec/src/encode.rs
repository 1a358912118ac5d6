//! Writes values. Each starts with a byte that is `00` or `FF` only for NULL.

use arrow::{array::ArrayRef, compute::SortOptions, datatypes::i256};
use noetl_core::{Error, Result};
use noetl_types::Type;

use crate::{
    Encoding, Rows,
    column::{ColumnView, ValueBuffers, canonical_bits, interval_nanos, span},
    fast_path::{self, FastColumn},
    integer,
};

pub(crate) const NULL_FIRST: u8 = 0x00;
pub(crate) const NULL_LAST: u8 = 0xFF;
/// Starts a value that is not written as an integer.
pub(crate) const PRESENT: u8 = 0x01;
/// Ends an array, and a string in a key.
pub(crate) const END: u8 = 0x00;
/// In a key's string, `00` is written `01 01` and `01` is written `01 02`.
pub(crate) const ESCAPE: u8 = 0x01;
pub(crate) const SIGN: u64 = 1 << 63;

/// A batch of columns, ready to be written row by row.
pub struct Encoder<'a> {
    encoding: Encoding,
    columns: Vec<(ColumnView<'a>, SortOptions)>,
}

impl<'a> Encoder<'a> {
    pub(crate) fn new(
        encoding: Encoding,
        types: &[Type],
        orders: &[SortOptions],
        arrays: &'a [ArrayRef],
    ) -> Result<Self> {
        let fits = |(of, array): (&Type, &ArrayRef)| of.arrow().equals_datatype(array.data_type());
        if types.len() != arrays.len() || !types.iter().zip(arrays).all(fits) {
            let found: Vec<_> = arrays.iter().map(|array| array.data_type()).collect();
            return Err(Error::internal(format!("cannot store {found:?} as {types:?}")));
        }
        let columns = arrays.iter().zip(orders).map(|(a, order)| Ok((ColumnView::new(a)?, *order)));
        Ok(Self { encoding, columns: columns.collect::<Result<_>>()? })
    }

    /// Appends one row.
    #[inline]
    pub fn write(&self, row: usize, out: &mut Vec<u8>) {
        for (column, order) in &self.columns {
            if column.is_null(row) {
                out.push(null_byte(*order));
                continue;
            }
            let start = out.len();
            put_value(column, self.encoding, row, out);
            if order.descending {
                out[start..].iter_mut().for_each(|byte| *byte = !*byte);
            }
        }
    }

    pub(crate) fn write_all(&self, rows: usize, out: &mut Rows) {
        let fast =
            self.columns.iter().map(|(of, order)| FastColumn::of(of, *order, self.encoding, rows));
        if let Some(columns) = fast.collect::<Option<Vec<_>>>() {
            return fast_path::write_all(&columns, rows, out);
        }
        out.clear();
        (0..rows).for_each(|row| out.push_with(|bytes| self.write(row, bytes)));
    }
}

#[inline(always)]
pub(crate) fn null_byte(order: SortOptions) -> u8 {
    if order.nulls_first { NULL_FIRST } else { NULL_LAST }
}

#[inline(always)]
pub(crate) fn needs_escapes(bytes: &[u8]) -> bool {
    bytes.iter().fold(u8::MAX, |least, byte| least.min(*byte)) <= ESCAPE
}

#[inline(always)]
fn put_value(column: &ColumnView<'_>, encoding: Encoding, row: usize, out: &mut Vec<u8>) {
    match &column.values {
        ValueBuffers::Bool(values) => integer::put(values.value(row).into(), out),
        ValueBuffers::Int16(values) => integer::put(values[row].into(), out),
        ValueBuffers::Int32(values) => integer::put(values[row].into(), out),
        ValueBuffers::Int64(values) => integer::put(values[row], out),
        ValueBuffers::Int128(values) => match i64::try_from(values[row]) {
            Ok(narrow) => integer::put(narrow, out),
            Err(_) => integer::put_wide(i256::from_i128(values[row]), out),
        },
        ValueBuffers::Int256(values) => integer::put_wide(values[row], out),
        ValueBuffers::Float32(values) if encoding == Encoding::Row => {
            put_fixed(values[row].to_be_bytes(), out)
        }
        ValueBuffers::Float64(values) if encoding == Encoding::Row => {
            put_fixed(values[row].to_be_bytes(), out)
        }
        ValueBuffers::Float32(values) => put_float_key(values[row].into(), out),
        ValueBuffers::Float64(values) => put_float_key(values[row], out),
        ValueBuffers::Interval(values) if encoding == Encoding::Key => {
            integer::put_wide(i256::from_i128(interval_nanos(values[row])), out);
        }
        ValueBuffers::Interval(values) => {
            let interval = values[row];
            for part in [interval.months.into(), interval.days.into(), interval.nanoseconds] {
                integer::put(part, out);
            }
        }
        ValueBuffers::Uuid(values) => put_fixed(values[row], out),
        ValueBuffers::Bytes(offsets, data) => put_bytes(&data[span(offsets, row)], encoding, out),
        ValueBuffers::LargeBytes(offsets, data) => {
            put_bytes(&data[span(offsets, row)], encoding, out)
        }
        ValueBuffers::List(offsets, elements) => {
            put_list(elements, span(offsets, row), encoding, out)
        }
    }
}

#[inline(always)]
fn put_fixed<const N: usize>(bytes: [u8; N], out: &mut Vec<u8>) {
    out.push(PRESENT);
    out.extend_from_slice(&bytes);
}

fn put_float_key(value: f64, out: &mut Vec<u8>) {
    let bits = canonical_bits(value);
    put_fixed(if bits & SIGN == 0 { bits | SIGN } else { !bits }.to_be_bytes(), out);
}

#[inline(always)]
fn put_bytes(bytes: &[u8], encoding: Encoding, out: &mut Vec<u8>) {
    if encoding == Encoding::Row {
        integer::put(bytes.len() as i64, out);
        return out.extend_from_slice(bytes);
    }
    out.push(PRESENT);
    if needs_escapes(bytes) {
        for &byte in bytes {
            if byte > ESCAPE { out.push(byte) } else { out.extend([ESCAPE, byte + 1]) }
        }
    } else {
        out.extend_from_slice(bytes);
    }
    out.push(END);
}

fn put_list(
    elements: &ColumnView<'_>,
    rows: std::ops::Range<usize>,
    encoding: Encoding,
    out: &mut Vec<u8>,
) {
    out.push(PRESENT);
    for row in rows {
        if elements.is_null(row) {
            out.push(NULL_LAST);
        } else {
            put_value(elements, encoding, row, out);
        }
    }
    out.push(END);
}
