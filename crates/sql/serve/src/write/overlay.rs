//! Each table's writes that the pipeline has taken and not yet committed.
//!
//! A statement holds its locks only until the pipeline has its rows, not until they commit.
//! So the next statement reads the committed rows with these laid over them. It reads the overlay
//! first and the committed version second, and a write leaves the overlay only once it is
//! committed, so it misses none.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use futures::future::{BoxFuture, Shared};
use noetl_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::{Changes, keys::KeySet, locks::Locks};

/// Ends when a statement is committed.
pub(super) type Commit = Shared<BoxFuture<'static, Result<()>>>;

/// By the node that stores the table.
#[derive(Default)]
pub(crate) struct Overlays(Mutex<HashMap<u64, Arc<Overlay>>>);

impl Overlays {
    pub(super) fn of(&self, node: u64) -> Arc<Overlay> {
        let mut tables = self.0.lock();
        tables.retain(|_, table| {
            Arc::strong_count(table) > 1 || !table.pending.lock().statements.is_empty()
        });
        tables.entry(node).or_default().clone()
    }
}

#[derive(Default)]
pub(super) struct Overlay {
    pub locks: Locks,
    /// Held while a statement goes to the pipeline and is pushed here, so both have one order.
    pub handover: tokio::sync::Mutex<()>,
    pending: Mutex<Pending>,
}

#[derive(Default)]
struct Pending {
    generation: u64,
    /// Oldest first.
    statements: VecDeque<Statement>,
}

struct Statement {
    changes: Arc<Changes>,
    /// `None` if it locked the whole table.
    keys: Option<KeySet>,
    commit: Commit,
}

impl Overlay {
    /// The uncommitted statements of a generation that may have written these keys, or any if none
    /// are given, and the commit of the last.
    pub(super) fn pending(
        &self,
        generation: u64,
        keys: Option<&KeySet>,
    ) -> Result<(Vec<Arc<Changes>>, Option<Commit>)> {
        let mut pending = self.pending.lock();
        if generation < pending.generation {
            return Err(Error::conflict("the pipeline has been deployed again"));
        }
        if generation > pending.generation {
            *pending = Pending { generation, statements: VecDeque::new() };
        }
        let mut statements = pending.statements.iter().filter(|statement| {
            statement.keys.as_ref().zip(keys).is_none_or(|(its, keys)| !its.is_disjoint(keys))
        });
        let changes = statements.clone().map(|statement| statement.changes.clone()).collect();
        Ok((changes, statements.next_back().map(|statement| statement.commit.clone())))
    }

    /// Waits for the uncommitted statements whose rows are on disk, where they cannot be laid over
    /// others. The caller holds a lock, so no more can come.
    pub(super) async fn until_spills_commit(&self, generation: u64) -> Result<()> {
        let last = {
            let pending = self.pending.lock();
            let statements = pending.statements.iter().filter(|_| pending.generation == generation);
            let mut spilled =
                statements.filter(|statement| statement.changes.in_memory().is_none());
            spilled.next_back().map(|last| (last.changes.clone(), last.commit.clone()))
        };
        let Some((changes, commit)) = last else { return Ok(()) };
        commit.await.map_err(|error| error.with_kind(ErrorKind::Conflict))?;
        self.committed(&changes);
        Ok(())
    }

    pub(super) fn push(
        &self,
        generation: u64,
        changes: Arc<Changes>,
        keys: Option<KeySet>,
        commit: Commit,
    ) {
        let mut pending = self.pending.lock();
        // A writer of other keys may have begun the next generation, in which this one is unknown.
        if pending.generation == generation {
            pending.statements.push_back(Statement { changes, keys, commit });
        }
    }

    /// Forgets a committed statement, and the earlier ones, whose rows would otherwise hide its own.
    pub(super) fn committed(&self, changes: &Arc<Changes>) {
        let statements = &mut self.pending.lock().statements;
        if let Some(last) = statements.iter().position(|kept| Arc::ptr_eq(&kept.changes, changes)) {
            statements.drain(..=last);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn push(overlay: &Overlay) -> Arc<Changes> {
        let changes = Arc::<Changes>::default();
        overlay.push(1, changes.clone(), None, futures::future::pending().boxed().shared());
        changes
    }

    #[test]
    fn a_commit_takes_earlier_writes_with_it_and_a_new_generation_takes_all() {
        let overlay = Overlay::default();
        overlay.pending(1, None).unwrap();
        let [first, second, third] = [(); 3].map(|()| push(&overlay));
        overlay.committed(&second);
        overlay.committed(&first);
        assert!(
            matches!(&overlay.pending(1, None).unwrap().0[..], [left] if Arc::ptr_eq(left, &third))
        );
        assert!(overlay.pending(2, None).unwrap().0.is_empty());
        assert!(overlay.pending(1, None).is_err());
    }
}
