//! What operators tell meta, beside their rows: gathered per epoch into the barrier's report.

use std::sync::Arc;

use noetl_core::Error;
use noetl_proto::{BarrierReport, Node, RowError};
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Errors past this many, for one actor in one epoch, are counted but not described.
const ERRORS_PER_EPOCH: usize = 1000;
const ERROR_TEXT_CHARS: usize = 500;

/// Collects what one actor's operators report to meta.
#[derive(Clone, Default)]
pub struct Signals {
    pending: Arc<Mutex<Pending>>,
    barrier_wanted: Arc<Notify>,
}

#[derive(Default)]
struct Pending {
    report: BarrierReport,
    undescribed_errors: u64,
}

impl Signals {
    pub(crate) fn new(barrier_wanted: Arc<Notify>) -> Self {
        Self { pending: Arc::default(), barrier_wanted }
    }

    /// Asks for a barrier now instead of at the next tick.
    pub fn request_barrier(&self) {
        self.barrier_wanted.notify_one();
    }

    /// Called at a barrier: the node has more to do, and wants the next barrier at once.
    pub fn busy(&self, node: &Node) {
        self.report(|report| report.busy_nodes.push(node.id));
    }

    /// Records, for `noetl.errors`, a failure that `on_error: continue` got past.
    pub fn row_error(&self, node: &Node, error: &Error, row: &str) {
        let mut pending = self.pending.lock();
        if pending.report.errors.len() == ERRORS_PER_EPOCH {
            pending.undescribed_errors += 1;
            return;
        }
        pending.report.errors.push(RowError {
            step: node.step.clone(),
            message: error.message().chars().take(ERROR_TEXT_CHARS).collect(),
            row: row.chars().take(ERROR_TEXT_CHARS).collect(),
            ..RowError::default()
        });
    }

    /// Adds to this epoch's report.
    pub fn report(&self, add: impl FnOnce(&mut BarrierReport)) {
        add(&mut self.pending.lock().report);
    }

    /// Ends the epoch.
    pub fn take_report(&self) -> BarrierReport {
        let Pending { mut report, undescribed_errors } = std::mem::take(&mut *self.pending.lock());
        if let Some(last) = report.errors.last().filter(|_| undescribed_errors > 0) {
            let message = format!("{undescribed_errors} more errors in this epoch are not listed");
            report.errors.push(RowError { step: last.step.clone(), message, ..Default::default() });
        }
        report
    }
}
