//! The one memory budget that a worker's operators and their unsaved writes share.
//!
//! Past half of it, actors evict clean state at each barrier. Past all of it, sources slow to one
//! chunk an epoch and ask for a barrier, which turns dirty state into clean state. An epoch that
//! goes on growing, such as a large transaction, makes operators spill.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use noetl_core::MemoryLimit;

#[derive(Clone)]
pub struct MemoryBudget(Arc<Budget>);

struct Budget {
    limit: MemoryLimit,
    bytes: usize,
    used_bytes: AtomicUsize,
    spill_folder: Box<Path>,
}

impl Default for MemoryBudget {
    fn default() -> Self {
        Self::within(MemoryLimit::AMPLE, &std::env::temp_dir())
    }
}

impl MemoryBudget {
    /// The operators' share of a process's limit.
    pub fn within(limit: MemoryLimit, spill_folder: &Path) -> Self {
        let (bytes, spill_folder) = (limit.operators() as usize, spill_folder.into());
        Self(Arc::new(Budget { limit, bytes, used_bytes: AtomicUsize::new(0), spill_folder }))
    }

    pub fn used_bytes(&self) -> usize {
        self.0.used_bytes.load(Relaxed)
    }

    pub fn limit(&self) -> MemoryLimit {
        self.0.limit
    }

    /// What one operator may load at once. It goes through anything larger in steps.
    pub fn working_bytes(&self) -> usize {
        self.0.bytes / 8
    }

    pub fn spill_folder(&self) -> &Path {
        &self.0.spill_folder
    }

    pub(crate) fn share(&self) -> MemoryShare {
        MemoryShare { budget: self.clone(), bytes: 0 }
    }

    pub(crate) fn should_evict(&self) -> bool {
        self.used_bytes() > self.0.bytes / 2
    }

    pub(crate) fn is_spent(&self, buffered_bytes: usize) -> bool {
        self.used_bytes() + buffered_bytes > self.0.bytes
    }
}

/// One operator's part of the budget, given back when it is dropped.
pub(crate) struct MemoryShare {
    budget: MemoryBudget,
    bytes: usize,
}

impl MemoryShare {
    pub(crate) fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            // Wrapping makes one addition serve for growing and for shrinking.
            self.budget.0.used_bytes.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
            self.bytes = bytes;
        }
    }

    /// Small state stays, as evicting it would free little and cost reads, until there is so much
    /// of it that it fills the budget.
    pub(crate) fn is_worth_evicting(&self) -> bool {
        self.bytes > self.budget.0.bytes / 1024 || self.budget.is_spent(0)
    }

    /// Large operators spill first, since each spill has a cost of its own.
    pub(crate) fn must_spill(&self) -> bool {
        let (used, budget) = (self.budget.used_bytes(), self.budget.0.bytes);
        used > budget && self.bytes > budget / 16 || used > 2 * budget && self.bytes > budget / 256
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
    fn small_state_gives_way_only_once_it_fills_the_budget() {
        let budget = MemoryBudget::within(MemoryLimit::new(10 << 20), Path::new(""));
        let (mut others, mut share) = (budget.share(), budget.share());
        let mut verdicts = |others_bytes, own_bytes| {
            others.set(others_bytes);
            share.set(own_bytes);
            (share.is_worth_evicting(), share.must_spill())
        };
        assert_eq!(verdicts(900_000, 500), (false, false));
        assert_eq!(verdicts(900_000, 100_000), (true, false));
        assert_eq!(verdicts(1_500_000, 500), (true, false));
        assert_eq!(verdicts(1_500_000, 5000), (true, false));
        assert_eq!(verdicts(1_500_000, 100_000), (true, true));
        assert_eq!(verdicts(2_500_000, 5000), (true, true));
    }
}
