//! Rows and cells of text, as places in their chunk.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: u32,
    pub length: u32,
}

impl Span {
    pub(crate) const NULL: Self = Self { start: u32::MAX, length: 0 };

    #[inline]
    pub(crate) fn between(start: u32, end: u32) -> Self {
        Self { start, length: end - start }
    }

    /// The place of `part`, which is a slice of `text`.
    #[inline]
    pub(crate) fn within(text: &[u8], part: &[u8]) -> Self {
        Self {
            start: (part.as_ptr().addr() - text.as_ptr().addr()) as u32,
            length: part.len() as u32,
        }
    }

    #[inline]
    pub(crate) fn end(self) -> usize {
        self.start as usize + self.length as usize
    }

    #[inline]
    pub(crate) fn of(self, text: &[u8]) -> &[u8] {
        &text[self.start as usize..self.end()]
    }

    #[inline]
    pub(crate) fn is_null(self) -> bool {
        self.start == u32::MAX
    }
}

/// The records of a chunk.
#[derive(Default)]
pub(crate) struct Rows {
    /// Each row's number among the chunk's records.
    pub numbers: Vec<i64>,
    pub spans: Vec<Span>,
    /// Records that are not rows, with the reason.
    pub malformed: Vec<(Span, String)>,
}

impl Rows {
    pub(crate) fn reserve(&mut self, rows: usize) {
        self.numbers.reserve(rows);
        self.spans.reserve(rows);
    }

    #[inline]
    pub(crate) fn push(&mut self, number: usize, span: Span) {
        self.numbers.push(number as i64);
        self.spans.push(span);
    }

    pub(crate) fn set_aside(&mut self, span: Span, why: String) {
        self.malformed.push((span, why));
    }
}

/// One column, not yet parsed.
pub(crate) struct Cells<'a> {
    pub text: &'a [u8],
    /// Values that had escapes. Their spans count on from the end of `text`.
    built: Vec<u8>,
    pub spans: Vec<Span>,
    /// Rows whose value cannot be read, with the reason.
    pub faults: Vec<(usize, String)>,
}

impl<'a> Cells<'a> {
    pub(crate) fn new(text: &'a [u8]) -> Self {
        Self { text, built: Vec::new(), spans: Vec::new(), faults: Vec::new() }
    }

    /// Keeps the value that `write` appends, unless it returns false.
    pub(crate) fn build(&mut self, write: impl FnOnce(&mut Vec<u8>) -> bool) -> Option<Span> {
        let start = self.text.len() + self.built.len();
        write(&mut self.built)
            .then(|| Span::between(start as u32, (self.text.len() + self.built.len()) as u32))
    }

    /// The bytes from a value's start on. Parsers may look past its end, to load whole words.
    #[inline]
    pub(crate) fn onwards(&self, span: Span) -> &[u8] {
        let start = span.start as usize;
        if start < self.text.len() {
            &self.text[start..]
        } else {
            &self.built[start - self.text.len()..]
        }
    }

    /// For a value of JSON that is not NULL.
    pub(crate) fn is_json_string(&self, span: Span) -> bool {
        self.text.get(..span.start as usize).is_none_or(|before| before.ends_with(b"\""))
            || span.start as usize == self.text.len()
    }

    #[inline]
    pub(crate) fn get(&self, span: Span) -> Option<&[u8]> {
        (!span.is_null()).then(|| &self.onwards(span)[..span.length as usize])
    }
}
