//! Starts the runs of schedules as they fall due.

use std::{sync::Arc, time::Duration};

use noetl_core::now_micros;
use noetl_schedule::Timetable;

use super::Leader;
use crate::state::{Op, RunSchedule};

/// Reading the clock often, in place of one long sleep, also follows a clock that is set.
const CHECK_EVERY: Duration = Duration::from_millis(100);

impl Leader {
    pub(super) async fn run_schedules(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let due: Vec<_> = self.state().due_schedules(now_micros()).cloned().collect();
            for due in due {
                let playbook = due.playbook.clone();
                let timetable =
                    Timetable { cron: due.cron.clone(), timezone: due.timezone.clone() };
                // Counted from now and not from when it was due, so that missed runs become one.
                let next_run_micros = timetable.next_after(now_micros()).unwrap_or_else(|error| {
                    tracing::error!(playbook, %error, "a schedule has no next run");
                    None
                });
                match self.propose(Op::RunSchedule(RunSchedule { due, next_run_micros })).await {
                    Ok(outcome) if outcome.id == 0 => {}
                    Ok(outcome) => {
                        tracing::info!(playbook, execution = outcome.id, "a scheduled run starts")
                    }
                    Err(error) => {
                        tracing::warn!(playbook, %error, "a scheduled run could not start")
                    }
                }
            }
        }
    }
}
