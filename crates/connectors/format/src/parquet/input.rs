//! Inputs and chunks, as the Parquet library reads them.

use std::{
    io::{self, BufReader, Read},
    sync::Arc,
};

use bytes::Bytes;
use noetl_core::Result;
use parquet::{
    errors::ParquetError,
    file::reader::{ChunkReader, Length},
};

use crate::Input;

/// The end of a file, from `offset` on.
pub(super) struct Shifted {
    pub offset: u64,
    pub data: Bytes,
}

impl Shifted {
    fn place(&self, start: u64) -> Result<u64, ParquetError> {
        start
            .checked_sub(self.offset)
            .ok_or(ParquetError::EOF("a page is outside its row group".into()))
    }
}

impl Length for Shifted {
    fn len(&self) -> u64 {
        self.offset + self.data.len() as u64
    }
}

impl ChunkReader for Shifted {
    type T = <Bytes as ChunkReader>::T;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.data.get_read(self.place(start)?)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.data.get_bytes(self.place(start)?, length)
    }
}

/// An input, read a range at a time.
pub(super) struct Ranges(pub Arc<dyn Input>);

impl Length for Ranges {
    fn len(&self) -> u64 {
        self.0.size()
    }
}

impl ChunkReader for Ranges {
    type T = BufReader<RangeReader>;

    fn get_read(&self, offset: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::new(RangeReader { input: self.0.clone(), offset }))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if start.saturating_add(length as u64) > self.len() {
            return Err(ParquetError::EOF("the footer points past the end".into()));
        }
        self.0.read_range(start, length).map_err(|error| ParquetError::External(error.into()))
    }
}

pub(super) struct RangeReader {
    input: Arc<dyn Input>,
    offset: u64,
}

impl Read for RangeReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length =
            self.input.size().saturating_sub(self.offset).min(buffer.len() as u64) as usize;
        if length > 0 {
            let bytes = self.input.read_range(self.offset, length).map_err(io::Error::other)?;
            (&bytes[..]).read_exact(&mut buffer[..length])?;
            self.offset += length as u64;
        }
        Ok(length)
    }
}
