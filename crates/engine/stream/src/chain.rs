//! The fused operators of one actor, which hand changes to each other by direct calls.

use std::sync::Arc;

use async_trait::async_trait;
use noetl_core::Result;
use noetl_pb::{Barrier, BarrierReport, Node};

use crate::{
    Change, Derivation, Frontier, Message, Operator, Origin, Output, Signals, exchange::Exchange,
    memory::MemoryShare, timer::Timer,
};

/// One operator, and where its output goes.
pub(crate) struct Link {
    pub(crate) node: Arc<Node>,
    pub(crate) operator: Box<dyn Operator>,
    pub(crate) signals: Signals,
    pub(crate) outputs: Outputs,
    /// The merged frontiers of the inputs that have passed the current barrier.
    pub(crate) frontier: Frontier,
    pub(crate) purpose: Purpose,
    pub(crate) memory: MemoryShare,
}

impl Link {
    pub(crate) fn take_frontier(&mut self, input: usize, frontier: Frontier) {
        self.operator.input_frontier(input, &frontier);
        self.frontier = self.frontier.merge(frontier);
    }

    pub(crate) fn count_memory(&mut self) {
        self.memory.set(self.operator.memory_bytes());
    }
}

/// What a node is for, which decides who waits until it is complete.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Live,
    /// It serves a reader outside the pipeline, so the pipeline can settle without it.
    Tap,
    /// It is being filled beside the live nodes. One that reads them does not wait for their reads.
    Candidate {
        reads_live: bool,
    },
}

pub(crate) struct Outputs {
    /// How many links further on the reader is, and which of its inputs this is.
    pub(crate) fused: Vec<(usize, usize)>,
    pub(crate) exchanges: Vec<Exchange>,
    rows: u64,
    timer: Timer,
    /// The link's place in its chain, by which the timer knows it.
    position: usize,
}

impl Outputs {
    pub(crate) fn new(exchanges: Vec<Exchange>, timer: Timer, position: usize) -> Self {
        Self { fused: Vec::new(), exchanges, rows: 0, timer, position }
    }
}

struct Emitter<'a> {
    outputs: &'a mut Outputs,
    later: &'a mut [Link],
    origin: Option<&'a Origin<'a>>,
}

impl Emitter<'_> {
    /// Counts time for this link, and returns the link that called it.
    fn start_timing(&self) -> Option<usize> {
        self.outputs.timer.switch_to(Some(self.outputs.position))
    }

    fn end_timing(&self, caller: Option<usize>) {
        self.outputs.timer.switch_to(caller);
    }

    async fn send(&mut self, change: Change, origin: Option<&Origin<'_>>) -> Result<()> {
        self.outputs.timer.check().await?;
        if change.rows == 0 {
            return Ok(());
        }
        self.outputs.rows += change.rows as u64;
        for exchange in &mut self.outputs.exchanges {
            exchange.send(&change).await?;
        }
        for (distance, input) in &self.outputs.fused {
            push(&mut self.later[distance - 1..], *input, change.clone(), origin).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Output for Emitter<'_> {
    async fn emit(&mut self, change: Change) -> Result<()> {
        self.send(change, None).await
    }

    async fn emit_derived(&mut self, change: Change, from: Derivation<'_>) -> Result<()> {
        self.send(change, Some(&Origin { last: from, earlier: self.origin })).await
    }

    fn origin(&self) -> Option<&Origin<'_>> {
        self.origin
    }
}

/// The first link's operator and node, with an output that leads to the rest.
fn first(links: &mut [Link]) -> (&mut dyn Operator, &Node, Emitter<'_>) {
    let (link, later) = links.split_first_mut().expect("an edge leads to a link");
    let out = Emitter { outputs: &mut link.outputs, later, origin: None };
    (link.operator.as_mut(), &link.node, out)
}

pub(crate) async fn push(
    links: &mut [Link],
    input: usize,
    change: Change,
    origin: Option<&Origin<'_>>,
) -> Result<()> {
    let (operator, node, out) = first(links);
    let mut out = Emitter { origin, ..out };
    let caller = out.start_timing();
    let changed = operator.change(input, change, &mut out).await;
    out.end_timing(caller);
    changed.map_err(|error| error.in_step(&node.step))?;
    links[0].count_memory();
    if links[0].memory.must_spill() { Box::pin(spill(links)).await } else { Ok(()) }
}

async fn spill(links: &mut [Link]) -> Result<()> {
    let (operator, node, mut out) = first(links);
    let caller = out.start_timing();
    let spilled = operator.spill(&mut out).await;
    out.end_timing(caller);
    spilled.map_err(|error| error.in_step(&node.step))?;
    links[0].count_memory();
    Ok(())
}

pub(crate) async fn produce(links: &mut [Link]) -> Result<()> {
    let (operator, node, mut out) = first(links);
    let caller = out.start_timing();
    let produced = operator.produce(&mut out).await;
    out.end_timing(caller);
    produced.map_err(|error| error.in_step(&node.step))?;
    links[0].count_memory();
    Ok(())
}

/// Takes a barrier through the first link, whose inputs have all passed it.
pub(crate) async fn pass_barrier(
    links: &mut [Link],
    barrier: &Arc<Barrier>,
    report: &mut BarrierReport,
) -> Result<()> {
    let mut frontier = std::mem::replace(&mut links[0].frontier, Frontier::COMPLETE);
    let purpose = links[0].purpose;
    frontier.complete |= matches!(purpose, Purpose::Candidate { reads_live: true });
    let (operator, node, mut out) = first(links);
    let caller = out.start_timing();
    let passed = operator.barrier(barrier, &mut frontier, &mut out).await;
    out.end_timing(caller);
    passed.map_err(|error| error.in_step(&node.step))?;

    let Emitter { outputs, later, .. } = out;
    for (distance, input) in &outputs.fused {
        later[distance - 1].take_frontier(*input, frontier);
    }
    let mut blocked_micros = 0;
    for exchange in &mut outputs.exchanges {
        exchange.send_to_all(Message::Barrier(barrier.clone(), frontier)).await?;
        blocked_micros += exchange.take_blocked_micros();
    }
    match purpose {
        Purpose::Live => report.complete &= frontier.complete,
        Purpose::Tap => {}
        Purpose::Candidate { .. } => report.preparing |= !frontier.complete,
    }
    report.unfinished_nodes.extend((!frontier.complete).then_some(node.id));
    report.blocked_micros.extend((blocked_micros > 0).then_some((node.id, blocked_micros)));
    let rows = std::mem::take(&mut outputs.rows);
    report.rows.extend((rows > 0).then_some((node.id, rows)));
    links[0].count_memory();
    Ok(())
}
