//! A *bag* is a sorted multiset of byte strings, kept in packed pages. Its least entries are in
//! memory, up to its *horizon*, and the rest are only in storage.

use std::{collections::VecDeque, ops::Range};

use super::{DeltaSlice, vec_bytes};

const PAGE_ENTRIES: usize = if cfg!(test) { 4 } else { 128 };
/// Past this many pages split or emptied at once, one pass over all pages is cheaper than shifts.
const SHIFTED_PAGES: usize = 8;

#[derive(Default)]
struct BagPage {
    bytes: Vec<u8>,
    /// Each entry's end in `bytes`, and its count.
    entries: Vec<(usize, i64)>,
    total: i64,
}

impl BagPage {
    #[inline]
    fn start(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |before| self.entries[before].0)
    }

    #[inline]
    fn key(&self, index: usize) -> &[u8] {
        &self.bytes[self.start(index)..self.entries[index].0]
    }

    fn last(&self) -> &[u8] {
        self.key(self.entries.len() - 1)
    }

    /// The first entry from `low` on that is not less than `key`.
    fn seek(&self, mut low: usize, key: &[u8]) -> usize {
        let mut high = self.entries.len();
        while low < high {
            let middle = low.midpoint(high);
            if self.key(middle) < key { low = middle + 1 } else { high = middle }
        }
        low
    }

    #[inline]
    fn push(&mut self, key: &[u8], count: i64) {
        self.bytes.extend_from_slice(key);
        self.entries.push((self.bytes.len(), count));
        self.total += count;
    }

    fn copy(&mut self, from: &Self, entries: Range<usize>) {
        let (start, base) = (from.start(entries.start), self.bytes.len());
        self.bytes.extend_from_slice(&from.bytes[start..from.start(entries.end)]);
        let copied = &from.entries[entries];
        self.entries.extend(copied.iter().map(|(end, count)| (end - start + base, *count)));
        self.total += copied.iter().map(|entry| entry.1).sum::<i64>();
    }

    fn merged(&self, deltas: DeltaSlice<'_>, on_count: &mut impl FnMut(&[u8], i64)) -> Self {
        let mut page = Self {
            bytes: Vec::with_capacity(self.bytes.len() + deltas.key_bytes()),
            entries: Vec::with_capacity(self.entries.len() + deltas.len()),
            total: 0,
        };
        let mut next = 0;
        for (key, mut count) in deltas.iter() {
            let at = self.seek(next, key);
            page.copy(self, next..at);
            next = at;
            if at < self.entries.len() && self.key(at) == key {
                count += self.entries[at].1;
                next += 1;
            }
            on_count(key, count);
            if count != 0 {
                page.push(key, count);
            }
        }
        page.copy(self, next..self.entries.len());
        page
    }

    /// Splits an overfull page into half-full ones. An empty page gives none, and any other itself.
    fn split(self) -> impl Iterator<Item = Self> {
        let len = self.entries.len();
        let parts = if len <= PAGE_ENTRIES { len.min(1) } else { len / (PAGE_ENTRIES / 2) };
        let mut whole = self;
        (0..parts).map(move |part| {
            if parts == 1 {
                return std::mem::take(&mut whole);
            }
            let mut page = Self::default();
            page.copy(&whole, len * part / parts..len * (part + 1) / parts);
            page
        })
    }

    fn memory_bytes(&self) -> usize {
        size_of::<Self>() + vec_bytes(&self.bytes) + vec_bytes(&self.entries)
    }
}

/// An entry of a bag, or its end.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    page: usize,
    index: usize,
}

#[derive(Default)]
pub(crate) struct Bag {
    /// No page is empty.
    pages: VecDeque<BagPage>,
    /// Entries at or above this key are only in storage. `None` if all are in memory.
    horizon: Option<Box<[u8]>>,
    total: i64,
    memory_bytes: usize,
}

impl Bag {
    /// A bag that has no entry below `horizon`, and whose other entries are not loaded.
    pub(crate) fn loaded_below(horizon: &[u8]) -> Self {
        Self { horizon: Some(horizon.into()), ..Self::default() }
    }

    pub(crate) fn horizon(&self) -> Option<&[u8]> {
        self.horizon.as_deref()
    }

    pub(crate) fn is_loaded(&self, key: &[u8]) -> bool {
        self.horizon().is_none_or(|horizon| key < horizon)
    }

    /// The sum of the counts in memory.
    pub(crate) fn total(&self) -> i64 {
        self.total
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub(crate) fn last(&self) -> Option<&[u8]> {
        self.pages.back().map(BagPage::last)
    }

    pub(crate) fn end(&self) -> Position {
        Position { page: self.pages.len(), index: 0 }
    }

    /// The first entry that is not less than `key`.
    pub(crate) fn seek(&self, key: &[u8]) -> Position {
        let page = self.pages.partition_point(|page| page.last() < key);
        Position { page, index: self.pages.get(page).map_or(0, |page| page.seek(0, key)) }
    }

    #[inline]
    pub(crate) fn get(&self, at: Position) -> Option<(&[u8], i64)> {
        self.pages.get(at.page).map(|page| (page.key(at.index), page.entries[at.index].1))
    }

    #[inline]
    pub(crate) fn after(&self, at: Position) -> Position {
        if at.index + 1 < self.pages[at.page].entries.len() {
            Position { page: at.page, index: at.index + 1 }
        } else {
            Position { page: at.page + 1, index: 0 }
        }
    }

    pub(crate) fn before(&self, at: Position) -> Option<Position> {
        if at.index > 0 {
            return Some(Position { page: at.page, index: at.index - 1 });
        }
        let page = at.page.checked_sub(1)?;
        Some(Position { page, index: self.pages[page].entries.len() - 1 })
    }

    /// If a page starts here: its last key, the sum of its counts, and the position after it.
    pub(crate) fn page_at(&self, at: Position) -> Option<(&[u8], i64, Position)> {
        let page = self.pages.get(at.page).filter(|_| at.index == 0)?;
        Some((page.last(), page.total, Position { page: at.page + 1, index: 0 }))
    }

    pub(crate) fn range(&self, range: Range<Position>) -> impl Iterator<Item = (&[u8], i64)> {
        let mut at = range.start;
        std::iter::from_fn(move || {
            let entry = self.get(at).filter(|_| at < range.end)?;
            at = self.after(at);
            Some(entry)
        })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&[u8], i64)> {
        self.range(Position::default()..self.end())
    }

    /// Appends an entry loaded from storage, which is above all those in memory.
    pub(crate) fn push(&mut self, key: &[u8], count: i64) {
        if self.pages.back().is_none_or(|page| page.entries.len() >= PAGE_ENTRIES) {
            self.pages.push_back(BagPage::default());
            self.memory_bytes += size_of::<BagPage>();
        }
        let last = self.pages.len() - 1;
        let page = &mut self.pages[last];
        self.memory_bytes -= page.memory_bytes();
        page.push(key, count);
        self.memory_bytes += page.memory_bytes();
        self.total += count;
    }

    pub(super) fn set_horizon(&mut self, horizon: Option<Box<[u8]>>) {
        self.horizon = horizon;
    }

    /// Applies deltas that are all below the horizon, and calls `on_count` with each key's new
    /// count.
    pub(super) fn apply(
        &mut self,
        mut deltas: DeltaSlice<'_>,
        mut on_count: impl FnMut(&[u8], i64),
    ) {
        if self.pages.is_empty() {
            let pages = BagPage::default().merged(deltas, &mut on_count).split();
            self.pages.reserve_exact(pages.size_hint().0);
            self.pages.extend(pages);
            self.total = self.pages.iter().map(|page| page.total).sum();
            self.memory_bytes = self.pages.iter().map(BagPage::memory_bytes).sum();
            return;
        }
        let mut replacements = Vec::new();
        while let Some((first, _)) = deltas.first() {
            let last_page = self.pages.len() - 1;
            let index = self.pages.partition_point(|page| page.last() < first).min(last_page);
            let old = &self.pages[index];
            let own = deltas.take_while(|key| index == last_page || key <= old.last());
            let new = old.merged(own, &mut on_count);
            self.total += new.total - old.total;
            self.memory_bytes -= old.memory_bytes();
            if (1..=PAGE_ENTRIES).contains(&new.entries.len()) {
                self.memory_bytes += new.memory_bytes();
                self.pages[index] = new;
            } else {
                let parts: Vec<BagPage> = new.split().collect();
                self.memory_bytes += parts.iter().map(BagPage::memory_bytes).sum::<usize>();
                replacements.push((index, parts));
            }
        }
        self.replace(replacements);
    }

    /// Puts each list of pages in the place of the page at its index. The indices ascend.
    fn replace(&mut self, replacements: Vec<(usize, Vec<BagPage>)>) {
        if replacements.iter().map(|(_, parts)| parts.len().max(1)).sum::<usize>() <= SHIFTED_PAGES
        {
            for (index, parts) in replacements.into_iter().rev() {
                self.pages.remove(index);
                parts.into_iter().rev().for_each(|page| self.pages.insert(index, page));
            }
            return;
        }
        let mut replacements = replacements.into_iter().peekable();
        for (index, page) in std::mem::take(&mut self.pages).into_iter().enumerate() {
            match replacements.next_if(|replacement| replacement.0 == index) {
                Some((_, parts)) => self.pages.extend(parts),
                None => self.pages.push_back(page),
            }
        }
    }
}
