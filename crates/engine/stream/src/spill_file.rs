//! A temporary file for what an operator cannot hold until its barrier. It has no name, so not even
//! a crash leaves it behind.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use noetl_core::{Error, Result};

use crate::MemoryBudget;

pub struct SpillFile {
    file: File,
    bytes: u64,
    memory: MemoryBudget,
}

impl SpillFile {
    pub fn new(memory: &MemoryBudget) -> Result<Self> {
        let file = tempfile::tempfile_in(memory.spill_folder());
        Ok(Self { file: file.map_err(|e| failed(memory, e))?, bytes: 0, memory: memory.clone() })
    }

    /// Returns where the bytes are.
    pub fn append(&mut self, bytes: &[u8]) -> Result<Range<u64>> {
        let start = self.bytes;
        self.file.write_all_at(bytes, start).map_err(|error| failed(&self.memory, error))?;
        self.bytes += bytes.len() as u64;
        Ok(start..self.bytes)
    }

    pub fn read(&self, extent: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (extent.end - extent.start) as usize];
        let read = self.file.read_exact_at(&mut bytes, extent.start);
        read.map(|()| bytes).map_err(|error| failed(&self.memory, error))
    }
}

fn failed(memory: &MemoryBudget, error: io::Error) -> Error {
    Error::from(error).context(format!("spilling to {}", memory.spill_folder().display()))
}
