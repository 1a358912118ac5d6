//! How current this worker's view is, and whether it wants the commits of every pipeline.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// After SQL or a subscriber has read, the worker follows every pipeline for this long.
const READS_EXPECTED_FOR: Duration = Duration::from_secs(30);
/// Otherwise it catches up this often, since meta keeps the runs that its old view names.
const CATCH_UP_EVERY: Duration = Duration::from_secs(10);

pub(crate) struct Currency(Mutex<Times>);

struct Times {
    /// The view has everything that was committed before this.
    current_as_of: Instant,
    last_read: Option<Instant>,
    is_cut_off: bool,
    /// The view is older than it would be if the worker had kept asking.
    has_rested: bool,
}

impl Default for Currency {
    fn default() -> Self {
        Self(Mutex::new(Times {
            current_as_of: Instant::now(),
            last_read: None,
            is_cut_off: false,
            has_rested: false,
        }))
    }
}

impl Currency {
    pub(crate) fn staleness(&self) -> Duration {
        self.0.lock().current_as_of.elapsed()
    }

    pub(crate) fn note_current(&self, as_of: Instant) {
        let mut times = self.0.lock();
        times.current_as_of = as_of.max(times.current_as_of);
        times.has_rested = false;
    }

    pub(crate) fn note_read(&self) {
        self.0.lock().last_read = Some(Instant::now());
    }

    /// Whether a read should wait for meta first. It does not while meta is known to be away.
    pub(crate) fn should_catch_up(&self, is_partial: bool) -> bool {
        let times = self.0.lock();
        (is_partial || times.has_rested) && !times.is_cut_off
    }

    pub(crate) fn wants_everything(&self) -> bool {
        self.0.lock().last_read.is_some_and(|read| read.elapsed() < READS_EXPECTED_FOR)
    }

    /// Whether a view that leaves pipelines out can stay as it is for now.
    pub(crate) fn may_rest(&self) -> bool {
        let rests = !self.wants_everything() && self.staleness() < CATCH_UP_EVERY;
        self.0.lock().has_rested |= rests;
        rests
    }

    /// Returns whether that is news.
    pub(crate) fn set_cut_off(&self, is_cut_off: bool) -> bool {
        std::mem::replace(&mut self.0.lock().is_cut_off, is_cut_off) != is_cut_off
    }
}
