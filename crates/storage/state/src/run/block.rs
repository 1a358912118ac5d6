//! A block holds entries in key order. Each is the key's length, the value's length (-1 for a
//! tombstone), the key and the value.

use bytes::Bytes;
use noetl_codec::integer;
use noetl_core::{Error, Result};

use crate::Entry;

#[inline]
pub(super) fn put_entry((key, value): Entry<'_>, out: &mut Vec<u8>) {
    integer::put(key.len() as i64, out);
    integer::put(value.map_or(-1, |value| value.len() as i64), out);
    out.extend_from_slice(key);
    out.extend_from_slice(value.unwrap_or_default());
}

/// Offsets in the block: of an entry's key, of its value, and of its end, which is 0 for a
/// tombstone.
#[derive(Clone, Copy)]
struct EntrySpan {
    key: u32,
    value: u32,
    end: u32,
}

pub(crate) struct Block {
    bytes: Bytes,
    spans: Vec<EntrySpan>,
}

impl Block {
    pub(super) fn parse(bytes: Bytes) -> Result<Self> {
        let spans =
            spans(&bytes).ok_or_else(|| Error::corrupt("a block's entries are cut short"))?;
        Ok(Self { bytes, spans })
    }

    pub(crate) fn len(&self) -> usize {
        self.spans.len()
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.bytes.len() + self.spans.capacity() * size_of::<EntrySpan>()
    }

    #[inline]
    pub(crate) fn entry(&self, index: usize) -> Entry<'_> {
        let span = self.spans[index];
        let value = (span.end > 0).then(|| &self.bytes[span.value as usize..span.end as usize]);
        (self.key(span), value)
    }

    /// The index of the first entry whose key is at least `key`.
    pub(crate) fn seek(&self, key: &[u8]) -> usize {
        self.spans.partition_point(|span| self.key(*span) < key)
    }

    pub(crate) fn position(&self, key: &[u8]) -> Option<usize> {
        let index = self.seek(key);
        self.spans.get(index).is_some_and(|span| self.key(*span) == key).then_some(index)
    }

    pub(crate) fn find(&self, key: &[u8]) -> Option<Entry<'_>> {
        self.position(key).map(|index| self.entry(index))
    }

    #[inline]
    fn key(&self, span: EntrySpan) -> &[u8] {
        &self.bytes[span.key as usize..span.value as usize]
    }
}

fn spans(bytes: &[u8]) -> Option<Vec<EntrySpan>> {
    let mut spans = Vec::new();
    let mut rest = bytes;
    let at = |rest: &[u8]| (bytes.len() - rest.len()) as u32;
    while !rest.is_empty() {
        let (key_length, value_length) = (integer::take(&mut rest)?, integer::take(&mut rest)?);
        let key = at(rest);
        rest = rest.get(key_length.try_into().ok()?..)?;
        let value = at(rest);
        rest = rest.get(value_length.max(0) as usize..)?;
        spans.push(EntrySpan { key, value, end: if value_length < 0 { 0 } else { at(rest) } });
    }
    Some(spans)
}
