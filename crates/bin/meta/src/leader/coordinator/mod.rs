//! The task that keeps one pipeline running: deploy, barriers, and deploy again.
//!
//! Each deployment is a *generation*. When the plan or the workers change, a last barrier commits
//! what the generation has done; after a failure it just ends. Either way, the next generation
//! starts from the committed epoch. After a last barrier it also takes over the operators that have
//! not changed, and is sent only what has.

mod backfill;
mod recovery;
mod spec;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use noetl_catalog::delta;
use noetl_core::{Result, now_micros};
use noetl_net::traceparent;
use noetl_pb::{Barrier, BarrierReport, DeployRequest, Pipeline, Placement, node};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{Instrument, info_span};

pub(super) use self::backfill::Pacer;
use self::spec::DeploymentSpec;
use super::{
    CoordinatorHandle, Leader,
    barrier::{Fault, Generation},
    placement::{choose, place},
    retry::{FailureHistory, PATIENCE},
};
use crate::{
    metrics,
    state::{Commit, Deploy, Halt, Op, PipelineRecord, State},
};

/// A barrier that has taken this long is given up if someone wants the work in it stopped.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// The first wait for a Follow node that has not yet emitted what its log holds.
const FOLLOW_PAUSE: Duration = Duration::from_millis(1);

pub(super) struct Coordinator {
    leader: Arc<Leader>,
    id: u64,
    handle: Arc<CoordinatorHandle>,
    failures: FailureHistory,
    /// The reads of the last barrier, if the latest generation ended by committing one.
    final_reads: Option<BTreeMap<u64, u64>>,
}

/// Why a generation ended.
enum GenerationEnd {
    /// Its spec changed, and it committed a last barrier, which carried these reads.
    Finished(BTreeMap<u64, u64>),
    /// It can commit nothing more, or its barrier was given up.
    Outdated,
    Failed(Fault),
}

/// What the last barrier carried and found.
struct LastBarrier {
    reads: BTreeMap<u64, u64>,
    paused: bool,
    injected: Instant,
    busy_nodes: Vec<u64>,
    execution: Option<u64>,
    follow_pause: Duration,
}

impl Coordinator {
    pub(super) fn new(leader: Arc<Leader>, id: u64, handle: Arc<CoordinatorHandle>) -> Self {
        Self { leader, id, handle, failures: FailureHistory::default(), final_reads: None }
    }

    /// Returns when the pipeline is dropped, or the tenure has ended.
    pub(super) async fn run(mut self) {
        let mut generation = None;
        let mut last: Option<DeploymentSpec> = None;
        while let Some(spec) = self.next_spec(&mut generation).await {
            if last.as_ref().is_none_or(|l| l.definition.revision != spec.definition.revision) {
                self.failures = FailureHistory::default();
            }
            // One that has been undeployed meanwhile has nothing to hand over.
            self.final_reads.take_if(|_| generation.is_none());
            let previous =
                generation.as_ref().zip(last.as_ref()).filter(|_| self.final_reads.is_some());
            let (next, request) = match self.begin_generation(&spec, previous).await {
                Ok(begun) => begun,
                Err(error) if error.is_transient() => return,
                Err(_) => continue,
            };
            tracing::info!(
                pipeline = spec.definition.name,
                generation = next.number,
                workers = next.workers.len(),
                "deploying, because {}",
                spec.reason_after(last.as_ref())
            );
            if let Some(previous) = generation.take() {
                previous.undeploy(&next.workers);
            }
            let (leader, number) = (self.leader.clone(), next.number);
            let obsolete = leader.node.replica.until(|s| spec.is_obsolete(s, number).then_some(()));
            let ending = tokio::select! {
                biased;
                () = obsolete => GenerationEnd::Outdated,
                ending = self.operate(&spec, &next, request) => ending,
            };
            generation = Some(next);
            self.final_reads = None;
            match ending {
                GenerationEnd::Finished(reads) => self.final_reads = Some(reads),
                GenerationEnd::Outdated => {}
                GenerationEnd::Failed(failure) => {
                    self.recover(&spec, &mut generation, failure).await
                }
            }
            last = Some(spec);
        }
        generation.inspect(|generation| generation.undeploy(&[]));
    }

    /// Waits until the pipeline can be deployed, with its old generation stopped meanwhile.
    async fn next_spec(&self, generation: &mut Option<Generation>) -> Option<DeploymentSpec> {
        let mut changes = self.leader.node.replica.subscribe();
        let mut arrivals = self.leader.liveness.arrivals();
        loop {
            let ticket = self.handle.last_ticket();
            let (wanted, placed) = {
                let state = self.leader.state();
                let record = state.pipelines.get(&self.id)?;
                let wanted = state.should_run(self.id);
                let workers: Vec<_> = state.staying_workers().cloned().collect();
                // A worker that this leader has not heard from may be long gone from its address.
                if wanted && !workers.is_empty() && self.leader.liveness.has_heard(&workers) {
                    return Some(DeploymentSpec { definition: record.definition.clone(), workers });
                }
                (wanted, record.generation().is_some())
            };
            generation.take().inspect(|generation| generation.undeploy(&[]));
            if placed {
                let halt = Halt { pipeline: self.id, ..Halt::default() };
                self.leader.propose(Op::Halt(halt)).await.ok()?;
            }
            self.handle.set_problem(wanted.then(|| "waiting for a worker".to_owned()));
            if !wanted {
                self.handle.serve(ticket);
            }
            tokio::select! {
                _ = changes.changed() => {}
                _ = arrivals.changed() => {}
                () = self.handle.until_requested(), if !wanted => {}
            }
        }
    }

    /// `previous` is the generation whose operators can go on, if there is one.
    async fn begin_generation(
        &self,
        spec: &DeploymentSpec,
        previous: Option<(&Generation, &DeploymentSpec)>,
    ) -> Result<(Generation, DeployRequest)> {
        let limit = self.slot_limit(&spec.definition);
        let _turn = match limit {
            Some(_) => Some(self.leader.placing.lock().await),
            None => None,
        };
        let (placement, assignments) = {
            let state = self.leader.state();
            let assigned =
                state.pipelines.get(&self.id).map_or(&[][..], |record| &record.assignments);
            let driver = state.execution_of(self.id).map_or(0, |e| e.execution.driver_worker);
            let chosen = limit
                .map(|limit| choose(assigned, &spec.workers, &self.load(&state), driver, limit));
            place(assigned, chosen.as_ref().unwrap_or(&spec.workers), driver, state.vnode_count)
        };
        let mut workers = spec.workers.clone();
        workers.retain(|worker| placement.slots.iter().any(|slot| slot.worker == worker.id));
        let deploy = Deploy {
            pipeline: self.id,
            pipeline_revision: spec.definition.revision,
            placement: placement.clone(),
            assignments,
        };
        let outcome = self.leader.propose(Op::Deploy(deploy)).await?;
        let generation = outcome.id;
        let plan_delta = (previous.filter(|(previous, _)| previous.workers == workers))
            .map(|(_, last)| delta::of_plan(&last.definition.steps, &spec.definition));
        let request = DeployRequest {
            pipeline: plan_delta.is_none().then(|| spec.definition.clone()),
            plan_delta,
            previous_generation: previous.map_or(0, |(previous, _)| previous.number),
            placement: Some(Placement { generation, ..placement }),
            revision: outcome.revision,
        };
        Ok((Generation::new(self.leader.clone(), self.id, generation, workers), request))
    }

    fn slot_limit(&self, pipeline: &Pipeline) -> Option<u32> {
        let own = Some(pipeline.parallelism).filter(|slots| *slots > 0);
        own.or(self.leader.node.settings.pipeline_parallelism)
    }

    /// The slots that the other limited pipelines have on each worker, by its name.
    fn load<'a>(&self, state: &'a State) -> HashMap<&'a str, u32> {
        let others = state.pipelines.values().filter(|other| {
            other.definition.id != self.id && self.slot_limit(&other.definition).is_some()
        });
        let mut load = HashMap::new();
        for slot in others.flat_map(|other| &other.assignments).filter(|slot| !slot.vacant) {
            *load.entry(slot.worker.as_str()).or_default() += 1;
        }
        load
    }

    async fn operate(
        &mut self,
        spec: &DeploymentSpec,
        generation: &Generation,
        request: DeployRequest,
    ) -> GenerationEnd {
        if let Err(failure) = generation.deploy(request).await {
            return GenerationEnd::Failed(failure);
        }
        let deployed = Instant::now();
        let mut last = None;
        loop {
            let span = info_span!(
                parent: None, "barrier", pipeline = spec.definition.name, epoch = tracing::field::Empty
            );
            let done = match self.checkpoint(spec, generation, last.as_ref()).instrument(span).await
            {
                Ok(done) => done,
                Err(ending) => return ending,
            };
            if deployed.elapsed() > PATIENCE / 2 {
                self.failures = FailureHistory::default();
            }
            self.until_due(spec, &done).await;
            last = Some(done);
        }
    }

    /// Sends one barrier, and commits its epoch.
    async fn checkpoint(
        &mut self,
        spec: &DeploymentSpec,
        generation: &Generation,
        last: Option<&LastBarrier>,
    ) -> Result<LastBarrier, GenerationEnd> {
        if last.is_none() {
            // Leaves a number free before the epoch of a switch, for sinks that need two ranges.
            self.leader.next_number().await.map_err(|_| GenerationEnd::Outdated)?;
        }
        let epoch = self.leader.next_number().await.map_err(|_| GenerationEnd::Outdated)?;
        tracing::Span::current().record("epoch", epoch);
        // Taken before the state is read, so that the barrier carries every change that was made
        // before a request that it answers.
        let ticket = self.handle.last_ticket();
        let barrier = self.compose(spec, epoch, last).ok_or(GenerationEnd::Outdated)?;
        let injected = Instant::now();
        self.handle.note_injection();
        let execution = self.leader.state().execution_of(self.id).map(|e| e.execution.id);
        let executions: Vec<_> =
            last.and_then(|l| l.execution).into_iter().chain(execution).collect();
        let mut report = tokio::select! {
            report = generation.inject(&barrier) => report.map_err(GenerationEnd::Failed)?,
            () = self.until_given_up(spec, &executions) => return Err(GenerationEnd::Outdated),
        };
        self.pace_backfills(spec, &report);
        report.busy_micros.clear();
        self.handle.figures.lock().take_from(&mut report, &spec.definition);

        let lasted = last.map_or(injected, |last| last.injected).elapsed().as_micros().max(1);
        let share = |(node, micros)| (node, (micros as f32 / lasted as f32).min(1.0));
        let back_pressure =
            std::mem::take(&mut report.blocked_micros).into_iter().map(share).collect();
        let (busy_nodes, wrote) = (report.busy_nodes.clone(), !report.runs.is_empty());
        let Barrier { reads, time_micros, paused, .. } = barrier;
        let (pipeline, generation) = (self.id, generation.number);
        let commit =
            Commit { pipeline, generation, epoch, time_micros, reads: reads.clone(), report };
        let asked = barrier.last || !self.handle.is_served(ticket);
        let changed = self.leader.state().changes_state(&commit);
        if changed || asked || last.is_none() {
            let proposal = self.leader.propose(Op::Commit(commit));
            proposal.instrument(info_span!("commit")).await.map_err(|_| GenerationEnd::Outdated)?;
        }

        let latency = injected.elapsed();
        let labels = metrics::of_pipeline(&spec.definition.name);
        metrics::BARRIER_SECONDS.get_or_create(&labels).observe(latency.as_secs_f64());
        self.handle.note_barrier(latency, back_pressure);
        // Sources stand still until the first barrier, so it says little about their health.
        if last.is_some() || reads.is_empty() {
            self.handle.set_problem(None);
        }
        if last.is_some() && wrote {
            self.failures = FailureHistory::default();
        }
        // The request stays open: its caller may be waiting for the new plan's first commit.
        if barrier.last {
            return Err(GenerationEnd::Finished(reads));
        }
        self.handle.serve(ticket);
        let follow_pause = match last {
            Some(last) if !changed && self.with_record(State::is_behind) => {
                (last.follow_pause * 2).clamp(FOLLOW_PAUSE, self.interval().max(FOLLOW_PAUSE))
            }
            _ => Duration::ZERO,
        };
        Ok(LastBarrier { reads, paused, injected, busy_nodes, execution, follow_pause })
    }

    /// Resolves once the barrier that was just sent is overdue, and someone is waiting for its work
    /// to stop. A view that runs away would otherwise outlive its own `DROP`.
    async fn until_given_up(&self, spec: &DeploymentSpec, executions: &[u64]) {
        sleep(STOP_GRACE).await;
        let replica = &self.leader.node.replica;
        let reason = replica.until(|state| spec.stop_request(state, executions)).await;
        let pipeline = &spec.definition.name;
        tracing::warn!(pipeline, "giving up a checkpoint that takes too long, because {reason}");
    }

    /// Tells each pacer, this pipeline's and those of the pipelines that it follows, what its last
    /// slices cost.
    fn pace_backfills(&self, spec: &DeploymentSpec, report: &BarrierReport) {
        // As everywhere, the state is locked before a pacer.
        let state = self.leader.state();
        self.handle.pacer.lock().observe(&state, &spec.definition, report);
        drop(state);
        for follow in spec.definition.nodes().filter(|_| !report.followed.is_empty()) {
            let Some(node::Op::Follow(followed)) = &follow.op else { continue };
            let Some(handle) = self.leader.coordinator(followed.pipeline) else { continue };
            if let Some(upstream) = self.leader.state().pipelines.get(&followed.pipeline) {
                let mut pacer = handle.pacer.lock();
                pacer.observe_reader(&upstream.definition, &spec.definition, follow, report);
            }
        }
    }

    fn compose(
        &self,
        spec: &DeploymentSpec,
        epoch: u64,
        last: Option<&LastBarrier>,
    ) -> Option<Barrier> {
        let state = self.leader.state();
        let record = state.pipelines.get(&self.id)?;
        let unfinished = last.map(|last| &last.busy_nodes[..]);
        let mut barrier = Barrier {
            epoch,
            time_micros: now_micros(),
            reads: record.progress.reads.clone(),
            watermarks: record.progress.watermarks.clone(),
            paused: self.leader.hold_reason(&state, record).is_some(),
            last: !spec.holds(&state),
            traceparent: traceparent(),
            backfill_rows: self.handle.pacer.lock().grant(
                &state,
                &spec.definition,
                unfinished,
                epoch,
            ),
        };
        if barrier.last {
            // Reads that began since belong to the new definition. A generation that has had no
            // barrier needs this one only if it has operators to pass on.
            barrier.reads = last.map(|last| &last.reads).or(self.final_reads.as_ref())?.clone();
            if last.is_none() {
                barrier.reads.retain(|node, read| record.progress.reads.get(node) == Some(read));
            }
        }
        Some(barrier)
    }

    async fn until_due(&self, spec: &DeploymentSpec, last: &LastBarrier) {
        let replica = &self.leader.node.replica;
        let changed = replica.until(|state| {
            let record = state.pipelines.get(&self.id)?;
            let paused = self.leader.hold_reason(state, record).is_some();
            let has_work = !last.busy_nodes.is_empty()
                && self.handle.pacer.lock().any_can_work(state, &spec.definition, &last.busy_nodes);
            (has_work
                || !spec.holds(state)
                || record.progress.reads != last.reads
                || paused != last.paused)
                .then_some(())
        });
        let behind = async {
            if !last.follow_pause.is_zero() {
                sleep(last.follow_pause).await;
            }
            replica
                .until(|state| state.is_behind(state.pipelines.get(&self.id)?).then_some(()))
                .await;
        };
        // SQL writes wait for their barrier, so this slows them while compaction is behind.
        let requested = async {
            self.handle.until_requested().await;
            replica
                .until(|state| state.pipelines.get(&self.id)?.stall().is_none().then_some(()))
                .await;
        };
        tokio::select! {
            () = changed => {}
            () = behind => {}
            () = requested => {}
            () = sleep_until(last.injected + self.interval()) => {}
        }
    }

    fn with_record(&self, test: fn(&State, &PipelineRecord) -> bool) -> bool {
        let state = self.leader.state();
        state.pipelines.get(&self.id).is_some_and(|record| test(&state, record))
    }

    fn interval(&self) -> Duration {
        self.leader.node.settings.barrier_interval()
    }
}
