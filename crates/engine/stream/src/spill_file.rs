//! A temporary file for rows that do not fit in memory. It has no name, so not even
//! a crash leaves it behind.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt, path::Path};

use noetl_core::{Error, Result};

pub struct SpillFile {
    file: File,
    bytes: u64,
    folder: Box<Path>,
}

impl SpillFile {
    pub fn new(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(|error| failed(folder, error))?;
        Ok(Self { file, bytes: 0, folder: folder.into() })
    }

    /// Returns where the bytes are.
    pub fn append(&mut self, bytes: &[u8]) -> Result<Range<u64>> {
        let start = self.bytes;
        self.file.write_all_at(bytes, start).map_err(|error| failed(&self.folder, error))?;
        self.bytes += bytes.len() as u64;
        Ok(start..self.bytes)
    }

    pub fn read(&self, extent: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (extent.end - extent.start) as usize];
        let read = self.file.read_exact_at(&mut bytes, extent.start);
        read.map(|()| bytes).map_err(|error| failed(&self.folder, error))
    }
}

fn failed(folder: &Path, error: io::Error) -> Error {
    Error::from(error).context(format!("spilling to {}", folder.display()))
}
