//! Puts one worker's actors together from a plan: their operators, and the channels between them.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use noetl_core::{Result, Vnode};
use noetl_pb::{Node, StepKind};
use tokio::sync::{Notify, mpsc};

use crate::{
    DataflowOptions, Frontier, Handover, Message, Operator, OperatorContext, RemoteEdges, Signals,
    actor::{Actor, InputChannel},
    chain::{Link, Outputs, Purpose},
    fragment::Fragments,
    timer::Timer,
    wiring::{Topology, Wiring},
};

pub(crate) struct Assembled {
    pub(crate) actors: Vec<Actor>,
    /// Barriers enter here: one sender for each actor that no exchange feeds.
    pub(crate) barrier_senders: Vec<mpsc::Sender<Message>>,
    pub(crate) remote: RemoteEdges,
    pub(crate) fragments: Fragments,
}

pub(crate) fn assemble(
    options: &DataflowOptions<'_>,
    mut previous: Handover,
    barrier_wanted: &Arc<Notify>,
) -> Result<Assembled> {
    let DataflowOptions { pipeline, placement, worker, vnode_count, .. } = *options;
    previous.fit_to(placement);
    let nodes: Vec<Arc<Node>> = pipeline.nodes().map(|node| previous.share(node)).collect();
    let fragments = Fragments::of(&nodes)?;
    let topology = Topology { pipeline: pipeline.id, placement, worker, vnode_count };
    let steps = pipeline.steps.iter().chain(pipeline.candidates());
    let mut assembler = Assembler {
        options,
        fragments: &fragments,
        kinds: steps.map(|step| (step.name.as_str(), step.kind())).collect(),
        candidates: pipeline.candidate_nodes().map(|node| node.id).collect(),
        wiring: Wiring::of(&fragments, &topology)?,
        previous,
        barrier_wanted,
        barrier_senders: Vec::new(),
    };
    let mut actors = Vec::new();
    for members in &fragments.members {
        for slot in topology.slots_of(&members[0]).filter(|slot| topology.is_here(*slot)) {
            actors.push(assembler.actor(members, slot)?);
        }
    }
    let Assembler { wiring, barrier_senders, .. } = assembler;
    Ok(Assembled { actors, barrier_senders, remote: wiring.remote, fragments })
}

struct Assembler<'a> {
    options: &'a DataflowOptions<'a>,
    fragments: &'a Fragments,
    /// By step name.
    kinds: HashMap<&'a str, StepKind>,
    candidates: HashSet<u64>,
    wiring: Wiring,
    previous: Handover,
    barrier_wanted: &'a Arc<Notify>,
    barrier_senders: Vec<mpsc::Sender<Message>>,
}

impl Assembler<'_> {
    fn actor(&mut self, members: &[Arc<Node>], slot: usize) -> Result<Actor> {
        let timer = self.timer(members);
        let mut links: Vec<Link> = Vec::with_capacity(members.len());
        let mut channels = Vec::new();
        for (position, node) in members.iter().enumerate() {
            for (index, input) in node.inputs.iter().enumerate() {
                if self.fragments.fused(input.node, node.id) {
                    let from = self.fragments.position(input.node);
                    links[from].outputs.fused.push((position - from, index));
                }
            }
            for (input, from) in self.wiring.receivers.remove(&(node.id, slot)).unwrap_or_default()
            {
                channels.push(InputChannel::new(from, position, input));
            }
            let (operator, signals) = self.operator(node, slot)?;
            let exchanges = self.wiring.exchanges.remove(&(node.id, slot)).unwrap_or_default();
            links.push(Link {
                node: node.clone(),
                operator,
                signals,
                outputs: Outputs::new(exchanges, timer.clone(), position),
                frontier: Frontier::COMPLETE,
                purpose: self.purpose_of(node),
                memory: self.options.memory.share(),
            });
        }
        if channels.is_empty() {
            let (barrier_sender, receiver) = mpsc::channel(1);
            self.barrier_senders.push(barrier_sender);
            channels.push(InputChannel::new(receiver, 0, 0));
        }
        let DataflowOptions { state, memory, .. } = self.options;
        Ok(Actor::new(slot, links, channels, state.clone(), memory.clone(), timer))
    }

    fn operator(&mut self, node: &Arc<Node>, slot: usize) -> Result<(Box<dyn Operator>, Signals)> {
        if let Some(kept) = self.previous.take(node, slot, self.fragments) {
            kept.signals.move_to(self.barrier_wanted.clone(), &kept.node, node);
            return Ok((kept.operator, kept.signals));
        }
        let mut vnodes: Vec<Vnode> = match node.single {
            true => vec![0],
            false => {
                self.options.placement.slots[slot].vnodes.iter().map(|v| *v as Vnode).collect()
            }
        };
        vnodes.sort_unstable();
        let inputs = node.inputs.iter().map(|input| self.fragments.node(input.node));
        let context = OperatorContext {
            node: node.clone(),
            inputs: inputs.map(|input| input.columns.clone()).collect(),
            vnodes: vnodes.into(),
            vnode_count: self.options.vnode_count,
            state: self.options.state.clone(),
            signals: Signals::new(self.barrier_wanted.clone()),
            memory: self.options.memory.clone(),
        };
        let operator =
            (self.options.build_operator)(&context).map_err(|e| e.in_step(&node.step))?;
        Ok((operator, context.signals))
    }

    fn timer(&self, members: &[Arc<Node>]) -> Timer {
        let limit = self.options.view_time_limit;
        let is_limited = |node: &Node| limit.is_some() && self.is_of(node, StepKind::View);
        let steps: Vec<_> =
            members.iter().map(|node| is_limited(node).then_some(&*node.step)).collect();
        Timer::new(&steps, limit.unwrap_or_default())
    }

    fn purpose_of(&self, node: &Node) -> Purpose {
        if self.candidates.contains(&node.id) {
            let reads_live = node.inputs.iter().any(|input| !self.candidates.contains(&input.node));
            Purpose::Candidate { reads_live }
        } else if self.is_of(node, StepKind::Tap) {
            Purpose::Tap
        } else {
            Purpose::Live
        }
    }

    fn is_of(&self, node: &Node, kind: StepKind) -> bool {
        self.kinds.get(node.step.as_str()) == Some(&kind)
    }
}
