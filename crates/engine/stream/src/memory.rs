//! The one memory budget that a worker's operators and their unsaved writes share.
//!
//! Past half of it, actors evict clean state at each barrier. Past all of it, sources slow to one
//! chunk an epoch and ask for a barrier, which turns dirty state into clean state.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

#[derive(Clone)]
pub struct MemoryBudget {
    limit_bytes: usize,
    used_bytes: Arc<AtomicUsize>,
}

impl MemoryBudget {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, used_bytes: Arc::default() }
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    pub(crate) fn share(&self) -> MemoryShare {
        MemoryShare { budget: self.clone(), bytes: 0 }
    }
}

/// One actor's part of the budget, given back when it is dropped.
pub(crate) struct MemoryShare {
    budget: MemoryBudget,
    bytes: usize,
}

impl MemoryShare {
    pub(crate) fn set(&mut self, bytes: usize) {
        // Wrapping makes one addition serve for growing and for shrinking.
        self.budget.used_bytes.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
        self.bytes = bytes;
    }

    pub(crate) fn should_evict(&self) -> bool {
        self.budget.used_bytes() > self.budget.limit_bytes / 2
    }

    pub(crate) fn is_spent(&self, buffered_bytes: usize) -> bool {
        self.budget.used_bytes() + buffered_bytes > self.budget.limit_bytes
    }

    /// Small state stays, as evicting it would free little and cost reads, until there is so much
    /// of it that it fills the budget.
    pub(crate) fn is_worth_evicting(&self, operator_bytes: usize) -> bool {
        operator_bytes > self.budget.limit_bytes / 1024 || self.is_spent(0)
    }
}

impl Drop for MemoryShare {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_state_is_evicted_once_it_fills_the_budget() {
        let mut share = MemoryBudget::new(1 << 20).share();
        share.set(900_000);
        assert!(share.is_worth_evicting(2000) && !share.is_worth_evicting(500));
        share.set(3000 * 500);
        assert!(share.is_worth_evicting(500));
    }
}
