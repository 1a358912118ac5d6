//! One worker's actors of one deployment: starts them, takes barriers through them, and stops them
//! when dropped.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use noetl_core::{Error, Result, Vnode};
use noetl_proto::{Barrier, BarrierReport, Node, Pipeline, Placement, StepKind};
use noetl_state::PipelineState;
use tokio::{
    runtime::Handle,
    sync::{Mutex, Notify, mpsc, watch},
    task::JoinSet,
};

use crate::{
    Frontier, MemoryBudget, Message, Operator, OperatorContext, RemoteEdges, Signals,
    actor::{Actor, InputChannel},
    chain::{Link, Outputs, Purpose},
    exchange::closed,
    fragment::Fragments,
    report::merge,
    timer::Timer,
    wiring::{Topology, Wiring},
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
    pub fn start(options: &DataflowOptions<'_>) -> Result<(Self, RemoteEdges)> {
        let nodes: Vec<Arc<Node>> = options.pipeline.nodes().cloned().map(Arc::new).collect();
        let fragments = Fragments::of(&nodes)?;
        let topology = Topology {
            pipeline: options.pipeline.id,
            placement: options.placement,
            worker: options.worker,
            vnode_count: options.vnode_count,
        };
        let mut wiring = Wiring::of(&fragments, &topology)?;
        let failure_signal = FailureSignal::default();
        let mut barrier_senders = Vec::new();
        let mut built = Vec::new();
        for members in &fragments.members {
            for slot in topology.slots_of(&members[0]).filter(|slot| topology.is_here(*slot)) {
                let signals = Signals::new(failure_signal.barrier_wanted.clone());
                let timer = timer_of(options, members);
                let links =
                    link_up(options, &fragments, members, slot, &signals, &timer, &mut wiring)?;
                let mut channels = channels_of(members, slot, &mut wiring);
                if channels.is_empty() {
                    let (barrier_sender, receiver) = mpsc::channel(1);
                    barrier_senders.push(barrier_sender);
                    channels.push(InputChannel::new(receiver, 0, 0));
                }
                let memory = options.memory.share();
                built.push(Actor::new(
                    links,
                    channels,
                    signals,
                    options.state.clone(),
                    memory,
                    timer,
                ));
            }
        }

        let (report, reports) = mpsc::channel(built.len() + 1);
        let mut actors = JoinSet::new();
        for actor in built {
            actors.spawn_on(run(actor, report.clone(), failure_signal.clone()), options.runtime);
        }
        Ok((
            Self { barrier_senders, reports: Mutex::new(reports), failure_signal, actors },
            wiring.remote,
        ))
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

fn kind_of(pipeline: &Pipeline, node: &Node) -> Option<StepKind> {
    pipeline.step(&node.step).map(|step| step.kind())
}

fn purpose_of(pipeline: &Pipeline, node: &Node) -> Purpose {
    let is_candidate = |id| pipeline.candidate_nodes().any(|candidate| candidate.id == id);
    if is_candidate(node.id) {
        Purpose::Candidate { reads_live: node.inputs.iter().any(|input| !is_candidate(input.node)) }
    } else if kind_of(pipeline, node) == Some(StepKind::Tap) {
        Purpose::Tap
    } else {
        Purpose::Live
    }
}

fn timer_of(options: &DataflowOptions<'_>, members: &[Arc<Node>]) -> Timer {
    let is_limited = |node: &Node| {
        options.view_time_limit.is_some() && kind_of(options.pipeline, node) == Some(StepKind::View)
    };
    let steps: Vec<_> =
        members.iter().map(|node| is_limited(node).then_some(&*node.step)).collect();
    Timer::new(&steps, options.view_time_limit.unwrap_or_default())
}

fn link_up(
    options: &DataflowOptions<'_>,
    fragments: &Fragments,
    members: &[Arc<Node>],
    slot: usize,
    signals: &Signals,
    timer: &Timer,
    wiring: &mut Wiring,
) -> Result<Vec<Link>> {
    let mut vnodes: Vec<Vnode> = match members[0].single {
        true => vec![0],
        false => options.placement.slots[slot].vnodes.iter().map(|v| *v as Vnode).collect(),
    };
    vnodes.sort_unstable();
    let vnodes: Arc<[Vnode]> = vnodes.into();

    let mut links: Vec<Link> = Vec::new();
    for node in members {
        let position = links.len();
        for (index, input) in node.inputs.iter().enumerate() {
            if let Some(from) = links.iter().position(|link| link.node.id == input.node) {
                links[from].outputs.fused.push((position - from, index));
            }
        }
        let context = OperatorContext {
            node: node.clone(),
            inputs: node
                .inputs
                .iter()
                .map(|input| fragments.node(input.node).columns.clone())
                .collect(),
            vnodes: vnodes.clone(),
            vnode_count: options.vnode_count,
            state: options.state.clone(),
            signals: signals.clone(),
        };
        let operator = (options.build_operator)(&context).map_err(|e| e.in_step(&node.step))?;
        let exchanges = wiring.exchanges.remove(&(node.id, slot)).unwrap_or_default();
        let outputs = Outputs::new(exchanges, timer.clone(), position);
        let (frontier, purpose) = (Frontier::COMPLETE, purpose_of(options.pipeline, node));
        links.push(Link { node: node.clone(), operator, outputs, frontier, purpose });
    }
    Ok(links)
}

fn channels_of(members: &[Arc<Node>], slot: usize, wiring: &mut Wiring) -> Vec<InputChannel> {
    let mut channels = Vec::new();
    for (link, node) in members.iter().enumerate() {
        let receivers = wiring.receivers.remove(&(node.id, slot)).unwrap_or_default();
        channels.extend(
            receivers.into_iter().map(|(input, from)| InputChannel::new(from, link, input)),
        );
    }
    channels
}

async fn run(
    mut actor: Actor,
    reports: mpsc::Sender<BarrierReport>,
    failure_signal: FailureSignal,
) {
    let timer = actor.timer.clone();
    let epochs = async {
        loop {
            let (barrier, report) = actor.run_epoch().await?;
            if reports.send(report).await.is_err() || barrier.last {
                return Ok(());
            }
        }
    };
    match AssertUnwindSafe(timer.measure(epochs)).catch_unwind().await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => failure_signal.raise(error),
        Err(_) => failure_signal.raise(actor.panic_error()),
    }
    // Its channels stay open, so that no neighbour reports their closing in place of the cause.
    std::future::pending::<()>().await;
}
