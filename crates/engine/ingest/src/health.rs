//! How the sources and sinks on a worker are doing, and how long each waits after a failure.
//!
//! Each is known by its plan node, which outlasts deployments and executions. The worker sends
//! [`Monitor::report`] to meta with each heartbeat.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use noetl_connect::Backlog;
use noetl_core::{Error, ErrorKind, Lag, now_micros};
use noetl_pb::{StepHealth, StepKind, StepState};
use parking_lot::Mutex;

/// The pause doubles from the first to the longest: for an error that may pass, and for any other.
const RETRYING_PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(5)];
const FAILED_PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(30)];
/// Between warnings: of a new outage, and of one that goes on.
const WARNING_INTERVALS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];
/// A step's last error is kept for this long with nothing running it, as between two deployments.
const KEPT_UNUSED: Duration = Duration::from_secs(10);
const ERROR_CHARS: usize = 1000;

/// Whether an error may go away with no change to the playbook or its rows. A refused credential
/// may, since it is read again for each attempt.
pub fn may_pass(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Denied)
}

/// One for each worker. Each step is here with when it was last seen in use.
#[derive(Clone, Default)]
pub struct Monitor(Arc<Mutex<HashMap<u64, (Health, Instant)>>>);

impl Monitor {
    /// The step is reported for as long as what this returns is kept.
    pub fn step(&self, node: u64, kind: StepKind, pipeline: &str, step: &str) -> Health {
        let new = || {
            let (pipeline, step) = (pipeline.to_owned(), step.to_owned());
            let tracked = Tracked { pipeline, step, kind, ..Tracked::default() };
            (Health(Arc::new(Mutex::new(tracked))), Instant::now())
        };
        self.0.lock().entry(node).or_insert_with(new).0.clone()
    }

    pub fn report(&self) -> BTreeMap<u64, StepHealth> {
        let mut report = BTreeMap::new();
        self.0.lock().retain(|node, (health, used)| {
            if Arc::strong_count(&health.0) > 1 {
                *used = Instant::now();
                report.insert(*node, health.0.lock().report());
            }
            used.elapsed() < KEPT_UNUSED
        });
        report
    }
}

/// One source or sink. Clones share it.
#[derive(Clone)]
pub struct Health(Arc<Mutex<Tracked>>);

#[derive(Default)]
struct Tracked {
    pipeline: String,
    step: String,
    kind: StepKind,
    shown: StepHealth,
    failing_since: Option<Instant>,
    reading_since: Option<Instant>,
    /// Against the server's log.
    lag: Lag,
    /// The age of the oldest unread entry when that log was last looked at.
    log_lag: Duration,
    /// Of a stream's partitions that this worker reads: the offset and the lag.
    partitions: BTreeMap<u32, (u64, Duration)>,
    last_warning: Option<Instant>,
    /// The log has been told of the current outage.
    warned: bool,
}

impl Tracked {
    fn report(&self) -> StepHealth {
        let waits = [self.failing_since, self.reading_since].into_iter().flatten();
        let lags = self.partitions.values().map(|(_, lag)| *lag);
        let lag = waits.map(|since| since.elapsed()).chain(lags).fold(self.log_lag, Duration::max);
        let offsets = self.partitions.iter().map(|(partition, (offset, _))| (*partition, *offset));
        StepHealth {
            lag_micros: lag.as_micros() as u64,
            offsets: offsets.collect(),
            ..self.shown.clone()
        }
    }
}

impl Health {
    /// Notes a failed attempt, with no word in the log.
    pub fn stopped(&self, error: &Error) {
        let tracked = &mut *self.0.lock();
        let shown = &mut tracked.shown;
        shown.set_state(if may_pass(error) { StepState::Retrying } else { StepState::Failed });
        shown.failures = shown.failures.saturating_add(1);
        shown.last_error = error.message().chars().take(ERROR_CHARS).collect();
        shown.last_error_micros = Some(now_micros());
        tracked.failing_since.get_or_insert_with(Instant::now);
    }

    /// Notes a failed attempt that will be followed by another, and returns how long to wait first.
    pub fn failed(&self, error: &Error) -> Duration {
        self.stopped(error);
        let tracked = &mut *self.0.lock();
        let Tracked { pipeline, step, kind, shown, .. } = tracked;
        let ([first, longest], what) = match may_pass(error) {
            true => (RETRYING_PAUSES, "is retrying"),
            false => (FAILED_PAUSES, "has failed, and will be tried again"),
        };
        let pause = longest.min(first * (1 << shown.failures.saturating_sub(1).min(16)));
        let interval = WARNING_INTERVALS[usize::from(tracked.warned)];
        if tracked.last_warning.is_none_or(|last| last.elapsed() > interval) {
            (tracked.last_warning, tracked.warned) = (Some(Instant::now()), true);
            let (kind, failures, error) = (kind.word(), shown.failures, &shown.last_error);
            tracing::warn!(pipeline, step, failures, %error, "a {kind} {what}");
        }
        pause
    }

    pub(crate) fn failing_for(&self) -> Duration {
        self.0.lock().failing_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn succeeded(&self) {
        let tracked = &mut *self.0.lock();
        tracked.failing_since = None;
        tracked.shown.set_state(StepState::Running);
        let failures = std::mem::take(&mut tracked.shown.failures);
        if std::mem::take(&mut tracked.warned) {
            let Tracked { pipeline, step, kind, .. } = tracked;
            tracing::info!(pipeline, step, failures, "a {} has recovered", kind.word());
        }
    }

    /// A source is behind for as long as it has not finished a read.
    pub(crate) fn set_reading(&self, is_reading: bool) {
        let since = &mut self.0.lock().reading_since;
        *since = is_reading.then(|| since.unwrap_or_else(Instant::now));
    }

    /// `None` once the partition is no longer read here.
    pub(crate) fn set_partition(&self, partition: u32, offset_and_lag: Option<(u64, Duration)>) {
        let partitions = &mut self.0.lock().partitions;
        match offset_and_lag {
            Some(now) => partitions.insert(partition, now),
            None => partitions.remove(&partition),
        };
    }

    pub(crate) fn set_backlog(&self, backlog: Backlog) {
        let (tracked, now) = (&mut *self.0.lock(), Instant::now());
        tracked.lag.observe(backlog.end, backlog.acknowledged, now);
        tracked.log_lag = tracked.lag.behind_since().map_or(Duration::ZERO, |since| now - since);
        tracked.shown.lag_bytes = Some(backlog.end.saturating_sub(backlog.acknowledged));
        tracked.shown.retained_bytes = Some(backlog.end.saturating_sub(backlog.retained_from));
        tracked.shown.position = backlog.position;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_a_limit_and_a_success_keeps_only_the_last_error() {
        let monitor = Monitor::default();
        let health = monitor.step(7, StepKind::Source, "p", "s");
        let pauses: Vec<_> = (0..100).map(|_| health.failed(&Error::unavailable("down"))).collect();
        assert_eq!([pauses[0], pauses[99]], RETRYING_PAUSES);
        assert_eq!(monitor.report()[&7].state(), StepState::Retrying);

        health.succeeded();
        let shown = &monitor.report()[&7];
        assert_eq!((shown.state(), shown.failures), (StepState::Running, 0));
        assert_eq!(shown.last_error, "down");
        drop(health);
        assert!(monitor.report().is_empty());
    }
}
