//! Measures the time that an actor spends in each of its operators, without the time that it waits.
//!
//! The figures pace backfills, and stop a view that runs away.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use noetl_core::{Error, Result};
use parking_lot::Mutex;

/// An operator that has had the thread for this long gives it up when it next emits.
const TURN: Duration = Duration::from_millis(10);
/// A longer span between two readings counts as this much, since the process may have been frozen.
const LONGEST_SPAN: Duration = Duration::from_secs(2);

/// One actor's timer. Operators are named by their position in the actor's chain.
#[derive(Clone)]
pub(crate) struct Timer(Arc<Mutex<Times>>);

struct Times {
    running: Option<usize>,
    /// When time was last added to an operator.
    counted_until: Instant,
    turn_began: Instant,
    /// In this epoch, by operator.
    spent: Vec<Duration>,
    /// For each operator of a step that has a time limit, its place in `step_time_left`.
    limited: Vec<Option<usize>>,
    step_time_left: Vec<Duration>,
    limit: Duration,
}

impl Times {
    fn count(&mut self) -> Instant {
        let now = Instant::now();
        let span = (now - std::mem::replace(&mut self.counted_until, now)).min(LONGEST_SPAN);
        if let Some(operator) = self.running {
            self.spent[operator] += span;
            if let Some(step) = self.limited[operator] {
                self.step_time_left[step] = self.step_time_left[step].saturating_sub(span);
            }
        }
        now
    }
}

impl Timer {
    /// `limited_steps` has, for each operator, its step if that may work for only `limit` in an epoch.
    pub(crate) fn new(limited_steps: &[Option<&str>], limit: Duration) -> Self {
        let mut firsts = HashMap::default();
        let limited = (limited_steps.iter().enumerate())
            .map(|(operator, step)| step.map(|step| *firsts.entry(step).or_insert(operator)));
        Self(Arc::new(Mutex::new(Times {
            running: None,
            counted_until: Instant::now(),
            turn_began: Instant::now(),
            spent: vec![Duration::ZERO; limited_steps.len()],
            limited: limited.collect(),
            step_time_left: vec![limit; limited_steps.len()],
            limit,
        })))
    }

    /// Runs the actor. Only the time in which it has the thread is counted.
    pub(crate) async fn measure<T>(&self, actor: impl Future<Output = T>) -> T {
        let mut actor = pin!(actor);
        poll_fn(|context| {
            let mut times = self.0.lock();
            times.turn_began = Instant::now();
            times.counted_until = times.turn_began;
            drop(times);
            let polled = actor.as_mut().poll(context);
            self.0.lock().count();
            polled
        })
        .await
    }

    /// Counts time for another operator from now on, and returns the one that was running.
    pub(crate) fn switch_to(&self, operator: Option<usize>) -> Option<usize> {
        let mut times = self.0.lock();
        times.count();
        std::mem::replace(&mut times.running, operator)
    }

    /// Called whenever the running operator emits, which even one that runs away does often. It
    /// fails if the step is past its limit, and else lets other actors run, or this one be stopped.
    pub(crate) async fn check(&self) -> Result<()> {
        let is_turn_over = {
            let mut times = self.0.lock();
            let now = times.count();
            let step = times.running.and_then(|operator| times.limited[operator]);
            if step.is_some_and(|step| times.step_time_left[step].is_zero()) {
                return Err(Error::exhausted(format!(
                    "it worked for over {} s on the changes of one commit, and held up every \
                     write; the limit is NOETL_VIEW_TIMEOUT_S",
                    times.limit.as_secs()
                ))
                .with_sqlstate("54000"));
            }
            now - times.turn_began > TURN
        };
        if is_turn_over {
            yield_thread().await;
        }
        Ok(())
    }

    /// Returns each operator's time in the epoch, and starts the next.
    pub(crate) fn end_epoch(&self) -> Vec<Duration> {
        let times = &mut *self.0.lock();
        times.step_time_left.fill(times.limit);
        times.spent.iter_mut().map(std::mem::take).collect()
    }
}

/// Goes to the back of the thread's queue, where an idle thread can take it. Tokio's `yield_now`
/// hides a task until its thread has run everything else, which leaves the other cores waiting.
pub(crate) async fn yield_thread() {
    let mut queued = false;
    poll_fn(|context| {
        if std::mem::replace(&mut queued, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
