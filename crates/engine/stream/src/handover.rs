//! Passes operators from a generation that has ended to the next, with their caches and connections.
//!
//! After a committed barrier, an operator is as one that was built from that checkpoint and has read
//! its state back. So it may go on wherever such an operator would be built: for the same node, on
//! the same vnodes. Only the channels and actors around it are made again.

use std::sync::Arc;

use foldhash::HashMap;
use noetl_pb::{Node, Placement, Slot};

use crate::{Operator, Signals, actor::Actor, fragment::Fragments};

/// The operators of one generation on one worker. The default has none.
#[derive(Default)]
pub struct Handover {
    fragments: Fragments,
    slots: Vec<Slot>,
    /// Their channels stay open, since a neighbour may not have taken the last barrier yet.
    finished: Vec<Actor>,
    /// By node and slot.
    operators: HashMap<(u64, usize), KeptOperator>,
}

pub(crate) struct KeptOperator {
    /// The node that it ran.
    pub(crate) node: Arc<Node>,
    pub(crate) operator: Box<dyn Operator>,
    pub(crate) signals: Signals,
}

impl Handover {
    pub(crate) fn new(fragments: Fragments, placement: &Placement) -> Self {
        Self { fragments, slots: placement.slots.clone(), ..Self::default() }
    }

    /// Takes in an actor that has passed the last barrier.
    pub(crate) fn add(&mut self, actor: Actor) {
        self.finished.push(actor);
    }

    /// Takes the actors apart, once all have finished.
    pub(crate) fn dismantle(mut self) -> Self {
        self.operators.reserve(self.finished.iter().map(|actor| actor.links.len()).sum());
        for actor in self.finished.drain(..) {
            for link in actor.links {
                let kept = KeptOperator {
                    node: link.node,
                    operator: link.operator,
                    signals: link.signals,
                };
                self.operators.insert((kept.node.id, actor.slot), kept);
            }
        }
        self
    }

    /// Has a node's operators built again, for a reason that the node does not show.
    pub fn discard(&mut self, node: u64) {
        (0..self.slots.len()).for_each(|slot| _ = self.operators.remove(&(node, slot)));
    }

    /// Keeps only the operators whose vnodes are the same in the next placement. A node's operators
    /// may share limits between slots, so a parallel one goes on in all of them or in none.
    pub(crate) fn fit_to(&mut self, placement: &Placement) {
        if self.slots != placement.slots {
            self.operators.retain(|_, kept| kept.node.single);
        }
    }

    /// The last generation's copy of a node if it is unchanged, which makes comparing them free.
    pub(crate) fn share(&self, node: &Node) -> Arc<Node> {
        let unchanged = self.fragments.find(node.id).filter(|before| ***before == *node);
        unchanged.cloned().unwrap_or_else(|| Arc::new(node.clone()))
    }

    /// The operator that goes on for a node of the next plan, if one does. The node's step may have
    /// another name, and its inputs may be other nodes with the same columns.
    pub(crate) fn take(
        &mut self,
        node: &Arc<Node>,
        slot: usize,
        plan: &Fragments,
    ) -> Option<KeptOperator> {
        let mut kept = self.operators.remove(&(node.id, slot))?;
        let before = &kept.node;
        let same_columns =
            |a: &Arc<Node>, b: &Arc<Node>| Arc::ptr_eq(a, b) || a.columns == b.columns;
        let same_inputs =
            before.inputs.len() == node.inputs.len()
                && before.inputs.iter().zip(&node.inputs).all(|(old, new)| {
                    same_columns(self.fragments.node(old.node), plan.node(new.node))
                });
        let fits = same_inputs
            && same_columns(before, node)
            && (before.single, before.continue_on_error) == (node.single, node.continue_on_error);
        (fits && kept.operator.takes_over(before, node)).then_some(kept)
    }
}
