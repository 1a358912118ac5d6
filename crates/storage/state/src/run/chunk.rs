//! A *chunk* is one column of a section's rows, as an Arrow IPC batch.
//!
//! Numbers, dates and times are stored as their distance from the least, in as few bytes as hold
//! it. Text with few different values is stored as a dictionary.

use std::{
    ops::{Range, RangeInclusive},
    sync::Arc,
};

use arrow::{
    array::{Array, ArrayRef, ArrowPrimitiveType, AsArray, Int64Array, RecordBatch},
    compute::{cast, max, min, take},
    datatypes::{
        DataType, Date32Type, Decimal128Type, Int16Type, Int32Type, Int64Type,
        Time64MicrosecondType, TimestampMicrosecondType, UInt8Type, UInt16Type, UInt32Type,
        UInt64Type,
    },
};
use bytes::Bytes;
use noetl_core::{Error, Result};
use noetl_types::ipc;

/// The values as integers that sort as they do, if their type has such and all fit 64 bits.
pub fn as_integers(array: &dyn Array) -> Option<Int64Array> {
    fn widen<T: ArrowPrimitiveType<Native: Into<i64>>>(array: &dyn Array) -> Option<Int64Array> {
        Some(array.as_primitive_opt::<T>()?.unary(Into::into))
    }
    match array.data_type() {
        DataType::Int16 => widen::<Int16Type>(array),
        DataType::Int32 => widen::<Int32Type>(array),
        DataType::Int64 => widen::<Int64Type>(array),
        DataType::Date32 => widen::<Date32Type>(array),
        DataType::Time64(_) => widen::<Time64MicrosecondType>(array),
        DataType::Timestamp(..) => widen::<TimestampMicrosecondType>(array),
        DataType::Decimal128(..) => {
            array.as_primitive::<Decimal128Type>().try_unary(i64::try_from).ok()
        }
        _ => None,
    }
}

/// A chunk's bytes, and the range of its values where they are stored as integers.
pub(super) fn encode(array: &ArrayRef) -> Result<(Bytes, Option<RangeInclusive<i64>>)> {
    let integers = as_integers(array).and_then(|all| Some((min(&all)?..=max(&all)?, all)));
    let stored: ArrayRef = match &integers {
        Some((range, all)) => {
            let distance = |value: i64| value.wrapping_sub(*range.start()) as u64;
            match distance(*range.end()).checked_ilog2().unwrap_or(0) {
                0..8 => Arc::new(all.unary::<_, UInt8Type>(|value| distance(value) as u8)),
                8..16 => Arc::new(all.unary::<_, UInt16Type>(|value| distance(value) as u16)),
                16..32 => Arc::new(all.unary::<_, UInt32Type>(|value| distance(value) as u32)),
                _ => Arc::new(all.unary::<_, UInt64Type>(distance)),
            }
        }
        None if *array.data_type() == DataType::Utf8 => {
            // The cast fails at the first value that the keys cannot number.
            let dictionary = DataType::Dictionary(DataType::UInt8.into(), DataType::Utf8.into());
            cast(array, &dictionary).unwrap_or_else(|_| array.clone())
        }
        None => array.clone(),
    };
    let bytes = ipc::encode(&RecordBatch::try_from_iter_with_nullable([("", stored, true)])?)?;
    Ok((bytes, integers.map(|(range, _)| range)))
}

/// A chunk in memory, still in its small form.
#[derive(Clone)]
pub(crate) struct Chunk {
    stored: ArrayRef,
    pub(crate) memory_bytes: usize,
}

impl Chunk {
    pub(super) fn parse(payload: Bytes) -> Result<Self> {
        let memory_bytes = payload.len();
        let stored = ipc::decode(payload)?.columns().first().cloned().ok_or_else(mismatch)?;
        Ok(Self { stored, memory_bytes })
    }

    /// `None` if it has fewer rows.
    pub(crate) fn slice(&self, rows: Range<usize>) -> Option<Self> {
        let stored =
            (rows.end <= self.stored.len()).then(|| self.stored.slice(rows.start, rows.len()))?;
        Some(Self { stored, ..*self })
    }

    /// The column. `least` is the start of the range that [`encode`] gave.
    pub(crate) fn values(&self, least: i64, of: &DataType) -> Result<ArrayRef> {
        let values = match self.stored.data_type() {
            DataType::UInt8 => self.restore::<UInt8Type>(least, of)?,
            DataType::UInt16 => self.restore::<UInt16Type>(least, of)?,
            DataType::UInt32 => self.restore::<UInt32Type>(least, of)?,
            DataType::UInt64 => self.restore::<UInt64Type>(least, of)?,
            _ => match self.stored.as_any_dictionary_opt() {
                Some(dictionary) => take(dictionary.values(), dictionary.keys(), None)?,
                None => self.stored.clone(),
            },
        };
        if values.data_type() == of { Ok(values) } else { Err(mismatch()) }
    }

    fn restore<S: ArrowPrimitiveType<Native: Into<u64>>>(
        &self,
        least: i64,
        of: &DataType,
    ) -> Result<ArrayRef> {
        let distances = self.stored.as_primitive::<S>();
        macro_rules! restored {
            ($type:ty) => {{
                let value = |distance: S::Native| least.wrapping_add_unsigned(distance.into()) as _;
                Arc::new(distances.unary::<_, $type>(value).with_data_type(of.clone()))
            }};
        }
        Ok(match of {
            DataType::Int16 => restored!(Int16Type),
            DataType::Int32 => restored!(Int32Type),
            DataType::Int64 => restored!(Int64Type),
            DataType::Date32 => restored!(Date32Type),
            DataType::Time64(_) => restored!(Time64MicrosecondType),
            DataType::Timestamp(..) => restored!(TimestampMicrosecondType),
            DataType::Decimal128(..) => restored!(Decimal128Type),
            _ => return Err(mismatch()),
        })
    }
}

fn mismatch() -> Error {
    Error::corrupt("a stored column does not match its type")
}
