//! What a ForEach remembers of one parent, and when that parent is due for a read.

use bytes::Bytes;
use prost::Message;

/// A parent row in the row encoding, with its multiplicity.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Counted {
    #[prost(bytes = "bytes", tag = "1")]
    pub(super) row: Bytes,
    #[prost(int64, tag = "2")]
    pub(super) count: i64,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Parent {
    /// At most one at a barrier. Between barriers a new row may come before the old one goes.
    #[prost(message, repeated, tag = "1")]
    rows: Vec<Counted>,
    /// The row that its stored chunks were emitted with.
    #[prost(message, optional, tag = "2")]
    pub(super) emitted: Option<Counted>,
    /// The last attempt: the read that it was part of, and the row that it was for.
    #[prost(uint64, tag = "3")]
    tried_in: u64,
    #[prost(message, optional, tag = "4")]
    tried: Option<Counted>,
    /// The read during which its row last came; 0 if there was none.
    #[prost(uint64, tag = "5")]
    arrived_in: u64,
    /// The highest `incremental` value of its reads.
    #[prost(string, optional, tag = "6")]
    pub(super) cursor: Option<String>,
    /// Its last attempt failed, and no arrival can be counted on to bring the next.
    #[prost(bool, tag = "7")]
    pub(super) awaits_retry: bool,
    /// How many `incremental` reads are stored, each in a segment of its own after segment 0.
    #[prost(uint32, tag = "8")]
    pub(super) segments: u32,
    /// Where the rows of the next such read start, or 0 if segment 0 has to tell.
    #[prost(int64, tag = "9")]
    pub(super) next_position: i64,
    /// A hash of the last such read's records.
    #[prost(fixed64, tag = "10")]
    pub(super) last_records: u64,
}

impl Parent {
    pub(super) fn add(&mut self, row: &[u8], weight: i64, read: u64) {
        match self.rows.iter_mut().find(|held| held.row == row) {
            Some(held) => held.count += weight,
            None => self.rows.push(Counted { row: Bytes::copy_from_slice(row), count: weight }),
        }
        self.rows.retain(|held| held.count != 0);
        if weight > 0 {
            self.arrived_in = read;
        }
    }

    pub(super) fn current(&self) -> Option<&Counted> {
        self.rows.iter().rfind(|held| held.count > 0)
    }

    pub(super) fn is_due(&self, read: u64, draining: bool) -> bool {
        let done = self.tried_in == read && self.tried.as_ref() == self.current();
        let wanted = !draining || self.awaits_retry || self.is_in_pass(read);
        read != 0 && self.current().is_some() && !done && wanted
    }

    pub(super) fn is_in_pass(&self, read: u64) -> bool {
        self.arrived_in == read || (self.arrived_in == 0 && self.tried.is_none())
    }

    pub(super) fn mark_tried(&mut self, read: u64) {
        self.tried_in = read;
        self.tried = self.current().cloned();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draining_parent_is_due_only_in_a_pass_that_brings_it() {
        let mut parent = Parent::default();
        parent.add(b"a", 1, 5);
        assert!(parent.is_due(5, true));
        parent.mark_tried(5);
        assert!(!parent.is_due(5, true) && !parent.is_due(6, true) && parent.is_due(6, false));
        parent.add(b"a", -1, 6);
        parent.add(b"a", 1, 6);
        assert!(parent.is_due(6, true));
    }

    #[test]
    fn a_changed_row_is_due_again_whichever_half_comes_first() {
        for halves in [[(b"a", -1), (b"b", 1)], [(b"b", 1), (b"a", -1)]] {
            let mut parent = Parent::default();
            parent.add(b"a", 1, 5);
            parent.mark_tried(5);
            halves.iter().for_each(|(row, weight)| parent.add(*row, *weight, 5));
            assert_eq!(parent.current().unwrap().row, &b"b"[..]);
            assert!(parent.is_due(5, false));
        }
    }
}
