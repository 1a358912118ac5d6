//! One generation of one pipeline on this worker: its actors, and the checkpoints taken of them.

mod handover;
mod metrics;
mod registry;
mod uploads;

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use noetl_catalog::delta;
use noetl_core::{Epoch, Error, ErrorKind, Result, TableId, table_id};
use noetl_pb::{
    Barrier, BarrierReport, DeployRequest, Edge, Failure, PLAN_FORMAT_VERSION, Pipeline, Placement,
    RequestBarrierRequest,
};
use noetl_serve::Committed;
use noetl_state::PipelineState;
use noetl_stream::{Dataflow, DataflowOptions, FailureSignal, Handover, Message};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};
use tracing::Instrument;

pub(crate) use self::registry::Deployments;
use self::{
    handover::{Origin, Predecessor},
    uploads::Uploads,
};
use crate::{
    nodes::{Factory, Writers},
    state::{WorkerState, snapshot_of},
};

/// How long an undeployed generation waits to learn whether its last epoch was committed.
const FINAL_COMMIT_WAIT: Duration = Duration::from_secs(1);
/// A failure is stored in meta, and its message may quote a value of any size.
const FAILURE_CHARS: usize = 100_000;
const REGISTRATION: Duration = Duration::from_secs(5);

/// How far this generation's own epochs have got.
#[derive(Clone, Copy, Default)]
pub(crate) struct Epochs {
    /// The last one that this worker has uploaded. Meta can commit no later one.
    pub(crate) reported: Epoch,
    pub(crate) committed: Epoch,
    /// The generation is over, and is known to have committed nothing after `committed`.
    pub(crate) is_final: bool,
}

pub(crate) struct Deployment {
    pipeline: u64,
    generation: u64,
    /// The view that it started from.
    revision: u64,
    /// The revision of the pipeline's definition that it runs.
    pub(crate) pipeline_revision: u64,
    /// This worker's id in its placement.
    worker: u64,
    dataflow: Dataflow,
    state: PipelineState,
    uploads: Uploads,
    pub(crate) writers: Writers,
    /// The epoch of the last barrier that was given to the actors. See [`crate::nodes::write`].
    pub(crate) last_barrier: Mutex<Epoch>,
    pub(crate) epochs: watch::Sender<Epochs>,
    incoming: Mutex<HashMap<Edge, mpsc::Sender<Message>>>,
    metrics: metrics::Metrics,
    /// What it was built from, until the next generation takes that.
    origin: Mutex<Option<Origin>>,
    /// The epoch of its last barrier, once that is uploaded.
    last_epoch: OnceLock<Epoch>,
    _tasks: JoinSet<()>,
}

pub(crate) async fn deploy(role: &Arc<WorkerState>, request: DeployRequest) -> Result<()> {
    let DeployRequest { pipeline, placement, revision, previous_generation, plan_delta } = request;
    let plan = pipeline.map(delta::whole_plan).or(plan_delta);
    let header = plan.as_ref().and_then(|plan| plan.pipeline.as_ref());
    let (Some(Pipeline { id, name, format_version, .. }), Some(placement)) = (header, placement)
    else {
        return Err(Error::invalid("a deployment needs a pipeline and a placement"));
    };
    if !(1..=PLAN_FORMAT_VERSION).contains(format_version) {
        return Err(Error::corrupt(format!(
            "pipeline `{name}` has plan format {format_version}, and this version knows up to \
             {PLAN_FORMAT_VERSION}"
        )));
    }
    let is_placed = |id: &u64| placement.slots.iter().any(|slot| slot.worker == *id);
    let mut ids = role.id.subscribe();
    let registered = tokio::time::timeout(REGISTRATION, ids.wait_for(is_placed)).await;
    let worker = registered.ok().and_then(|id| id.ok().map(|id| *id));
    let worker =
        worker.ok_or_else(|| Error::unavailable("this worker has no slot in that placement"))?;

    let view = role.reach(revision).await?;
    let previous = role.deployments.get(*id, previous_generation).ok();
    let mut previous = previous.and_then(|previous| previous.hand_over(&view));
    let steps =
        previous.as_mut().map(|previous| std::mem::take(&mut previous.origin.pipeline.steps));
    // Meta sends the whole plan after a failure, and this is one if the last plan is gone.
    let pipeline = delta::into_plan(steps.unwrap_or_default(), plan.unwrap_or_default())
        .map_err(|error| error.with_kind(ErrorKind::Unavailable))?;
    let deployment = Deployment::start(role, &view, pipeline, &placement, worker, previous)?;
    role.deployments.insert(deployment, || role.committed())
}

pub(crate) async fn undeploy(role: &WorkerState, pipeline: u64, generation: u64) {
    let in_doubt = role.deployments.get(pipeline, generation).is_ok_and(|deployment| {
        let Epochs { reported, committed, .. } = *deployment.epochs.borrow();
        reported > committed
    });
    if in_doubt {
        _ = tokio::time::timeout(FINAL_COMMIT_WAIT, role.latest()).await;
    }
    role.deployments
        .retain(|running| running.pipeline != pipeline || running.generation > generation);
}

impl Deployment {
    fn start(
        role: &Arc<WorkerState>,
        view: &Committed,
        mut pipeline: Pipeline,
        placement: &Placement,
        worker: u64,
        previous: Option<Predecessor>,
    ) -> Result<Self> {
        let snapshot = snapshot_of(view, pipeline.id).map_err(Error::unavailable)?;
        let (generation, uncached) = (placement.generation, uncached_tables(&pipeline));
        let mut factory = Factory::new(role, &pipeline, placement, worker);
        let (state, operators) = match previous {
            Some(Predecessor { origin, state, mut operators, epoch }) => {
                factory.succeed(origin.factory, &mut operators);
                state.advance(snapshot, epoch);
                state.pass_to(generation, uncached);
                (state, operators)
            }
            None => {
                let state = PipelineState::new(snapshot.clone(), generation, uncached);
                state.advance(snapshot, view.progress.get(&pipeline.id).map_or(0, |now| now.epoch));
                (state, Handover::default())
            }
        };
        pipeline.steps.push(factory.relation_logs.writers());
        let options = DataflowOptions {
            pipeline: &pipeline,
            placement,
            worker,
            vnode_count: role.vnode_count,
            state: state.clone(),
            memory: role.memory.clone(),
            // A playbook's views hold up only their own playbook.
            view_time_limit: (!pipeline.is_playbook)
                .then(|| Duration::from_secs(role.host.settings.view_timeout_s.into())),
            runtime: &role.actors,
            build_operator: &|context| factory.build(context),
        };
        let (dataflow, edges) = Dataflow::start(&options, operators)?;
        // The next plan comes as a delta from the stored one.
        pipeline.steps.pop();

        let mut tasks = JoinSet::new();
        for outgoing in edges.outgoing {
            let address = &placement.slots[outgoing.edge.to_slot as usize].address;
            tasks.spawn(role.peers.send_edge(
                address,
                outgoing,
                dataflow.failure_signal().clone(),
            )?);
        }
        tasks.spawn(pass_on_barrier_requests(
            role.client.clone(),
            pipeline.id,
            dataflow.failure_signal().clone(),
        ));
        Ok(Self {
            pipeline: pipeline.id,
            generation,
            revision: view.revision,
            pipeline_revision: pipeline.revision,
            worker,
            dataflow,
            state,
            uploads: Uploads::new(&pipeline),
            writers: factory.take_writers(),
            last_barrier: Mutex::default(),
            epochs: watch::Sender::default(),
            incoming: Mutex::new(edges.incoming),
            metrics: metrics::Metrics::new(&pipeline, &role.cache),
            origin: Mutex::new(Some(Origin { pipeline, factory })),
            last_epoch: OnceLock::new(),
            _tasks: tasks,
        })
    }

    pub(crate) fn failure_signal(&self) -> &FailureSignal {
        self.dataflow.failure_signal()
    }

    /// The channel to the actor at the end of an edge from another worker.
    pub(crate) fn take_incoming(&self, edge: &Edge) -> Result<mpsc::Sender<Message>> {
        let actor = self.incoming.lock().remove(edge);
        actor.ok_or_else(|| Error::unavailable("that edge is open already, or ends elsewhere"))
    }

    /// Takes a barrier through the actors, and uploads what they wrote while they go on.
    pub(crate) async fn checkpoint(&self, role: &WorkerState, barrier: Barrier) -> BarrierReport {
        let (epoch, is_last, started) = (barrier.epoch, barrier.last, Instant::now());
        *self.last_barrier.lock() = epoch;
        let span = tracing::info_span!("checkpoint", pipeline = self.pipeline, epoch);
        noetl_net::set_parent(&span, &barrier.traceparent);
        let checkpoint = async {
            let mut report = self
                .dataflow
                .pass_barrier(barrier)
                .instrument(tracing::info_span!("align"))
                .await?;
            let runs = self.uploads.runs(&self.state, epoch);
            report.runs = runs.instrument(tracing::info_span!("upload")).await?;
            if report.runs.iter().any(|run| !run.inline.is_empty()) {
                role.objects.note_write();
            }
            Ok::<_, Error>(report)
        };
        match checkpoint.instrument(span).await {
            Ok(mut report) => {
                self.epochs.send_modify(|epochs| epochs.reported = epoch);
                if is_last {
                    self.last_epoch.get_or_init(|| epoch);
                }
                self.metrics.observe(&mut report, started.elapsed(), &role.cache);
                report
            }
            Err(error) => {
                self.failure_signal().raise(error.clone());
                BarrierReport {
                    failure: Some(failure(&error)),
                    sqlstate: noetl_serve::sqlstate(&error).to_owned(),
                    ..BarrierReport::default()
                }
            }
        }
    }

    /// Takes in a newer view, and says whether this generation is still needed.
    fn catch_up(&self, view: &Committed) -> bool {
        if view.revision < self.revision {
            return true;
        }
        let (Some(progress), Ok(snapshot)) =
            (view.progress.get(&self.pipeline), snapshot_of(view, self.pipeline))
        else {
            return false;
        };
        let current =
            progress.placement.as_ref().is_some_and(|now| now.generation == self.generation);
        self.epochs.send_if_modified(|epochs| {
            // Epochs never repeat, so one that was not reported here is a later generation's.
            let is_own = progress.epoch <= epochs.reported;
            let advanced = is_own && progress.epoch > epochs.committed;
            if advanced {
                epochs.committed = progress.epoch;
            }
            epochs.is_final |= is_own && !current;
            advanced
        });
        if current {
            self.state.advance(snapshot, progress.epoch);
        }
        current || self.awaits_successor(progress)
    }
}

pub(crate) fn failure(error: &Error) -> Failure {
    Failure {
        message: error.message().chars().take(FAILURE_CHARS).collect(),
        step: error.step().unwrap_or_default().to_owned(),
        invalid: false,
        transient: error.is_transient(),
    }
}

fn uncached_tables(pipeline: &Pipeline) -> HashSet<TableId> {
    let steps = pipeline.steps.iter().filter(|step| step.uncached);
    steps.filter_map(|step| Some(table_id(step.relation.as_ref()?.node, 0))).collect()
}

async fn pass_on_barrier_requests(
    client: noetl_meta_client::Client,
    pipeline: u64,
    failure_signal: FailureSignal,
) {
    loop {
        failure_signal.barrier_wanted().await;
        // The next tick brings a barrier anyway.
        _ = client.request_barrier(RequestBarrierRequest { pipeline }).await;
    }
}
