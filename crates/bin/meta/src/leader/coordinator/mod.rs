//! The task that keeps one pipeline running: deploy, barriers, and deploy again.
//!
//! There is one way to change a running pipeline. A planned change sends a last barrier and commits
//! it; a failure just ends the generation. Either way, the next one starts from the committed epoch.

mod backfill;
mod basis;
mod recovery;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use noetl_core::{Result, now_micros};
use noetl_net::traceparent;
use noetl_proto::{Barrier, BarrierReport, DeployRequest, Placement, node};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{Instrument, info_span};

pub(super) use self::backfill::Pacer;
use self::basis::Basis;
use super::{
    CoordinatorHandle, Leader,
    barrier::{Fault, Generation},
    placement::place,
    retry::{PATIENCE, Streak},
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
    streak: Streak,
    /// The last barrier's clock.
    time_micros: i64,
}

/// Why a generation ended.
enum Ending {
    /// Its basis changed, or its last barrier was given up.
    Outdated,
    Failed(Fault),
}

/// What the last barrier carried and found.
struct Last {
    reads: BTreeMap<u64, u64>,
    paused: bool,
    injected: Instant,
    busy_nodes: Vec<u64>,
    execution: Option<u64>,
    follow_pause: Duration,
}

impl Coordinator {
    pub(super) fn new(leader: Arc<Leader>, id: u64, handle: Arc<CoordinatorHandle>) -> Self {
        Self { leader, id, handle, streak: Streak::default(), time_micros: 0 }
    }

    /// Returns when the pipeline is dropped, or the tenure has ended.
    pub(super) async fn run(mut self) {
        let mut generation = None;
        let mut last: Option<Basis> = None;
        while let Some(basis) = self.next_basis(&mut generation).await {
            if last.as_ref().is_none_or(|l| l.definition.revision != basis.definition.revision) {
                self.streak = Streak::default();
            }
            let (next, request) = match self.begin_generation(&basis).await {
                Ok(begun) => begun,
                Err(error) if error.is_transient() => return,
                Err(_) => continue,
            };
            tracing::info!(
                pipeline = basis.definition.name,
                generation = next.number,
                workers = next.workers.len(),
                "deploying, because {}",
                basis.reason_after(last.as_ref())
            );
            if let Some(previous) = generation.take() {
                previous.undeploy(&next.workers);
            }
            let (leader, number) = (self.leader.clone(), next.number);
            let obsolete =
                leader.node.replica.until(|s| basis.is_obsolete(s, number).then_some(()));
            let ending = tokio::select! {
                biased;
                () = obsolete => Ending::Outdated,
                ending = self.operate(&basis, &next, request) => ending,
            };
            generation = Some(next);
            if let Ending::Failed(failure) = ending {
                self.recover(&basis, &mut generation, failure).await;
            }
            last = Some(basis);
        }
        generation.inspect(|generation| generation.undeploy(&[]));
    }

    /// Waits until the pipeline can be deployed, with its old generation stopped meanwhile.
    async fn next_basis(&self, generation: &mut Option<Generation>) -> Option<Basis> {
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
                    return Some(Basis { definition: record.definition.clone(), workers });
                }
                (wanted, record.generation().is_some())
            };
            generation.take().inspect(|generation| generation.undeploy(&[]));
            if placed {
                let halt = Halt { pipeline: self.id, ..Halt::default() };
                self.leader.propose(Op::Halt(halt)).await.ok()?;
            }
            self.handle.set_trouble(wanted.then(|| "waiting for a worker".to_owned()));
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

    async fn begin_generation(&self, basis: &Basis) -> Result<(Generation, DeployRequest)> {
        let (placement, assignments) = {
            let state = self.leader.state();
            let previous =
                state.pipelines.get(&self.id).map_or(&[][..], |record| &record.assignments);
            let driver = state.execution_of(self.id).map_or(0, |e| e.execution.driver_worker);
            place(previous, &basis.workers, driver, state.vnode_count)
        };
        let mut workers = basis.workers.clone();
        workers.retain(|worker| placement.slots.iter().any(|slot| slot.worker == worker.id));
        let deploy = Deploy {
            pipeline: self.id,
            pipeline_revision: basis.definition.revision,
            placement: placement.clone(),
            assignments,
        };
        let outcome = self.leader.propose(Op::Deploy(deploy)).await?;
        let generation = outcome.id;
        let request = DeployRequest {
            pipeline: Some(basis.definition.clone()),
            placement: Some(Placement { generation, ..placement }),
            revision: outcome.revision,
        };
        Ok((Generation::new(self.leader.clone(), self.id, generation, workers), request))
    }

    async fn operate(
        &mut self,
        basis: &Basis,
        generation: &Generation,
        request: DeployRequest,
    ) -> Ending {
        if let Err(failure) = generation.deploy(request).await {
            return Ending::Failed(failure);
        }
        let deployed = Instant::now();
        let mut last = None;
        loop {
            let span = info_span!(
                parent: None, "barrier", pipeline = basis.definition.name, epoch = tracing::field::Empty
            );
            let done =
                match self.checkpoint(basis, generation, last.as_ref()).instrument(span).await {
                    Ok(done) => done,
                    Err(ending) => return ending,
                };
            if deployed.elapsed() > PATIENCE / 2 {
                self.streak = Streak::default();
            }
            self.until_due(basis, &done).await;
            last = Some(done);
        }
    }

    /// Sends one barrier, and commits its epoch.
    async fn checkpoint(
        &mut self,
        basis: &Basis,
        generation: &Generation,
        last: Option<&Last>,
    ) -> Result<Last, Ending> {
        let epoch = self.leader.next_number().await.map_err(|_| Ending::Outdated)?;
        tracing::Span::current().record("epoch", epoch);
        // Taken before the state is read, so that the barrier carries what its askers changed.
        let ticket = self.handle.last_ticket();
        let barrier = self.compose(basis, epoch, last).ok_or(Ending::Outdated)?;
        let injected = Instant::now();
        let execution = self.leader.state().execution_of(self.id).map(|e| e.execution.id);
        let executions: Vec<_> =
            last.and_then(|l| l.execution).into_iter().chain(execution).collect();
        let mut report = tokio::select! {
            report = generation.inject(&barrier) => report.map_err(Ending::Failed)?,
            () = self.until_given_up(basis, &executions) => return Err(Ending::Outdated),
        };
        self.pace_backfills(basis, &report);
        report.busy_micros.clear();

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
            proposal.instrument(info_span!("commit")).await.map_err(|_| Ending::Outdated)?;
        }

        let latency = injected.elapsed();
        let labels = metrics::of_pipeline(&basis.definition.name);
        metrics::BARRIER_SECONDS.get_or_create(&labels).observe(latency.as_secs_f64());
        self.handle.note_barrier(latency, back_pressure);
        // Sources stand still until the first barrier, so it says little about their health.
        if last.is_some() || reads.is_empty() {
            self.handle.set_trouble(None);
        }
        if last.is_some() && wrote {
            self.streak = Streak::default();
        }
        // A change that ends the generation may be what its asker wants to see committed.
        if barrier.last {
            return Err(Ending::Outdated);
        }
        self.handle.serve(ticket);
        let follow_pause = match last {
            Some(last) if !changed && self.with_record(State::is_behind) => {
                (last.follow_pause * 2).clamp(FOLLOW_PAUSE, self.interval().max(FOLLOW_PAUSE))
            }
            _ => Duration::ZERO,
        };
        Ok(Last { reads, paused, injected, busy_nodes, execution, follow_pause })
    }

    /// Resolves once the barrier that was just sent is overdue, and someone is waiting for its work
    /// to stop. A view that runs away would otherwise outlive its own `DROP`.
    async fn until_given_up(&self, basis: &Basis, executions: &[u64]) {
        sleep(STOP_GRACE).await;
        let replica = &self.leader.node.replica;
        let reason = replica.until(|state| basis.stop_request(state, executions)).await;
        let pipeline = &basis.definition.name;
        tracing::warn!(pipeline, "giving up a checkpoint that takes too long, because {reason}");
    }

    /// Tells each pacer, this pipeline's and those of the pipelines that it follows, what its last
    /// slices cost.
    fn pace_backfills(&self, basis: &Basis, report: &BarrierReport) {
        // As everywhere, the state is locked before a pacer.
        let state = self.leader.state();
        self.handle.pacer.lock().observe(&state, &basis.definition, report);
        drop(state);
        for follow in basis.definition.nodes().filter(|_| !report.followed.is_empty()) {
            let Some(node::Op::Follow(spec)) = &follow.op else { continue };
            let Some(handle) = self.leader.coordinator(spec.pipeline) else { continue };
            if let Some(upstream) = self.leader.state().pipelines.get(&spec.pipeline) {
                let mut pacer = handle.pacer.lock();
                pacer.observe_reader(&upstream.definition, &basis.definition, follow, report);
            }
        }
    }

    fn compose(&mut self, basis: &Basis, epoch: u64, last: Option<&Last>) -> Option<Barrier> {
        let state = self.leader.state();
        let record = state.pipelines.get(&self.id)?;
        self.time_micros = now_micros().max(self.time_micros).max(record.time_micros);
        let unfinished = last.map(|last| &last.busy_nodes[..]);
        let mut barrier = Barrier {
            epoch,
            time_micros: self.time_micros,
            reads: record.progress.reads.clone(),
            watermarks: record.progress.watermarks.clone(),
            paused: state.hold_reason(record).is_some(),
            last: !basis.holds(&state),
            traceparent: traceparent(),
            backfill_rows: self.handle.pacer.lock().grant(
                &state,
                &basis.definition,
                unfinished,
                epoch,
            ),
        };
        if barrier.last {
            // New reads are for the new definition. With no barrier yet, there is nothing to keep.
            barrier.reads = last?.reads.clone();
        }
        Some(barrier)
    }

    async fn until_due(&self, basis: &Basis, last: &Last) {
        let replica = &self.leader.node.replica;
        let changed = replica.until(|state| {
            let record = state.pipelines.get(&self.id)?;
            let paused = state.hold_reason(record).is_some();
            let has_work = !last.busy_nodes.is_empty()
                && self.handle.pacer.lock().any_can_work(
                    state,
                    &basis.definition,
                    &last.busy_nodes,
                );
            (has_work
                || !basis.holds(state)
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
