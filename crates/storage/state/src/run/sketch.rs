//! Estimates how many different values a column has, from the smallest of their hashes: the more
//! values there are, the closer to zero those lie. The error is about a tenth.

use prost::Message;

const KEPT_HASHES: usize = 128;

#[derive(Clone, Message)]
pub(crate) struct Sketch {
    /// Ascending, with no repeats.
    #[prost(fixed64, repeated, tag = "1")]
    pub(crate) smallest: Vec<u64>,
}

impl Sketch {
    pub(crate) fn add(&mut self, hashes: &[u64]) {
        for hash in hashes {
            if self.smallest.get(KEPT_HASHES - 1).is_none_or(|largest| hash < largest)
                && let Err(at) = self.smallest.binary_search(hash)
            {
                self.smallest.insert(at, *hash);
                self.smallest.truncate(KEPT_HASHES);
            }
        }
    }

    pub(crate) fn estimate(&self) -> u64 {
        match self.smallest.get(KEPT_HASHES - 1) {
            Some(largest) => (u64::MAX / (largest / (KEPT_HASHES as u64 - 1)).max(1)).max(1),
            None => self.smallest.len() as u64,
        }
    }
}
