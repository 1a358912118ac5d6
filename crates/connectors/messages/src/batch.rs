//! Messages of one partition, as a chunk: their values are its data, and the rest its context.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;
use noetl_connect::Chunk;
use noetl_core::{Error, Result};
use noetl_pb::Column;
use prost::Message as _;

const FULL_BYTES: usize = 512 << 10;
const FULL_MESSAGES: usize = 4096;
/// A row's position has its partition in the bits above its offset.
const OFFSET_BITS: u32 = 48;

#[derive(Clone, Copy, Debug, Default)]
pub struct Message<'a> {
    pub offset: u64,
    pub time_micros: Option<i64>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub subject: Option<&'a [u8]>,
    /// A JSON object.
    pub headers: Option<&'a [u8]>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Schema {
    /// Avro's JSON, or a set of Protobuf's file descriptors with the main file last.
    #[prost(bytes = "bytes", tag = "1")]
    pub definition: Bytes,
    /// Why there is none.
    #[prost(string, tag = "2")]
    pub problem: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Context {
    /// The stream and its partition, for errors.
    #[prost(string, tag = "1")]
    pub place: String,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    #[prost(uint64, repeated, tag = "3")]
    offsets: Vec<u64>,
    /// `i64::MIN` for none.
    #[prost(sfixed64, repeated, tag = "4")]
    times: Vec<i64>,
    /// Four for each message: of its value, key, subject and headers. 0 is none, and else one too many.
    #[prost(uint32, repeated, tag = "5")]
    lengths: Vec<u32>,
    /// The keys, subjects and headers.
    #[prost(bytes = "vec", tag = "6")]
    details: Vec<u8>,
    /// By the registry's id. That of a file is 0.
    #[prost(btree_map = "uint32, message", tag = "7")]
    pub schemas: BTreeMap<u32, Schema>,
    /// For formats that name no fields: the source's columns.
    #[prost(message, repeated, tag = "8")]
    pub columns: Vec<Column>,
}

impl Context {
    pub(crate) fn of(chunk: &Chunk) -> Result<Self> {
        Self::decode(&chunk.context[..]).map_err(|error| Error::corrupt(error).context("a chunk"))
    }

    pub(crate) fn position(&self, offset: u64) -> i64 {
        (u64::from(self.partition) << OFFSET_BITS | offset) as i64
    }

    pub(crate) fn messages<'a>(
        &'a self,
        mut values: &'a [u8],
    ) -> impl Iterator<Item = Message<'a>> {
        let mut details = &self.details[..];
        let take =
            |from: &mut &'a [u8], length: u32| from.split_off(..length.checked_sub(1)? as usize);
        let each = self.offsets.iter().zip(&self.times).zip(self.lengths.chunks_exact(4));
        each.map(move |((offset, time), lengths)| Message {
            offset: *offset,
            time_micros: Some(*time).filter(|time| *time != i64::MIN),
            value: take(&mut values, lengths[0]),
            key: take(&mut details, lengths[1]),
            subject: take(&mut details, lengths[2]),
            headers: take(&mut details, lengths[3]),
        })
    }
}

/// The place of a slice in the text that it is part of.
pub(crate) fn range_in(text: &[u8], part: &[u8]) -> Range<usize> {
    let start = part.as_ptr().addr() - text.as_ptr().addr();
    start..start + part.len()
}

#[derive(Default)]
pub struct Batch {
    pub(crate) values: Vec<u8>,
    pub(crate) context: Context,
}

impl Batch {
    /// `place` names the stream and the partition in errors.
    pub fn new(place: String, partition: u32) -> Self {
        Self { values: Vec::new(), context: Context { place, partition, ..Context::default() } }
    }

    pub fn push(&mut self, message: Message<'_>) {
        let Context { offsets, times, lengths, details, .. } = &mut self.context;
        offsets.push(message.offset);
        times.push(message.time_micros.unwrap_or(i64::MIN));
        let mut add = |part: Option<&[u8]>, to: &mut Vec<u8>| {
            lengths.push(part.map_or(0, |part| part.len() as u32 + 1));
            to.extend_from_slice(part.unwrap_or_default());
        };
        add(message.value, &mut self.values);
        for part in [message.key, message.subject, message.headers] {
            add(part, details);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.context.offsets.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.values.len() + self.context.details.len() >= FULL_BYTES
            || self.context.offsets.len() >= FULL_MESSAGES
    }

    /// For a format that needs no [`Schemas`](crate::Schemas). `None` if it has no message.
    pub fn into_chunk(self) -> Option<Chunk> {
        let position = self.context.position(*self.context.offsets.first()?);
        Some(Chunk {
            data: self.values.into(),
            context: self.context.encode_to_vec().into(),
            position,
        })
    }
}
