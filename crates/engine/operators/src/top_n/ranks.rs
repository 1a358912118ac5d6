//! Works out how deltas change the rows within a range of ranks, by walking a partition's old and
//! new order side by side. It skips pages whose output cannot change, and stops once no later row's
//! can. *Peers* are rows with equal sort keys.

use std::ops::Range;

use crate::state::{Bag, DeltaSlice, Position, order_of};

#[derive(Clone, Copy)]
pub(super) struct RankRange {
    pub(super) offset: i64,
    /// The last rank in the output: offset + limit.
    pub(super) end: i64,
    with_ties: bool,
    pub(super) emit_rank: bool,
}

#[derive(Default)]
pub(super) struct Difference<'a> {
    /// Entries, each with its rank if that is emitted, and a weight.
    pub(super) output: Vec<(&'a [u8], Option<i64>, i64)>,
    /// With `trim`: the deltas to store so that the partition keeps no entry past the last rank.
    pub(super) trimmed: Vec<(&'a [u8], i64)>,
}

/// A value in the old order and in the new.
type OldAndNew<T> = [T; 2];

impl RankRange {
    pub(super) fn new(plan: &noetl_pb::TopN) -> Self {
        let signed = |value: u64| i64::try_from(value).unwrap_or(i64::MAX);
        let end = plan.limit.map_or(i64::MAX, |limit| signed(plan.offset.saturating_add(limit)));
        Self {
            offset: signed(plan.offset),
            end,
            with_ties: plan.with_ties,
            emit_rank: plan.emit_rank,
        }
    }

    /// Fills in `difference`. Returns `None` if more of the bag must be loaded first.
    pub(super) fn difference<'a>(
        &self,
        bag: &'a Bag,
        mut deltas: DeltaSlice<'a>,
        trim: bool,
        difference: &mut Difference<'a>,
    ) -> Option<()> {
        let mut at = Position::default();
        // How many rows come before the next entry, and before the first of its peers.
        let (mut before, mut before_peers): (OldAndNew<i64>, OldAndNew<i64>) = ([0; 2], [0; 2]);
        let mut peers = None;
        loop {
            let settled = if self.with_ties { before_peers } else { before };
            if settled.iter().all(|rows| *rows >= self.end) {
                return Some(());
            }
            if self.end == i64::MAX
                && !self.emit_rank
                && settled.iter().all(|rows| *rows >= self.offset)
            {
                difference
                    .output
                    .extend(deltas.iter().map(|(entry, weight)| (entry, None, weight)));
                difference.trimmed.extend(deltas.iter().filter(|_| trim));
                return Some(());
            }
            let delta = deltas.first();
            if delta.is_none() && before[0] == before[1] && settled[0] == settled[1] {
                return Some(());
            }
            if let Some((last, rows, next)) = bag.page_at(at)
                && delta.is_none_or(|(entry, _)| entry > last)
                && match self.with_ties {
                    true => {
                        peers == Some(order_of(last))
                            && self.tied(settled[0]) == self.tied(settled[1])
                    }
                    false => self.can_skip(before, rows),
                }
            {
                (at, before) = (next, before.map(|before| before + rows));
                continue;
            }

            let (entry, counts) = match (bag.get(at), delta) {
                (Some((entry, count)), _) if delta.is_none_or(|delta| delta.0 >= entry) => {
                    at = bag.after(at);
                    let delta = deltas.take_while(|changed| changed == entry);
                    (entry, [count, count.saturating_add(delta.first().map_or(0, |delta| delta.1))])
                }
                (_, Some((entry, weight))) if bag.is_loaded(entry) => {
                    deltas.pop_first();
                    (entry, [0, weight])
                }
                _ => return bag.horizon().is_none().then_some(()),
            };
            if !self.with_ties || peers != Some(order_of(entry)) {
                (peers, before_peers) = (Some(order_of(entry)), before);
            }
            self.compare(entry, before_peers, counts, &mut difference.output);
            if trim {
                let kept = if before_peers[1] < self.end { counts[1] } else { 0 };
                difference.trimmed.push((entry, kept - counts[0]));
            }
            before = [0, 1].map(|side| before[side].saturating_add(counts[side]));
        }
    }

    /// Whether a page of `rows` unchanged rows gives the same output in the old order and in the
    /// new.
    fn can_skip(&self, before: OldAndNew<i64>, rows: i64) -> bool {
        let hidden = |before: &i64| before + rows <= self.offset;
        let shown = |before: &i64| *before >= self.offset && before + rows <= self.end;
        before[0] == before[1]
            || before.iter().all(hidden)
            || (!self.emit_rank && before.iter().all(shown))
    }

    /// For peers with `before` rows ahead of them: `None` if they are not in the output, and else
    /// their rank, if ranks are emitted.
    fn tied(&self, before: i64) -> Option<Option<i64>> {
        (self.offset..self.end).contains(&before).then(|| self.emit_rank.then_some(before + 1))
    }

    /// The 0-based positions of those copies of an entry that are in the output.
    fn shown(&self, before: i64, count: i64) -> Range<i64> {
        let start = before.max(self.offset);
        start..before.saturating_add(count).min(self.end).max(start)
    }

    fn compare<'a>(
        &self,
        entry: &'a [u8],
        before: OldAndNew<i64>,
        counts: OldAndNew<i64>,
        output: &mut Vec<(&'a [u8], Option<i64>, i64)>,
    ) {
        if self.with_ties {
            match before.map(|before| self.tied(before)) {
                [Some(old), Some(new)] if old == new => {
                    output.push((entry, new, counts[1] - counts[0]))
                }
                [old, new] => {
                    output.extend(old.map(|rank| (entry, rank, -counts[0])));
                    output.extend(new.map(|rank| (entry, rank, counts[1])));
                }
            }
            return;
        }
        let [old, new] = [0, 1].map(|order| self.shown(before[order], counts[order]));
        if !self.emit_rank {
            return output.push((entry, None, (new.end - new.start) - (old.end - old.start)));
        }
        for (these, others, weight) in [(&old, &new, -1), (&new, &old, 1)] {
            let only = (these.start..these.end.min(others.start))
                .chain(these.start.max(others.end)..these.end);
            output.extend(only.map(|before| (entry, Some(before + 1), weight)));
        }
    }
}
