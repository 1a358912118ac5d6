//! Byte strings in pages that never move, freed all together.

use noetl_state::prefetch;

const LINE_BYTES: usize = 64;
/// The processor fetches the rest of a longer string by itself.
const PREFETCHED_LINES: usize = 4;
const FIRST_PAGE_BYTES: usize = 1 << 10;
const PAGE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub(super) page: u32,
    pub(super) start: u32,
    pub(super) len: u32,
}

impl Span {
    pub(crate) fn len(self) -> usize {
        self.len as usize
    }
}

#[derive(Default)]
pub(crate) struct Arena {
    pages: Vec<Vec<u8>>,
    bytes: usize,
}

impl Arena {
    #[inline]
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Span {
        let len = bytes.len();
        if self.pages.last().is_none_or(|page| page.capacity() - page.len() < len) {
            self.add_page(len);
        }
        let index = self.pages.len() - 1;
        let page = &mut self.pages[index];
        let span = Span { page: index as u32, start: page.len() as u32, len: len as u32 };
        page.extend_from_slice(bytes);
        span
    }

    #[cold]
    fn add_page(&mut self, at_least: usize) {
        let capacity = self.bytes.clamp(FIRST_PAGE_BYTES, PAGE_BYTES).max(at_least);
        self.pages.push(Vec::with_capacity(capacity));
        self.bytes += capacity;
    }

    #[inline]
    pub(crate) fn get(&self, span: Span) -> &[u8] {
        &self.pages[span.page as usize][span.start as usize..][..span.len as usize]
    }

    /// Starts to bring the first of the bytes into the processor's cache.
    #[inline]
    pub(crate) fn prefetch(&self, span: Span) {
        if span.len > 0 {
            self.get(span).iter().step_by(LINE_BYTES).take(PREFETCHED_LINES).for_each(prefetch);
        }
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.bytes
    }
}
