//! Drives the executions that meta has leased to this worker: plain steps, planning, reads and
//! sinks. A driver keeps its progress in meta, so any worker can carry on from it after a crash.

mod change;
pub(crate) mod connector;
pub(crate) mod diff;
pub(crate) mod discover;
mod drain;
mod leases;
pub(crate) mod net_changes;
pub(crate) mod netting;
mod ordered;
mod passes;
mod plain;
mod plan;
mod polls;
pub(crate) mod reshape;
mod schema_changes;
mod sink;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use backon::{ExponentialBuilder, Retryable};
use noetl_connect::{Environment, Host};
use noetl_core::{Error, ErrorKind, Result};
use noetl_pb::{
    DriveRequest, DriverLease, Event, Execution, ExecutionStatus, ListExecutionsRequest, Pipeline,
    SubmitRequest, drive_request::End,
};
use noetl_pipeline::Run;
use noetl_playbook::{Diagnostics, Playbook};
use noetl_serve::Committed;
use serde::{Deserialize, Serialize};

pub(crate) use self::leases::supervise;
use crate::{check, state::WorkerState};

const STATE_VERSION: u32 = 1;
/// How long planning waits for a source or a target.
const SHORT_OUTAGE: Duration = Duration::from_secs(4);

/// How far an execution has got. It is stored in meta.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct DriverState {
    version: u32,
    /// Those before the pipeline, and then those after it.
    plain_steps_done: usize,
    planned: bool,
    pipeline_done: bool,
    /// By draining source: a digest of its last pass.
    last_pass: BTreeMap<String, u64>,
    /// The steps that hold only a sample, and would hold it twice if they kept it.
    sampled: BTreeSet<String>,
    /// The table to read from nothing, if the execution is a refresh.
    refresh: Option<String>,
    prepared: Option<change::Prepared>,
}

impl DriverState {
    fn decode(stored: &[u8]) -> Result<Self> {
        if stored.is_empty() {
            return Ok(Self { version: STATE_VERSION, ..Self::default() });
        }
        let state = serde_json::from_slice::<Self>(stored)
            .ok()
            .filter(|state| state.version == STATE_VERSION);
        state.ok_or_else(|| {
            Error::corrupt("the execution was started by a version that this one cannot resume")
        })
    }
}

/// What a driver and its sinks use to call meta under the execution's lease.
#[derive(Clone)]
struct Link {
    role: Arc<WorkerState>,
    lease: DriverLease,
}

impl Link {
    /// Returns the revision that shows the request.
    async fn send(&self, request: DriveRequest) -> Result<u64> {
        Ok(self
            .role
            .client
            .drive(DriveRequest { lease: Some(self.lease), ..request })
            .await?
            .revision)
    }

    /// Fails if the execution has ended, or has another driver.
    async fn confirm(&self) -> Result<()> {
        self.send(DriveRequest::default()).await.map(drop)
    }
}

struct Driver {
    link: Link,
    /// The pipeline's, which for a replay is not the playbook's.
    name: String,
    request: SubmitRequest,
    playbook: Playbook,
    /// The one that made the live plan. It is looked up only for planning.
    last_playbook: Option<Playbook>,
    diagnostics: Diagnostics,
    run: Run,
    state: DriverState,
}

impl Driver {
    fn new(link: Link, execution: Execution) -> Result<Self> {
        let (host, request) = (&link.role.host, execution.request.unwrap_or_default());
        let (playbook, diagnostics) =
            check::load(&request.playbook, &request.file_name, &request.set, &host.connectors)?;
        let base_dir = match (request.base_dir.as_str(), &host.settings.file_root) {
            ("", Some(root)) => root.clone(),
            (folder, _) => folder.into(),
        };
        Ok(Self {
            run: Run {
                execution: execution.id,
                base_dir,
                follow: request.follow && !request.replay,
            },
            name: execution.playbook,
            state: DriverState::decode(&execution.driver_state)?,
            link,
            request,
            playbook,
            last_playbook: None,
            diagnostics,
        })
    }

    async fn run_to_end(mut self) -> Result<()> {
        let resumed = self.state.planned || self.state.plain_steps_done > 0;
        tracing::info!(resumed, "driving an execution");
        if !self.state.planned {
            self.validate()?;
            self.run_plain_steps(self.playbook.before.len()).await?;
            Box::pin(self.plan_and_start()).await?;
        }
        if !self.state.pipeline_done {
            self.run_following_schemas().await?;
        }
        self.run_plain_steps(self.playbook.before.len() + self.playbook.after.len()).await?;
        self.end_scopes().await?;
        let events = self
            .playbook
            .steps
            .iter()
            .map(|step| event("step.completed", &step.name, &serde_json::json!({})));
        let end = Some(End::Completed(true));
        self.link
            .send(DriveRequest { events: events.collect(), end, ..DriveRequest::default() })
            .await?;
        Ok(())
    }

    /// Saves the driver's state together with a request, and waits for the view to show both.
    async fn save(&self, request: DriveRequest) -> Result<()> {
        let state = serde_json::to_vec(&self.state).map_err(Error::internal)?;
        let revision =
            self.link.send(DriveRequest { driver_state: Some(state.into()), ..request }).await?;
        self.link.role.reach_own(revision).await
    }

    fn pipeline<'a>(&self, view: &'a Committed) -> Option<&'a Pipeline> {
        view.pipelines.iter().find(|pipeline| pipeline.name == self.name)
    }

    fn environment(&self, step: &str) -> Environment {
        environment(&self.link.role.host, &self.playbook, &self.run, step)
    }

    /// A workflow's results, recorded reads among them, last until its next execution succeeds.
    async fn end_scopes(&self) -> Result<()> {
        let role = &self.link.role;
        let mut earlier = Vec::new();
        for execution in role.client.list(ListExecutionsRequest {}).await?.executions {
            if execution.playbook == self.name && execution.id < self.run.execution {
                earlier.push(execution.id);
                if execution.status() == ExecutionStatus::Completed {
                    break;
                }
            }
        }
        let ended = async {
            role.results.end_execution(self.run.execution).await?;
            role.results.end_workflow(&earlier).await
        };
        if let Err(error) = ended.await {
            tracing::warn!(%error, "results whose scope has ended were left behind");
        }
        Ok(())
    }
}

fn environment(host: &Host, playbook: &Playbook, run: &Run, step: &str) -> Environment {
    Environment {
        settings: host.settings.clone(),
        base_dir: run.base_dir.clone(),
        any_file: host.any_file,
        workload: playbook.workload.clone(),
        step: step.to_owned(),
        shared: Default::default(),
        records: host.records.clone(),
        columns: Vec::new(),
        identity: format!("{}-{}", host.cluster_id, run.execution),
    }
}

fn event(kind: &str, step: &str, payload: &serde_json::Value) -> Event {
    Event {
        r#type: kind.to_owned(),
        step: step.to_owned(),
        payload_json: payload.to_string(),
        ..Event::default()
    }
}

fn back_off(retry_limit: Duration) -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_secs(2))
        .without_max_times()
        .with_total_delay(Some(retry_limit))
}

/// Makes an error that will not be retried fail the execution, in this step's name.
fn step_failure(error: Error, step: &str) -> Error {
    error.with_kind(ErrorKind::Failed).in_step(step)
}

/// Retries through a short outage of a step's service.
async fn with_retries<T, F: Future<Output = Result<T>>>(
    step: &str,
    call: impl FnMut() -> F,
) -> Result<T> {
    call.retry(back_off(SHORT_OUTAGE))
        .when(Error::is_transient)
        .notify(|error, wait| tracing::info!(step, ?wait, %error, "retrying a source"))
        .await
        .map_err(|error| step_failure(error, step))
}
