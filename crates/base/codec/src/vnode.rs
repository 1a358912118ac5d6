//! The hash that gives a row its vnode.
//!
//! Each value is one 64-bit word. The hash starts at 0, and takes in each column's word with
//! [`mix`]. Its high 32 bits, modulo the vnode count, are the vnode.

use arrow::{array::ArrayRef, datatypes::i256};
use noetl_core::{Result, Vnode};
use xxhash_rust::xxh3::xxh3_64;

use crate::column::{ColumnView, ValueBuffers, canonical_bits, interval_nanos, span};

const NULL_WORD: u64 = 0x6E75_6C6C_6E75_6C6C;

/// A 64-bit hash of each row, which is equal for rows that SQL calls equal.
pub fn hashes(columns: &[ArrayRef], rows: usize) -> Result<Vec<u64>> {
    let mut hashes = vec![0; rows];
    for array in columns {
        let column = ColumnView::new(array)?;
        if let (ValueBuffers::Int64(values), None) = (&column.values, column.nulls) {
            hashes.iter_mut().zip(*values).for_each(|(h, value)| *h = mix(*h, *value as u64));
        } else {
            hashes.iter_mut().enumerate().for_each(|(row, h)| *h = mix(*h, word(&column, row)));
        }
    }
    Ok(hashes)
}

/// Replaces `out` with each row's vnode. With no columns, every row is in vnode 0.
pub fn vnodes(
    columns: &[ArrayRef],
    rows: usize,
    vnode_count: u16,
    out: &mut Vec<Vnode>,
) -> Result<()> {
    let hashes = hashes(columns, rows)?;
    let count = u32::from(vnode_count.max(1));
    let high = hashes.iter().map(|hash| (hash >> 32) as u32);
    out.clear();
    if count.is_power_of_two() {
        out.extend(high.map(|hash| (hash & (count - 1)) as Vnode));
    } else {
        out.extend(high.map(|hash| (hash % count) as Vnode));
    }
    Ok(())
}

/// One step of SplitMix64, from the state `hash ^ word`.
#[inline(always)]
fn mix(hash: u64, word: u64) -> u64 {
    let mixed = (hash ^ word).wrapping_add(0x9E37_79B9_7F4A_7C15);
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ (mixed >> 31)
}

#[inline(always)]
fn word(column: &ColumnView<'_>, row: usize) -> u64 {
    if column.is_null(row) {
        return NULL_WORD;
    }
    match &column.values {
        ValueBuffers::Bool(values) => values.value(row).into(),
        ValueBuffers::Int16(values) => values[row] as u64,
        ValueBuffers::Int32(values) => values[row] as u64,
        ValueBuffers::Int64(values) => values[row] as u64,
        ValueBuffers::Int128(values) => wide_word(i256::from_i128(values[row])),
        ValueBuffers::Int256(values) => wide_word(values[row]),
        ValueBuffers::Float32(values) => canonical_bits(values[row].into()),
        ValueBuffers::Float64(values) => canonical_bits(values[row]),
        ValueBuffers::Interval(values) => wide_word(i256::from_i128(interval_nanos(values[row]))),
        ValueBuffers::Uuid(values) => xxh3_64(&values[row]),
        ValueBuffers::Bytes(offsets, data) => xxh3_64(&data[span(offsets, row)]),
        ValueBuffers::LargeBytes(offsets, data) => xxh3_64(&data[span(offsets, row)]),
        ValueBuffers::List(offsets, elements) => list_word(elements, span(offsets, row)),
    }
}

fn wide_word(value: i256) -> u64 {
    match value.to_i128().and_then(|value| i64::try_from(value).ok()) {
        Some(narrow) => narrow as u64,
        None => xxh3_64(&value.to_le_bytes()),
    }
}

fn list_word(elements: &ColumnView<'_>, rows: std::ops::Range<usize>) -> u64 {
    rows.fold(0, |hash, row| mix(hash, word(elements, row)))
}
