//! Makes the channels of one deployment, and hands each end to the actor or the peer that uses it.

use std::{collections::HashMap, sync::Arc};

use noetl_core::{Error, Result};
use noetl_pb::{Edge, Input, Node, Placement, Route};
use tokio::sync::mpsc::{self, Receiver, Sender};

use crate::{
    Message, OutgoingEdge,
    exchange::{CHANNEL_MESSAGES, Exchange, Routing},
    fragment::Fragments,
};

/// The ends of channels whose other end is on another worker.
#[derive(Default)]
pub struct RemoteEdges {
    pub outgoing: Vec<OutgoingEdge>,
    pub incoming: HashMap<Edge, Sender<Message>>,
}

/// A channel, with the input that it feeds.
type InputReceiver = (usize, Receiver<Message>);

#[derive(Default)]
pub(crate) struct Wiring {
    /// By sending node and slot.
    pub(crate) exchanges: foldhash::HashMap<(u64, usize), Vec<Exchange>>,
    /// By receiving node and slot.
    pub(crate) receivers: foldhash::HashMap<(u64, usize), Vec<InputReceiver>>,
    pub(crate) remote: RemoteEdges,
}

/// Where a deployment runs, as one worker sees it.
pub(crate) struct Topology<'a> {
    pub(crate) pipeline: u64,
    pub(crate) placement: &'a Placement,
    pub(crate) worker: u64,
    pub(crate) vnode_count: u16,
}

impl Topology<'_> {
    pub(crate) fn slots_of(&self, node: &Node) -> std::ops::Range<usize> {
        0..if node.single { 1 } else { self.placement.slots.len() }
    }

    pub(crate) fn is_here(&self, slot: usize) -> bool {
        self.placement.slots[slot].worker == self.worker
    }

    fn slot_of_vnode(&self) -> Result<Arc<[u32]>> {
        let owners: HashMap<u32, u32> = (self.placement.slots.iter().zip(0..))
            .flat_map(|(slot, index)| slot.vnodes.iter().map(move |vnode| (*vnode, index)))
            .collect();
        let slots = (0..self.vnode_count.into()).map(|vnode| owners.get(&vnode).copied());
        slots.collect::<Option<_>>().ok_or_else(|| Error::invalid("a vnode has no slot"))
    }
}

impl Wiring {
    pub(crate) fn of(fragments: &Fragments, topology: &Topology<'_>) -> Result<Self> {
        let mut wiring = Self::default();
        let slot_of_vnode = topology.slot_of_vnode()?;
        for to in fragments.members.iter().flatten() {
            for (index, input) in to.inputs.iter().enumerate() {
                if fragments.fused(input.node, to.id) {
                    continue;
                }
                for from_slot in topology.slots_of(fragments.node(input.node)) {
                    let to_slots = match input.route() {
                        Route::Local => from_slot..from_slot + 1,
                        _ => topology.slots_of(to),
                    };
                    let senders: Vec<_> = to_slots
                        .filter_map(|to_slot| {
                            wiring.channel(topology, to, index, from_slot, to_slot)
                        })
                        .collect();
                    if topology.is_here(from_slot) {
                        let exchange = Exchange::new(routing(input, &slot_of_vnode), senders);
                        wiring.exchanges.entry((input.node, from_slot)).or_default().push(exchange);
                    }
                }
            }
        }
        Ok(wiring)
    }

    /// Makes the channel if either end is here, and returns its sender if that end is.
    fn channel(
        &mut self,
        topology: &Topology<'_>,
        to: &Node,
        input: usize,
        from_slot: usize,
        to_slot: usize,
    ) -> Option<Sender<Message>> {
        if !topology.is_here(from_slot) && !topology.is_here(to_slot) {
            return None;
        }
        let edge = Edge {
            pipeline: topology.pipeline,
            generation: topology.placement.generation,
            node: to.id,
            input: input as u32,
            from_slot: from_slot as u32,
            to_slot: to_slot as u32,
        };
        let (sender, receiver) = mpsc::channel(CHANNEL_MESSAGES);
        if topology.is_here(to_slot) {
            self.receivers.entry((to.id, to_slot)).or_default().push((input, receiver));
        } else {
            let is_hashed = to.inputs[input].route() == Route::Hash;
            self.remote.outgoing.push(OutgoingEdge::new(edge, receiver, is_hashed));
        }
        if topology.is_here(from_slot) {
            return Some(sender);
        }
        self.remote.incoming.insert(edge, sender);
        None
    }
}

fn routing(input: &Input, slot_of_vnode: &Arc<[u32]>) -> Routing {
    match input.route() {
        Route::Local | Route::Gather | Route::Broadcast => Routing::All,
        Route::Spread => Routing::Spread,
        Route::Hash => Routing::Hash {
            columns: input.hash_columns.clone(),
            slot_of_vnode: slot_of_vnode.clone(),
        },
    }
}
