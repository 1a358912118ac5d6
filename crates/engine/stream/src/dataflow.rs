//! One worker's actors of one deployment: starts them, takes barriers through them, and stops them
//! when dropped.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use noetl_core::{Error, Result};
use noetl_pb::{Barrier, BarrierReport, Pipeline, Placement};
use noetl_state::PipelineState;
use tokio::{
    runtime::Handle,
    sync::{Mutex, Notify, mpsc, watch},
    task::JoinSet,
};

use crate::{
    Frontier, Handover, MemoryBudget, Message, Operator, OperatorContext, RemoteEdges,
    actor::Actor,
    assemble::{Assembled, assemble},
    exchange::closed,
    report::merge,
};

pub struct DataflowOptions<'a> {
    pub pipeline: &'a Pipeline,
    pub placement: &'a Placement,
    /// The slots of this worker are started.
    pub worker: u64,
    pub vnode_count: u16,
    pub state: PipelineState,
    pub memory: MemoryBudget,
    /// How long an actor may work for one view in one epoch.
    pub view_time_limit: Option<Duration>,
    /// Where the actors run.
    pub runtime: &'a Handle,
    pub build_operator: &'a dyn Fn(&OperatorContext) -> Result<Box<dyn Operator>>,
}

pub struct Dataflow {
    /// Barriers enter here: one sender for each actor that no exchange feeds.
    barrier_senders: Vec<mpsc::Sender<Message>>,
    reports: Mutex<mpsc::Receiver<BarrierReport>>,
    failure_signal: FailureSignal,
    actors: JoinSet<()>,
    /// Where each actor goes after the last barrier.
    finished: Arc<parking_lot::Mutex<Handover>>,
}

/// Holds a deployment's first failure.
#[derive(Clone, Default)]
pub struct FailureSignal {
    failure: watch::Sender<Option<Error>>,
    barrier_wanted: Arc<Notify>,
}

impl FailureSignal {
    /// Fails the deployment, and asks for the barrier that will report it.
    pub fn raise(&self, error: Error) {
        self.failure.send_modify(|first| _ = first.get_or_insert(error));
        self.barrier_wanted.notify_one();
    }

    pub async fn failure(&self) -> Error {
        let mut failures = self.failure.subscribe();
        let failure = failures.wait_for(Option::is_some).await.ok().and_then(|first| first.clone());
        failure.unwrap_or_else(closed)
    }

    /// Waits until an actor wants a barrier before the next tick.
    pub async fn barrier_wanted(&self) {
        self.barrier_wanted.notified().await;
    }
}

impl Dataflow {
    /// Operators are taken from `previous` where they can be, and else built.
    pub fn start(options: &DataflowOptions<'_>, previous: Handover) -> Result<(Self, RemoteEdges)> {
        let failure_signal = FailureSignal::default();
        let Assembled { actors: built, barrier_senders, remote, fragments } =
            assemble(options, previous, &failure_signal.barrier_wanted)?;
        let (report, reports) = mpsc::channel(built.len() + 1);
        let finished =
            Arc::new(parking_lot::Mutex::new(Handover::new(fragments, options.placement)));
        let mut actors = JoinSet::new();
        for actor in built {
            let run = run(actor, report.clone(), failure_signal.clone(), finished.clone());
            actors.spawn_on(run, options.runtime);
        }
        let reports = Mutex::new(reports);
        Ok((Self { barrier_senders, reports, failure_signal, actors, finished }, remote))
    }

    /// Gives its operators up to the next generation. It has them all once the last barrier has
    /// passed, and they may be used only if that epoch was committed.
    pub fn hand_over(&self) -> Handover {
        std::mem::take(&mut *self.finished.lock()).dismantle()
    }

    pub fn failure_signal(&self) -> &FailureSignal {
        &self.failure_signal
    }

    /// Returns once every actor here has passed the barrier and written its state.
    pub async fn pass_barrier(&self, barrier: Barrier) -> Result<BarrierReport> {
        let collect = async {
            let mut reports = self.reports.lock().await;
            let message = Message::Barrier(Arc::new(barrier), Frontier::COMPLETE);
            for barrier_sender in &self.barrier_senders {
                barrier_sender.send(message.clone()).await.map_err(|_| closed())?;
            }
            let mut total = BarrierReport { complete: true, ..BarrierReport::default() };
            for _ in 0..self.actors.len() {
                merge(&mut total, reports.recv().await.ok_or_else(closed)?);
            }
            total.busy_nodes.sort_unstable();
            total.busy_nodes.dedup();
            Ok(total)
        };
        tokio::select! {
            biased;
            failure = self.failure_signal.failure() => Err(failure),
            total = collect => total,
        }
    }
}

async fn run(
    mut actor: Actor,
    reports: mpsc::Sender<BarrierReport>,
    failure_signal: FailureSignal,
    finished: Arc<parking_lot::Mutex<Handover>>,
) {
    let timer = actor.timer.clone();
    let epochs = async {
        loop {
            let (barrier, report) = actor.run_epoch().await?;
            if barrier.last {
                return Ok(report);
            }
            reports.send(report).await.map_err(|_| closed())?;
        }
    };
    let error = match AssertUnwindSafe(timer.measure(epochs)).catch_unwind().await {
        Ok(Ok(last_report)) => {
            finished.lock().add(actor);
            _ = reports.send(last_report).await;
            return;
        }
        Ok(Err(error)) => error,
        Err(_) => actor.panic_error(),
    };
    failure_signal.raise(error);
    // Its channels stay open, so that no neighbour reports their closing in place of the cause.
    std::future::pending::<()>().await;
}
