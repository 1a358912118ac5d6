//! Byte strings packed end to end.

/// A list of byte strings, usually encoded keys or rows, in one buffer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rows {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Rows {
    #[inline]
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    #[inline]
    pub fn get(&self, index: usize) -> &[u8] {
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        &self.bytes[start..self.ends[index]]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + DoubleEndedIterator + Clone {
        (0..self.len()).map(|index| self.get(index))
    }

    #[inline]
    pub fn push(&mut self, row: &[u8]) {
        self.push_with(|bytes| bytes.extend_from_slice(row));
    }

    /// Adds a row. `append` writes its bytes to the end of the shared buffer.
    #[inline]
    pub fn push_with(&mut self, append: impl FnOnce(&mut Vec<u8>)) {
        append(&mut self.bytes);
        self.ends.push(self.bytes.len());
    }

    /// Replaces the rows. `write` is given a row's number, the buffer and the row's start, and
    /// returns its end.
    #[inline(always)]
    pub(crate) fn fill(
        &mut self,
        rows: usize,
        max_bytes: usize,
        mut write: impl FnMut(usize, &mut [u8], usize) -> usize,
    ) {
        self.bytes.resize(max_bytes, 0);
        self.ends.resize(rows, 0);
        let (bytes, mut at) = (&mut self.bytes[..], 0);
        for (row, end) in self.ends.iter_mut().enumerate() {
            at = write(row, bytes, at);
            *end = at;
        }
        self.bytes.truncate(at);
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }

    /// Every row, end to end.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn memory_bytes(&self) -> usize {
        self.bytes.capacity() + self.ends.capacity() * size_of::<usize>()
    }
}

impl<T: AsRef<[u8]>> FromIterator<T> for Rows {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut rows = Self::default();
        items.into_iter().for_each(|item| rows.push(item.as_ref()));
        rows
    }
}
