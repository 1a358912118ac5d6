//! Schedules: for each playbook that has one, the submission to repeat and when it is next due.
//!
//! The leader works the times out. One log entry both starts a run and moves its schedule on, so
//! no crash or change of leader can lose a run or start it twice.

use noetl_core::{Error, Result};
use noetl_pb::{Execution, Schedule, SubmitRequest};
use prost::Message;

use super::{Outcome, State, Submit};

const MAX_SCHEDULES: usize = 1000;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct ScheduleRecord {
    #[prost(message, required, tag = "1")]
    pub schedule: Schedule,
    #[prost(message, required, tag = "2")]
    pub request: SubmitRequest,
    /// The execution that it was submitted with, until that has ended. Else 0.
    #[prost(uint64, tag = "3")]
    pub first_execution: u64,
    /// The schedule that it replaced, which comes back unless that execution stores its plan.
    #[prost(message, optional, boxed, tag = "4")]
    pub replaced: Option<Box<ScheduleRecord>>,
}

/// Starts the run of a schedule that is due.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct RunSchedule {
    /// The schedule as the leader saw it. Nothing happens if it has changed since.
    #[prost(message, required, tag = "1")]
    pub due: Schedule,
    #[prost(int64, optional, tag = "2")]
    pub next_run_micros: Option<i64>,
}

impl State {
    /// Starts or resumes an execution, and makes the playbook's schedule match the submission.
    pub(super) fn submit_and_schedule(
        &mut self,
        submit: Submit,
        now: i64,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let playbook = submit.playbook.clone();
        let last = self.schedules.get(&playbook);
        if submit.starts_schedule && last.is_none() && self.schedules.len() >= MAX_SCHEDULES {
            return Err(Error::exhausted(format!("there are {MAX_SCHEDULES} schedules already")));
        }
        // Running the same text by hand, perhaps with other values, is no change to the schedule. A
        // new text is, or the next scheduled run would undo the edit.
        let is_edit = last.is_some_and(|last| last.request.playbook != submit.request.playbook);
        let change = (submit.starts_schedule || is_edit && submit.refresh.is_empty())
            .then(|| (submit.schedule.clone(), submit.request.clone()));
        self.submit(submit, now, outcome);
        let Some((schedule, request)) = change.filter(|_| !outcome.submit_again) else {
            return Ok(());
        };

        let last = self.schedules.remove(&playbook);
        let Some(schedule) = schedule else { return Ok(()) };
        // One whose own first execution has not ended may yet fail too.
        let replaced = last.and_then(|last| match last.first_execution {
            0 => Some(Box::new(last)),
            _ => last.replaced,
        });
        let record = ScheduleRecord {
            schedule: Schedule { last_execution: outcome.id, ..schedule },
            request: SubmitRequest { fresh: false, follow: false, ..request },
            first_execution: outcome.id,
            replaced,
        };
        self.schedules.insert(playbook, record);
        Ok(())
    }

    /// Called when an execution ends. An edit that never went live leaves the last schedule in force.
    pub(super) fn confirm_schedule(&mut self, ended: &Execution) {
        let record = self.schedules.get_mut(&ended.playbook);
        let Some(record) = record.filter(|record| record.first_execution == ended.id) else {
            return;
        };
        record.first_execution = 0;
        let replaced = record.replaced.take();
        let is_invalid = ended.failure.as_ref().is_some_and(|failure| failure.invalid);
        match replaced {
            Some(replaced) if is_invalid || ended.pipeline == 0 => *record = *replaced,
            None if is_invalid => _ = self.schedules.remove(&ended.playbook),
            _ => {}
        }
    }

    /// The schedules whose time has come, and whose playbook has no unfinished execution.
    pub(crate) fn due_schedules(&self, now: i64) -> impl Iterator<Item = &Schedule> {
        self.schedules.values().map(|record| &record.schedule).filter(move |schedule| {
            schedule.next_run_micros.is_some_and(|next| next <= now)
                && self.unfinished().all(|record| record.execution.playbook != schedule.playbook)
        })
    }

    pub(super) fn run_schedule(&mut self, run: RunSchedule, now: i64, outcome: &mut Outcome) {
        let RunSchedule { due, next_run_micros } = run;
        if !self.due_schedules(now).any(|schedule| *schedule == due) {
            return;
        }
        let playbook = due.playbook.clone();
        let request = self.schedules[&playbook].request.clone();
        self.submit(
            Submit { playbook: playbook.clone(), request, ..Submit::default() },
            now,
            outcome,
        );
        let schedule = Schedule { next_run_micros, last_execution: outcome.id, ..due };
        self.schedules.entry(playbook).and_modify(|record| record.schedule = schedule);
    }
}
