//! The partitions that one actor reads, and what is stored of each.
//!
//! A partition belongs to a vnode, and is stored under it, so it moves between workers as the vnode does.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use noetl_connect::Start;
use noetl_core::{Epoch, Result, Vnode, now_micros};
use noetl_state::WriteBatch;
use noetl_stream::OperatorContext;
use prost::Message;

use crate::chunks;

/// It has a row once a message has been read, which is what makes the source irreplaceable.
const HAS_READ_SLOT: u8 = 0;
/// Under `vnode | partition`, a [`Stored`]. Under a vnode alone, how many partitions there were at first.
const PARTITIONS_SLOT: u8 = 1;

#[derive(Clone, PartialEq, Message)]
pub(super) struct Stored {
    #[prost(bytes = "bytes", optional, tag = "1")]
    pub offset: Option<Bytes>,
    /// The last read in which it caught up.
    #[prost(uint64, tag = "2")]
    pub finished_read: u64,
    /// The latest event time of its messages.
    #[prost(int64, optional, tag = "3")]
    pub event_time: Option<i64>,
    /// When its last message was read.
    #[prost(int64, optional, tag = "4")]
    pub active_micros: Option<i64>,
}

#[derive(Default)]
pub(super) struct Partition {
    pub stored: Stored,
    saved: Stored,
    /// Since it was last opened.
    pub has_caught_up: bool,
}

pub(super) struct Partitions {
    context: OperatorContext,
    pub own: BTreeMap<u32, Partition>,
    /// By vnode, how many the source had when it was first listed.
    first_counts: BTreeMap<Vnode, u32>,
    unsaved: WriteBatch,
}

/// Reversing its bits spreads any number of partitions evenly over ranges of vnodes.
fn vnode_of(context: &OperatorContext, partition: u32) -> Vnode {
    let count = if context.node.single { 1 } else { u64::from(context.vnode_count) };
    ((u64::from(partition.reverse_bits()) * count) >> u32::BITS) as Vnode
}

fn key(context: &OperatorContext, partition: u32) -> Vec<u8> {
    [&vnode_of(context, partition).to_be_bytes()[..], &partition.to_be_bytes()].concat()
}

impl Partitions {
    pub(super) fn new(context: &OperatorContext) -> Self {
        let (own, first_counts, unsaved) = Default::default();
        Self { context: context.clone(), own, first_counts, unsaved }
    }

    pub(super) async fn load(&mut self) -> Result<()> {
        let mut cursor = self.context.table(PARTITIONS_SLOT).scan(&[], None);
        while let Some(entries) = cursor.next(1024).await? {
            for (key, value) in entries.keys.iter().zip(entries.values.iter()) {
                let Some((vnode, partition)) = key.split_first_chunk() else { continue };
                let (vnode, value) = (Vnode::from_be_bytes(*vnode), Bytes::copy_from_slice(value));
                if self.context.vnodes.binary_search(&vnode).is_err() {
                    continue;
                }
                match partition.try_into().map(u32::from_be_bytes) {
                    Ok(partition) => {
                        let saved: Stored = chunks::stored(value)?;
                        let stored = saved.clone();
                        self.own
                            .insert(partition, Partition { stored, saved, has_caught_up: false });
                    }
                    Err(_) => _ = self.first_counts.insert(vnode, chunks::stored(value)?),
                }
            }
        }
        Ok(())
    }

    /// Takes its share of the partitions that the source now has, and says whether any is new.
    pub(super) fn extend_to(&mut self, count: u32) -> bool {
        for vnode in self.context.vnodes.iter() {
            self.first_counts.entry(*vnode).or_insert_with(|| {
                self.unsaved.put(&vnode.to_be_bytes(), &count.encode_to_vec());
                count
            });
        }
        let known = self.own.len();
        for partition in 0..count {
            if self.first_counts.contains_key(&vnode_of(&self.context, partition)) {
                self.own.entry(partition).or_default();
            }
        }
        self.own.len() > known
    }

    pub(super) fn start_of(&self, partition: u32) -> Start {
        let first_count = self.first_counts.get(&vnode_of(&self.context, partition));
        match self.own.get(&partition).and_then(|own| own.stored.offset.clone()) {
            Some(offset) => Start::After(offset),
            None if first_count.is_some_and(|count| partition >= *count) => Start::Beginning,
            None => Start::Configured,
        }
    }

    /// The least event time of those that are not idle. One with no message yet counts as active
    /// at `opened_micros`, if that is given.
    pub(super) fn slowest_time(&self, idle: Duration, opened_micros: Option<i64>) -> i64 {
        let idle_before = now_micros().saturating_sub_unsigned(idle.as_micros() as u64);
        let holds_back = |own: &&Partition| {
            !own.has_caught_up || own.stored.active_micros.max(opened_micros) > Some(idle_before)
        };
        let times = self.own.values().filter(holds_back).map(|own| own.stored.event_time);
        times.min().map_or(i64::MAX, |time| time.unwrap_or(i64::MIN))
    }

    /// Returns the offsets that have moved.
    pub(super) fn save(&mut self, epoch: Epoch) -> Vec<(u32, Bytes)> {
        let (mut moved, mut first_reads) = (Vec::new(), WriteBatch::default());
        for (number, Partition { stored, saved, .. }) in &mut self.own {
            if stored == saved {
                continue;
            }
            let key = key(&self.context, *number);
            self.unsaved.put(&key, &stored.encode_to_vec());
            if saved.active_micros.is_none() && stored.active_micros.is_some() {
                first_reads.put(&key, &[1]);
            }
            let offset = stored.offset.clone().filter(|_| stored.offset != saved.offset);
            moved.extend(offset.map(|offset| (*number, offset)));
            saved.clone_from(stored);
        }
        self.context.table(HAS_READ_SLOT).write(epoch, first_reads);
        self.context.table(PARTITIONS_SLOT).write(epoch, std::mem::take(&mut self.unsaved));
        moved
    }
}
