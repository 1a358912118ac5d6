//! How far a Read has got, as its state table stores it.

use std::collections::BTreeMap;

use bytes::Bytes;
use noetl_connect::Split;
use prost::Message;

use crate::splits::Offsets;

pub(crate) const CHECKPOINT_SLOT: u8 = 0;
pub(crate) const CHECKPOINT_KEY: &[u8] = &[0, 0];

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Checkpoint {
    #[prost(uint64, tag = "1")]
    pub read: u64,
    #[prost(uint64, tag = "2")]
    pub execution: u64,
    /// Counts the execution's reads from 0.
    #[prost(uint32, tag = "3")]
    pub pass: u32,
    /// The offset of the split whose id is empty, which is all that most sources have.
    #[prost(bytes = "bytes", optional, tag = "4")]
    pub default_offset: Option<Bytes>,
    /// How many chunks of this read have been recorded.
    #[prost(uint64, tag = "5")]
    pub recorded: u64,
    /// How many of the recorded chunks a spooled read has emitted.
    #[prost(uint64, tag = "6")]
    pub emitted: u64,
    /// The source has given all that this read will bring.
    #[prost(bool, tag = "7")]
    pub fetched: bool,
    /// The highest `incremental` value of the reads that have been emitted whole.
    #[prost(string, optional, tag = "8")]
    pub cursor: Option<String>,
    /// The highest `incremental` value so far, the current read's included.
    #[prost(string, optional, tag = "9")]
    pub highest: Option<String>,
    /// This read, or the unfinished `incremental` one whose cursor it starts from.
    #[prost(uint64, tag = "10")]
    pub first_try: u64,
    /// The offsets of the other splits, by id.
    #[prost(btree_map = "string, bytes", tag = "11")]
    pub named_offsets: BTreeMap<String, Vec<u8>>,
    /// For a capture: the tables whose first copy is whole.
    #[prost(uint64, repeated, tag = "12")]
    pub whole: Vec<u64>,
    /// Those of them that have later transactions than others.
    #[prost(uint64, repeated, tag = "13")]
    pub ahead: Vec<u64>,
    /// If not 0: the earlier read that this one only adds to.
    #[prost(uint64, tag = "14")]
    pub continued_read: u64,
}

impl Checkpoint {
    pub(crate) fn offsets(&self) -> Offsets {
        let named = self.named_offsets.iter().map(|(id, at)| (id.clone(), at.clone().into()));
        named.chain(self.default_offset.clone().map(|at| (String::new(), at))).collect()
    }

    pub(crate) fn set_offset(&mut self, split: Split, offset: Bytes) {
        if split.id.is_empty() {
            self.default_offset = Some(offset);
        } else {
            self.named_offsets.insert(split.id, offset.into());
        }
    }
}
