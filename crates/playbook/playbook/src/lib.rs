//! Playbooks: from YAML to a validated graph of steps.
//!
//! The keys of a step are the fields of its struct in `model`, and those of its `tool` come from
//! the connector registry. `keys` puts them together, for both the checks and the JSON Schema.
//! `parse` builds the model, and `rules` checks what spans steps. Every mistake found goes into
//! [`Diagnostics`]. `connector` builds the same model from a statement of SQL.

mod connector;
mod keys;
mod model;
mod parse;
mod rules;
#[cfg(test)]
mod tests;
mod workload;

pub use connector::of_connector;
pub use keys::json_schema;
pub use model::*;
pub use noetl_connect::{ColumnSpec, Mode, SinkStep, SourceStep, Watermark};
pub use noetl_options::{Diagnostics, nearest, template, yaml::MAX_PLAYBOOK_BYTES};
pub use parse::parse;
pub use workload::apply_set;
