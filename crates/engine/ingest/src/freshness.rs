//! Asks for barriers as often as a playbook's `freshness` says, but only while rows arrive.

use std::time::Duration;

use noetl_stream::Signals;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

pub(crate) struct Freshness {
    interval: Option<Duration>,
    signals: Signals,
    last_barrier: Instant,
    timer: Option<AbortOnDropHandle<()>>,
}

impl Freshness {
    pub(crate) fn new(interval: Option<Duration>, signals: &Signals) -> Self {
        Self { interval, signals: signals.clone(), last_barrier: Instant::now(), timer: None }
    }

    pub(crate) fn note_rows(&mut self) {
        let Some(interval) = self.interval.filter(|_| self.timer.is_none()) else { return };
        let (due, signals) = (self.last_barrier + interval, self.signals.clone());
        self.timer = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            signals.request_barrier();
        })));
    }

    pub(crate) fn note_barrier(&mut self) {
        (self.last_barrier, self.timer) = (Instant::now(), None);
    }
}
