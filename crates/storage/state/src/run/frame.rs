//! The checksummed, optionally compressed wrapper around each part of a run.

use bytes::Bytes;
use noetl_core::{Error, Result};

const RAW: u8 = 0;
const LZ4: u8 = 1;
/// After a block that compresses badly, this many are stored raw without an attempt.
const SKIPPED_BLOCKS: u32 = 15;

pub(super) fn put_raw(payload: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(payload);
    close(out, start, payload.len(), RAW);
}

/// Makes a frame of the payload that `out` holds from `start` on.
fn close(out: &mut Vec<u8>, start: usize, raw_length: usize, codec: u8) {
    out.extend_from_slice(&(raw_length as u32).to_le_bytes());
    out.push(codec);
    let checksum = crc32fast::hash(&out[start..]);
    out.extend_from_slice(&checksum.to_le_bytes());
}

/// Checks a frame, and gives its payload in a buffer of its own.
pub(super) fn open(frame: &[u8]) -> Result<Bytes> {
    let damaged = || Error::corrupt("its checksum does not match");
    let (checked, checksum) = frame.split_last_chunk().ok_or_else(damaged)?;
    if crc32fast::hash(checked) != u32::from_le_bytes(*checksum) {
        return Err(damaged());
    }
    let (payload, [length @ .., codec]) = checked.split_last_chunk::<5>().ok_or_else(damaged)?;
    match *codec {
        RAW => Ok(Bytes::copy_from_slice(payload)),
        LZ4 => lz4_flex::block::decompress(payload, u32::from_le_bytes(*length) as usize)
            .map(Bytes::from)
            .map_err(Error::corrupt),
        other => Err(Error::corrupt(format!("compression {other} is unknown"))),
    }
}

/// Compresses blocks for as long as that pays.
pub(super) struct Compressor {
    min_saving_percent: usize,
    blocks_to_skip: u32,
    scratch: Vec<u8>,
}

impl Compressor {
    /// Level 0 is written while the pipeline waits, and is soon rewritten, so it needs a larger
    /// saving.
    pub(super) fn for_level(level: u32) -> Self {
        let min_saving_percent = if level == 0 { 50 } else { 12 };
        Self { min_saving_percent, blocks_to_skip: 0, scratch: Vec::new() }
    }

    /// Tries compression again at once. Called when another table's blocks begin.
    pub(super) fn reset(&mut self) {
        self.blocks_to_skip = 0;
    }

    /// Makes a frame of the block that `out` holds from `start` on.
    pub(super) fn close(&mut self, out: &mut Vec<u8>, start: usize) {
        let raw = out.len() - start;
        if self.blocks_to_skip > 0 {
            self.blocks_to_skip -= 1;
            return close(out, start, raw, RAW);
        }
        self.scratch.resize(lz4_flex::block::get_maximum_output_size(raw), 0);
        let length =
            lz4_flex::block::compress_into(&out[start..], &mut self.scratch).unwrap_or(raw);
        if length * 100 > raw * (100 - self.min_saving_percent) {
            self.blocks_to_skip = SKIPPED_BLOCKS;
        }
        if length >= raw {
            return close(out, start, raw, RAW);
        }
        out.truncate(start);
        out.extend_from_slice(&self.scratch[..length]);
        close(out, start, raw, LZ4);
    }
}
