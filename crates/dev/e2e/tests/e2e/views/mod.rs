//! Views made over SQL, compared with what PostgreSQL computes from scratch.

mod access;
pub(crate) mod client;
mod differential;
mod event_time;
mod generate;
mod logic;
mod nexmark;
mod ordering;
mod pair;
mod statements;
mod tpch;
mod types;
mod watermarks;
