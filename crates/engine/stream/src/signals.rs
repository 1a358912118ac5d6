//! What operators tell meta, beside their rows: gathered per epoch into the barrier's report.

use std::sync::Arc;

use noetl_core::Error;
use noetl_pb::{BarrierReport, Node, RowError};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::Notify;

use crate::set_aside::Unsaved;

/// Errors past this many, for one operator in one epoch, are counted but not described.
const ERRORS_PER_EPOCH: usize = 1000;
const ERROR_TEXT_CHARS: usize = 500;

/// Collects what one operator reports to meta.
#[derive(Clone, Default)]
pub struct Signals {
    inner: Arc<Mutex<Inner>>,
    pub set_aside: Unsaved,
}

#[derive(Default)]
struct Inner {
    /// Absent in most epochs.
    pending: Option<Box<Pending>>,
    barrier_wanted: Arc<Notify>,
    /// The name of the operator's step, if it has changed since the operator was built.
    renamed_step: Option<String>,
}

#[derive(Default)]
struct Pending {
    report: BarrierReport,
    undescribed_errors: u64,
}

impl Signals {
    pub(crate) fn new(barrier_wanted: Arc<Notify>) -> Self {
        let signals = Self::default();
        signals.inner.lock().barrier_wanted = barrier_wanted;
        signals
    }

    /// Follows its operator into the next generation, where it runs `node` in place of `before`.
    pub(crate) fn move_to(&self, barrier_wanted: Arc<Notify>, before: &Node, node: &Node) {
        let mut inner = self.inner.lock();
        inner.barrier_wanted = barrier_wanted;
        if before.step != node.step {
            inner.renamed_step = Some(node.step.clone());
        }
    }

    fn pending(&self) -> MappedMutexGuard<'_, Pending> {
        MutexGuard::map(self.inner.lock(), |inner| &mut **inner.pending.get_or_insert_default())
    }

    /// The current name of the step that the operator's node is in.
    pub fn step_name(&self, node: &Node) -> String {
        self.inner.lock().renamed_step.as_ref().unwrap_or(&node.step).clone()
    }

    /// Asks for a barrier now instead of at the next tick.
    pub fn request_barrier(&self) {
        self.inner.lock().barrier_wanted.notify_one();
    }

    /// Called at a barrier: the node has more to do, and wants the next barrier at once.
    pub fn busy(&self, node: &Node) {
        self.report(|report| report.busy_nodes.push(node.id));
    }

    /// Records, for `noetl.errors`, a failure that `on_error: continue` got past.
    pub fn row_error(&self, node: &Node, error: &Error, row: &str) {
        let step = self.step_name(node);
        let mut pending = self.pending();
        if pending.report.errors.len() == ERRORS_PER_EPOCH {
            pending.undescribed_errors += 1;
            return;
        }
        pending.report.errors.push(RowError {
            step,
            message: error.message().chars().take(ERROR_TEXT_CHARS).collect(),
            row: row.chars().take(ERROR_TEXT_CHARS).collect(),
            ..RowError::default()
        });
    }

    /// Adds to this epoch's report.
    pub fn report(&self, add: impl FnOnce(&mut BarrierReport)) {
        add(&mut self.pending().report);
    }

    /// Ends the epoch.
    pub fn take_report(&self) -> BarrierReport {
        self.take_pending().unwrap_or_default()
    }

    /// Ends the epoch. `None` if the operator had nothing to say in it.
    pub(crate) fn take_pending(&self) -> Option<BarrierReport> {
        let Pending { mut report, undescribed_errors } = *self.inner.lock().pending.take()?;
        if let Some(last) = report.errors.last().filter(|_| undescribed_errors > 0) {
            let message = format!("{undescribed_errors} more errors in this epoch are not listed");
            report.errors.push(RowError { step: last.step.clone(), message, ..Default::default() });
        }
        Some(report)
    }
}
