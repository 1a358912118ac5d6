//! Playbooks: from YAML to a validated graph of steps.
//!
//! `yaml` reads the text into nodes that know their lines. `keys` lists every key with its
//! `shape`; that one list drives both the checks and the JSON Schema. `parse` builds the `model`,
//! and `rules` checks what spans keys and steps. Every mistake found goes into [`Diagnostics`].

mod diagnostics;
mod keys;
mod model;
mod parse;
mod rules;
mod schema;
mod shape;
pub mod template;
#[cfg(test)]
mod tests;
mod tools;
mod workload;
mod yaml;

pub use diagnostics::{Diagnostic, Diagnostics, nearest};
pub use model::*;
pub use parse::parse;
pub use schema::json_schema;
pub use tools::*;
pub use workload::apply_set;
pub use yaml::MAX_PLAYBOOK_BYTES;
