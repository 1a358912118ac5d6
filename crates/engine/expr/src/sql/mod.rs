//! Makes DataFusion's SQL mean what PostgreSQL's means.
//!
//! DataFusion types an operator or literal by its own rules as soon as it meets one. So `syntax`
//! first respells them as calls of our functions, which `udf` types as PostgreSQL does. Once the plan
//! is whole, `analyzer` spells out every cast and turns comparisons and `CASE` back into DataFusion's
//! own, for its optimiser to see. `lower` then gives the form that views store.

mod aggregate;
mod analyzer;
mod bind;
mod error;
mod exact_sums;
mod frames;
mod guard;
mod key_bytes;
mod keys;
mod lower;
mod nondeterministic;
mod offset;
mod planner;
mod pushdown;
mod respell;
mod session;
mod syntax;
mod total;
mod udf;
mod whole_row;

pub use analyzer::{bind_expression, parameter_types};
pub use error::error;
pub(crate) use error::external;
pub use lower::lower;
pub use nondeterministic::now_at;
pub use respell::array_function;
pub use session::session_state;
pub use syntax::rewrite_statement;
