//! The sources on a worker that take their messages from requests.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use noetl_connect::Source;
use parking_lot::Mutex;

/// By Read. Each is here for as long as its operator runs.
#[derive(Clone, Default)]
pub struct Receivers(Arc<Mutex<HashMap<u64, Weak<dyn Source>>>>);

impl Receivers {
    pub(super) fn insert(&self, node: u64, source: &Arc<dyn Source>) {
        let mut sources = self.0.lock();
        sources.retain(|_, source| source.strong_count() > 0);
        sources.insert(node, Arc::downgrade(source));
    }

    pub fn get(&self, node: u64) -> Option<Arc<dyn Source>> {
        self.0.lock().get(&node)?.upgrade()
    }
}
