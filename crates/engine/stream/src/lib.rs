//! Runs a plan on one worker: the operator contract, actors, and the exchanges between them.
//! It knows no particular operator and no connector.

mod actor;
mod assemble;
mod chain;
mod change;
mod dataflow;
mod exchange;
mod fragment;
mod handover;
#[cfg(test)]
mod handover_tests;
mod memory;
mod net_rows;
mod operator;
mod origin;
mod outgoing;
mod report;
pub mod set_aside;
mod signals;
mod spill_file;
mod timer;
mod wire;
mod wiring;

pub use change::{BATCH_ROWS, Change};
pub use dataflow::{Dataflow, DataflowOptions, FailureSignal};
pub use exchange::Message;
pub use handover::Handover;
pub use memory::MemoryBudget;
pub use net_rows::{NetParts, NetRows, WeightedRows, too_many_copies};
pub use operator::{Frontier, Operator, OperatorContext, Output};
pub use origin::{Derivation, Origin};
pub use outgoing::OutgoingEdge;
pub use signals::Signals;
pub use spill_file::SpillFile;
pub use wiring::RemoteEdges;
