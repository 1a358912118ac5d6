//! The Executions service.

use noetl_core::{Error, MB, Result};
use noetl_net::{set_parent, traceparent};
use noetl_pb::{executions_server::Executions, *};
use prost::Message;
use tonic::Request;
use tracing::{Instrument, info_span};

use super::{Replies, Reply, Service, call_id, playbook, reply, schedules, settle, within};
use crate::state::{ExecutionRecord, Op, SetStatus, State, Submit};

const MAX_REQUEST_BYTES: u64 = 4 * MB;

fn summary(state: &State, id: u64) -> Result<Execution> {
    Ok(state.describe(state.execution(id)?, false))
}

/// The request that runs a playbook's live version again.
fn request_to_refresh(state: &State, playbook: &str, step: &str) -> Result<SubmitRequest> {
    let live = state.live_request(playbook).filter(|(_, request)| !request.replay);
    let (record, request) =
        live.ok_or_else(|| Error::invalid(format!("no playbook named `{playbook}` has run")))?;
    let planned = state.pipeline_named(playbook).and_then(|own| own.definition.step(step));
    if !planned.is_some_and(|step| step.kind() == StepKind::Table && !step.upstream.is_empty()) {
        let message = format!("`{playbook}` has no table `{step}` that another step feeds");
        return Err(Error::invalid(message));
    }
    let follow = request.follow && record.is_unfinished() && !record.dormant;
    let mut own = state.unfinished().filter(|other| other.execution.playbook == playbook);
    let may_stay = |other: &ExecutionRecord| {
        other.execution.id == record.execution.id
            && follow
            && other.execution.status() == ExecutionStatus::Running
    };
    match own.find(|other| !may_stay(other)).map(|other| other.execution.id) {
        Some(id) => Err(Error::failed(format!(
            "execution {id} is unfinished: let it end or follow its sources, or cancel it, first"
        ))),
        None => Ok(SubmitRequest { fresh: false, follow, ..request.clone() }),
    }
}

impl Service {
    async fn set_status(
        &self,
        request: Request<ExecutionRequest>,
        status: ExecutionStatus,
    ) -> Reply<Execution> {
        let (leader, execution) = (self.leader()?, request.get_ref().id);
        let change = request.map(|_| SetStatus { execution, status: status.into() });
        self.propose(change, Op::SetStatus).await?;
        if status == ExecutionStatus::Paused {
            let pipeline = summary(&leader.state(), execution)?.pipeline;
            settle(leader.checkpoint(pipeline).await)?;
        }
        reply(summary(&leader.state(), execution))
    }

    pub(super) async fn submit_playbook(
        &self,
        request: Request<SubmitRequest>,
        detached: bool,
    ) -> Reply<SubmitResponse> {
        let (leader, call) = (self.leader()?, call_id(&request));
        within(
            "the playbook with its workload",
            request.get_ref().encoded_len(),
            MAX_REQUEST_BYTES,
        )?;
        let span = info_span!("submit", playbook = tracing::field::Empty);
        let caller = request.metadata().get("traceparent").and_then(|value| value.to_str().ok());
        set_parent(&span, caller.unwrap_or_default());

        let request = request.into_inner();
        let workers: Vec<_> = leader.state().workers.values().map(|w| w.info.clone()).collect();
        let (playbook, timetable) = playbook::accept(&self.0.security, &workers, &request).await?;
        span.record("playbook", &playbook);
        let traceparent = span.in_scope(traceparent);
        let submit = Submit { playbook, request, traceparent, beside: true, ..Submit::default() };
        let submit = schedules::with_schedule(submit, timetable, detached)?;
        let outcome = settle(leader.propose_for(call, Op::Submit(submit)).instrument(span).await)?;
        let execution = Some(summary(&leader.state(), outcome.id)?);
        let (resumed, submit_again) = (outcome.resumed, outcome.submit_again);
        reply(Ok(SubmitResponse { execution, resumed, submit_again }))
    }
}

#[tonic::async_trait]
impl Executions for Service {
    async fn submit(&self, request: Request<SubmitRequest>) -> Reply<SubmitResponse> {
        self.submit_playbook(request, false).await
    }

    async fn refresh(&self, request: Request<RefreshRequest>) -> Reply<Execution> {
        let (leader, call) = (self.leader()?, call_id(&request));
        let RefreshRequest { playbook, step } = request.into_inner();
        let request = request_to_refresh(&leader.state(), &playbook, &step)?;
        let submit = Submit { playbook, request, beside: true, refresh: step, ..Submit::default() };
        let outcome = settle(leader.propose_for(call, Op::Submit(submit)).await)?;
        reply(summary(&leader.state(), outcome.id))
    }

    async fn get(&self, request: Request<ExecutionRequest>) -> Reply<Execution> {
        self.read(|state| Ok(state.describe(state.execution(request.get_ref().id)?, true))).await
    }

    async fn list(&self, _: Request<ListExecutionsRequest>) -> Reply<ListExecutionsResponse> {
        self.read(|state| {
            let newest_first = (state.executions.values().rev())
                .filter(|record| !Execution::is_for_connector(record.execution.id));
            let executions = newest_first.map(|record| state.describe(record, false)).collect();
            Ok(ListExecutionsResponse { executions })
        })
        .await
    }

    type WatchStream = Replies<Execution>;

    async fn watch(&self, request: Request<ExecutionRequest>) -> Reply<Replies<Execution>> {
        let id = request.get_ref().id;
        let mut sent = None;
        self.stream(move |state| {
            let now = summary(state, id);
            let last = !now.as_ref().is_ok_and(|execution| !execution.status().is_final());
            (sent.replace(now.clone()).as_ref() != Some(&now)).then_some((now, last))
        })
        .await
    }

    async fn pause(&self, request: Request<ExecutionRequest>) -> Reply<Execution> {
        self.set_status(request, ExecutionStatus::Paused).await
    }

    async fn resume(&self, request: Request<ExecutionRequest>) -> Reply<Execution> {
        self.set_status(request, ExecutionStatus::Running).await
    }

    async fn cancel(&self, request: Request<ExecutionRequest>) -> Reply<Execution> {
        self.set_status(request, ExecutionStatus::Cancelled).await
    }

    async fn history(&self, _: Request<HistoryRequest>) -> Reply<HistoryResponse> {
        self.read(|State { history, .. }| {
            Ok(HistoryResponse {
                events: history.events.values().cloned().collect(),
                commands: history.commands.values().cloned().collect(),
                errors: history.errors.values().cloned().collect(),
            })
        })
        .await
    }

    async fn drive(&self, request: Request<DriveRequest>) -> Reply<DriveResponse> {
        within("the driver's report", request.get_ref().encoded_len(), MAX_REQUEST_BYTES)?;
        reply(Ok(DriveResponse { revision: self.propose(request, Op::Drive).await?.revision }))
    }
}
