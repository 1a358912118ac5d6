//! The kernels of PostgreSQL's operators and functions.

mod arithmetic;
mod array;
mod compare;
mod encoding;
mod fields;
mod holistic;
mod json;
mod json_build;
mod json_order;
mod json_path;
mod math;
mod pattern;
mod regex;
mod series;
mod template;
mod text;
mod time;

use noetl_core::Error;

pub(crate) use compare::COMPARISONS;
pub(crate) use fields::extract_scale;
pub use json_order::JSONB_SORT_KEY;
pub(crate) use json_order::jsonb_sort_keys;
pub(crate) use regex::{DIRECTOR, needs_director, takes_regex};
pub(crate) use series::{MAX_GENERATED_VALUES, too_many_values};
pub use text::{RESERVED_WORDS, quote_identifier, quote_literal};

use crate::registry::Registry;

pub(crate) fn register(registry: &mut Registry) {
    arithmetic::register(registry);
    math::register(registry);
    compare::register(registry);
    // Before text, so that an array or `jsonb` joined to a literal keeps its type.
    array::register(registry);
    json::register(registry);
    json_order::register(registry);
    json_path::register(registry);
    text::register(registry);
    encoding::register(registry);
    pattern::register(registry);
    time::register(registry);
    fields::register(registry);
    template::register(registry);
    series::register(registry);
    holistic::register(registry);
    json_build::register(registry);
}

#[cold]
fn data_error(sqlstate: &str, message: impl std::fmt::Display) -> Error {
    Error::failed(message).with_sqlstate(sqlstate)
}
