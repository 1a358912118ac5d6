//! Runs a plan on one worker: the operator contract, actors, and the exchanges between them.
//! It knows no particular operator and no connector.

mod change;
mod operator;
mod signals;

pub use change::{BATCH_ROWS, Change};
pub use operator::{Frontier, Operator, OperatorContext, Output, closed_below};
pub use signals::Signals;
