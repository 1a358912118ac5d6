//! The worker. It follows meta's committed view, runs its share of each pipeline, drives the
//! executions that meta gives it, and serves SQL and results. Its disk is only a cache.

mod allocator;
mod catalog;
mod changelog;
mod check;
mod currency;
mod deployment;
mod driver;
mod engine;
mod exchange;
mod exit;
mod membership;
mod memory;
mod nodes;
mod probes;
mod records;
mod service;
mod set_aside;
mod state;
mod subscribe;
mod view;
mod webhooks;
mod worker;

pub use allocator::Allocator;
pub use check::check;
pub use exit::exit;
pub use worker::{Worker, WorkerOptions};
