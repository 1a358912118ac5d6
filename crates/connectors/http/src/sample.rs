//! The first pages of a read, which were fetched to infer types. The read that follows in this process
//! uses them, once, so that inference costs the API nothing.
//!
//! It gets all of them or none, since a server that keeps a read's place has moved past them all.

use std::{
    collections::VecDeque,
    hash::{Hash, Hasher},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use crate::{request::Request, transport::Response};

const MAX_SAMPLES: usize = 64;
pub(crate) const MAX_BYTES: usize = 32 << 20;
const FRESH_FOR: Duration = Duration::from_secs(10);

struct Sample {
    key: u64,
    fetched: Instant,
    pages: VecDeque<Response>,
}

static SAMPLES: Mutex<Vec<Sample>> = Mutex::new(Vec::new());

/// `first` is the request for the first page.
pub(crate) fn key(step: &str, first: &Request) -> u64 {
    let mut hasher = Xxh3::new();
    (step, &first.credential, &first.method, &first.url, &first.body).hash(&mut hasher);
    first.headers.iter().for_each(|header| header.hash(&mut hasher));
    hasher.finish()
}

pub(crate) fn bytes<'a>(pages: impl IntoIterator<Item = &'a Response>) -> usize {
    pages.into_iter().map(|page| page.body.len()).sum()
}

pub(crate) fn keep(key: u64, pages: VecDeque<Response>) {
    let mut samples = SAMPLES.lock();
    samples.retain(|sample| sample.key != key && sample.fetched.elapsed() < FRESH_FOR);
    let held = bytes(samples.iter().flat_map(|sample| &sample.pages).chain(&pages));
    if samples.len() < MAX_SAMPLES && held <= MAX_BYTES {
        samples.push(Sample { key, fetched: Instant::now(), pages });
    }
}

pub(crate) fn take(key: u64) -> VecDeque<Response> {
    let mut samples = SAMPLES.lock();
    samples.retain(|sample| sample.fetched.elapsed() < FRESH_FOR);
    let place = samples.iter().position(|sample| sample.key == key);
    place.map(|place| samples.swap_remove(place).pages).unwrap_or_default()
}
