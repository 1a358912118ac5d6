//! Warnings about input, which each chunk, poll and actor would otherwise repeat.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
};

use parking_lot::Mutex;

/// Past this many, the warnings so far may be given again.
const REMEMBERED: usize = 10_000;

static GIVEN: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// Logs a warning, unless this process has logged the same one.
pub fn warn_once(message: &str) {
    let (mut given, mut hasher) = (GIVEN.lock(), DefaultHasher::new());
    if given.len() == REMEMBERED {
        given.clear();
    }
    message.hash(&mut hasher);
    if given.insert(hasher.finish()) {
        tracing::warn!("{message}");
    }
}
