//! The kernels of PostgreSQL's operators and functions.

mod arithmetic;
mod array;
mod compare;
mod fields;
mod json;
mod math;
mod pattern;
mod series;
mod template;
mod text;
mod time;

use noetl_core::Error;

pub(crate) use compare::COMPARISONS;
pub(crate) use fields::extract_scale;

use crate::registry::Registry;

pub(crate) fn register(registry: &mut Registry) {
    arithmetic::register(registry);
    math::register(registry);
    compare::register(registry);
    // Before text, so that an array or `jsonb` joined to a literal keeps its type.
    array::register(registry);
    json::register(registry);
    text::register(registry);
    pattern::register(registry);
    time::register(registry);
    fields::register(registry);
    template::register(registry);
    series::register(registry);
}

#[cold]
fn fault(sqlstate: &str, message: impl std::fmt::Display) -> Error {
    Error::failed(message).with_sqlstate(sqlstate)
}
