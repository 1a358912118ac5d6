//! Writes in arrival order, packed into chunks that are shared and never copied.

use bytes::Bytes;

use crate::Entry;

const OFFSET_BITS: u32 = 16;
/// An entry starts within this many bytes of its chunk's start, and may run on beyond them.
const CHUNK_BYTES: usize = 1 << OFFSET_BITS;
const CHUNK_SLACK_BYTES: usize = 1024;
const HEADER_BYTES: usize = 8;
const DELETED: u32 = u32::MAX;

/// Where an entry is in its log: its chunk, then 16 bits of offset. Later entries are higher.
pub type Address = u64;

/// An append-only list of entries. An operator can index one as its hot state, and hand the same
/// bytes to its table at each barrier.
#[derive(Default)]
pub struct EntryLog {
    sealed: Vec<Bytes>,
    open: Vec<u8>,
    sealed_bytes: usize,
    /// How many chunks [`Self::take_batch`] has handed over.
    taken: usize,
}

impl EntryLog {
    /// Adds the value that `append` appends.
    #[inline]
    pub fn put_with(&mut self, key: &[u8], append: impl FnOnce(&mut Vec<u8>)) -> Address {
        let (address, start) = self.begin(key);
        let value_start = self.open.len();
        append(&mut self.open);
        let length = self.open.len() - value_start;
        assert!(length < DELETED as usize, "a value is under 4 GB");
        self.open[start + 4..start + HEADER_BYTES].copy_from_slice(&(length as u32).to_le_bytes());
        address
    }

    #[inline]
    pub fn delete(&mut self, key: &[u8]) -> Address {
        self.begin(key).0
    }

    #[inline]
    pub fn get(&self, address: Address) -> Entry<'_> {
        parse(self.bytes_at(address)).0
    }

    /// The entries added since the last call.
    pub fn take_batch(&mut self) -> WriteBatch {
        self.seal();
        let sealed = self.sealed[self.taken..].to_vec();
        self.taken = self.sealed.len();
        let sealed_bytes = sealed.iter().map(Bytes::len).sum();
        WriteBatch(Self { sealed, sealed_bytes, ..Self::default() })
    }

    pub fn memory_bytes(&self) -> usize {
        self.sealed_bytes + self.open.capacity() + self.sealed.len() * size_of::<Bytes>()
    }

    /// No entry has a higher address than this.
    pub fn end(&self) -> Address {
        ((self.sealed.len() + 1) as Address) << OFFSET_BITS
    }

    /// Starts to bring an entry into the processor's cache.
    #[inline]
    pub fn prefetch(&self, address: Address) {
        let bytes = self.bytes_at(address);
        prefetch(&bytes[0]);
        prefetch(&bytes[(bytes.len() - 1).min(40)]);
    }

    pub(crate) fn for_each(&self, mut visit: impl FnMut(Address, Entry<'_>)) {
        let chunks = self.sealed.iter().map(|chunk| &chunk[..]).chain([&self.open[..]]);
        for (index, chunk) in chunks.enumerate() {
            let mut offset = 0;
            while offset < chunk.len() {
                let (entry, length) = parse(&chunk[offset..]);
                visit((index as Address) << OFFSET_BITS | offset as Address, entry);
                offset += length;
            }
        }
    }

    #[inline]
    fn bytes_at(&self, address: Address) -> &[u8] {
        let chunk = self.sealed.get((address >> OFFSET_BITS) as usize);
        &chunk.map_or(&self.open[..], |chunk| chunk)[address as usize & (CHUNK_BYTES - 1)..]
    }

    #[inline]
    fn begin(&mut self, key: &[u8]) -> (Address, usize) {
        assert!((2..DELETED as usize).contains(&key.len()), "a key starts with its vnode");
        if self.open.len() >= CHUNK_BYTES - CHUNK_SLACK_BYTES {
            self.seal();
            self.open.reserve_exact(CHUNK_BYTES);
        }
        let start = self.open.len();
        self.open.extend_from_slice(&(u64::from(DELETED) << 32 | key.len() as u64).to_le_bytes());
        self.open.extend_from_slice(key);
        ((self.sealed.len() as Address) << OFFSET_BITS | start as Address, start)
    }

    #[cold]
    fn seal(&mut self) {
        let mut chunk = std::mem::take(&mut self.open);
        if chunk.is_empty() {
            return;
        }
        if chunk.capacity() - chunk.len() > CHUNK_SLACK_BYTES {
            // An allocator may keep the spare room of a block that is only shrunk.
            chunk = chunk.as_slice().to_vec();
        }
        self.sealed_bytes += chunk.capacity();
        self.sealed.push(chunk.into());
    }
}

/// An entry, and the bytes that it takes.
#[inline]
fn parse(bytes: &[u8]) -> (Entry<'_>, usize) {
    let (header, body) = bytes.split_first_chunk().expect("an address names an entry");
    let header = u64::from_le_bytes(*header);
    let (key, rest) = body.split_at(header as u32 as usize);
    match (header >> 32) as u32 {
        DELETED => ((key, None), HEADER_BYTES + key.len()),
        length => {
            ((key, Some(&rest[..length as usize])), HEADER_BYTES + key.len() + length as usize)
        }
    }
}

/// Asks the processor to start loading memory that will be read soon.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch reads and writes nothing.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// Writes to one table, in any order. The last write of a key wins.
#[derive(Default)]
pub struct WriteBatch(pub(crate) EntryLog);

impl WriteBatch {
    #[inline]
    pub fn put(&mut self, key: &[u8], value: &[u8]) {
        self.put_with(key, |out| out.extend_from_slice(value));
    }

    /// `append` adds the value to a buffer that already holds other bytes.
    #[inline]
    pub fn put_with(&mut self, key: &[u8], append: impl FnOnce(&mut Vec<u8>)) {
        self.0.put_with(key, append);
    }

    #[inline]
    pub fn delete(&mut self, key: &[u8]) {
        self.0.delete(key);
    }

    pub fn is_empty(&self) -> bool {
        self.0.sealed.is_empty() && self.0.open.is_empty()
    }

    pub fn memory_bytes(&self) -> usize {
        self.0.memory_bytes()
    }
}
