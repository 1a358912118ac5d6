//! The memory tier: small results that live for one step, in the worker that was given them.

use std::collections::HashMap;

use bytes::Bytes;
use noetl_core::{Error, MB, Result};
use parking_lot::Mutex;

const CAPACITY_BYTES: u64 = 64 * MB;

#[derive(Default)]
pub(crate) struct Memory(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    /// With the time of the put.
    results: HashMap<String, (Bytes, i64)>,
    bytes: u64,
}

impl Memory {
    pub(crate) fn put(&self, uri: &str, bytes: &[u8], created_micros: i64) -> Result<()> {
        let mut contents = self.0.lock();
        if contents.bytes + charge(uri, bytes) > CAPACITY_BYTES {
            return Err(Error::exhausted(format!(
                "the `memory` tier's {} MB are full: end the steps that filled it, or use `kv`",
                CAPACITY_BYTES / MB
            )));
        }
        contents.bytes += charge(uri, bytes);
        // A copy, since a slice would keep the whole of a request's buffer.
        contents.results.insert(uri.to_owned(), (Bytes::copy_from_slice(bytes), created_micros));
        Ok(())
    }

    pub(crate) fn get(&self, uri: &str) -> Option<Bytes> {
        self.0.lock().results.get(uri).map(|(bytes, _)| bytes.clone())
    }

    pub(crate) fn delete(&self, uri: &str) {
        let mut contents = self.0.lock();
        if let Some((bytes, _)) = contents.results.remove(uri) {
            contents.bytes -= charge(uri, &bytes);
        }
    }

    pub(crate) fn refs_before(&self, micros: i64) -> Vec<String> {
        let contents = self.0.lock();
        contents
            .results
            .iter()
            .filter(|(_, (_, at))| *at < micros)
            .map(|(uri, _)| uri.clone())
            .collect()
    }
}

fn charge(uri: &str, bytes: &[u8]) -> u64 {
    (uri.len() + bytes.len() + 128) as u64
}
