//! What users write to configure a step, and how it is checked.
//!
//! A struct that derives [`Options`] declares each option once, and gets a [`Shape`] from that. The
//! [`Checker`] compares a tree of [`yaml::Node`]s with a shape, reports every mistake to
//! [`Diagnostics`], and gives the JSON that serde reads the struct from. The same shape gives the
//! JSON Schema, and the list of options whose change keeps state.

mod checker;
mod diagnostics;
mod pairs;
mod path;
mod schema;
mod shape;
pub mod template;
pub mod yaml;

pub use checker::{Checker, Replacements};
pub use diagnostics::{Diagnostic, Diagnostics, Report, choices, nearest};
pub use noetl_options_derive::Options;
pub use pairs::from_pairs;
pub use path::Path;
pub use shape::{Key, Options, Rate, Shape};
