//! The Schedules service.

use noetl_core::{Error, Result, now_micros};
use noetl_pb::{schedules_server::Schedules, *};
use noetl_schedule::Timetable;
use tonic::Request;

use super::{Reply, Service, reply};
use crate::state::{Op, Submit};

/// Adds its playbook's schedule to a submission. Only one that is `detached` starts it.
pub(super) fn with_schedule(
    submit: Submit,
    timetable: Option<Timetable>,
    detached: bool,
) -> Result<Submit> {
    let Some(timetable) = timetable.filter(|_| !submit.request.replay) else { return Ok(submit) };
    if detached && submit.request.follow {
        return Err(Error::invalid(
            "a run with --follow never ends, so its `schedule` would start no other: leave one of \
             them out",
        ));
    }
    let next_run_micros = timetable.next_after(now_micros())?;
    let (playbook, Timetable { cron, timezone }) = (submit.playbook.clone(), timetable);
    let schedule = Schedule { playbook, cron, timezone, next_run_micros, last_execution: 0 };
    Ok(Submit { schedule: Some(schedule), starts_schedule: detached, ..submit })
}

#[tonic::async_trait]
impl Schedules for Service {
    async fn submit_detached(&self, request: Request<SubmitRequest>) -> Reply<SubmitResponse> {
        self.submit_playbook(request, true).await
    }

    async fn list_schedules(
        &self,
        _: Request<ListSchedulesRequest>,
    ) -> Reply<ListSchedulesResponse> {
        self.read(|state| {
            let schedules = state.schedules.values().map(|record| record.schedule.clone());
            Ok(ListSchedulesResponse { schedules: schedules.collect() })
        })
        .await
    }

    async fn remove_schedule(
        &self,
        request: Request<RemoveScheduleRequest>,
    ) -> Reply<RemoveScheduleResponse> {
        self.propose(request, |request| Op::RemoveSchedule(request.playbook)).await?;
        reply(Ok(RemoveScheduleResponse {}))
    }
}
