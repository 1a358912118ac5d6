//! The keys that a mapping may have, and the values that each may take.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A type that users write as YAML, or in SQL's `WITH`. Derive it beside serde's `Deserialize`:
///
/// ```text
/// #[derive(Options, Serialize, Deserialize)]
/// struct Feed {
///     /// Where the feed is.
///     #[option(shape = Template)]
///     url: String,
///     /// The longest that one request may take.
///     #[option(shape = Period, retune)]
///     timeout: Option<Duration>,
/// }
/// ```
///
/// - Each field is a key. The first paragraph of its doc comment is the key's help.
/// - A key is required unless its field is an `Option`, or has a serde `default`.
/// - The value has the shape of the field's type, unless `shape` names a variant of [`Shape`].
/// - `retune` marks a key whose change keeps the step's state.
/// - serde's `flatten` takes in another struct's keys, and its `skip` leaves a field out.
/// - An enum is a choice of its variants in snake case. Give it that `rename_all`.
pub trait Options {
    fn shape() -> Shape;

    /// The keys of a struct.
    fn keys() -> Vec<Key> {
        match Self::shape() {
            Shape::Mapping(keys) => keys,
            _ => Vec::new(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Key {
    pub name: &'static str,
    pub shape: Shape,
    /// One line, for editors and for the hint about a missing key.
    pub help: &'static str,
    pub required: bool,
    /// Whether a change to it keeps the step's state.
    pub retune: bool,
}

impl Key {
    pub fn optional(name: &'static str, shape: Shape, help: &'static str) -> Self {
        Self { name, shape, help, required: false, retune: false }
    }

    pub fn required(name: &'static str, shape: Shape, help: &'static str) -> Self {
        Self { required: true, ..Self::optional(name, shape, help) }
    }
}

#[derive(Clone, Debug)]
pub enum Shape {
    Text,
    Template,
    /// A template that a sink renders for each row.
    RowTemplate,
    /// The name of a step or playbook.
    Name,
    /// A step's name, alone or as a list of one.
    OneStep,
    /// One name, or a list of different ones.
    Names,
    /// One text, or a list of them.
    Texts,
    Bool,
    /// A whole number, from the first to the second.
    Count(u64, u64),
    Duration,
    /// A duration above zero.
    Period,
    /// A whole number or a duration.
    Lookback,
    /// A [`Rate`], such as `10/s`.
    Rate,
    /// A number of bytes, such as `128MB`.
    Size,
    /// A [`Path`](crate::Path).
    Path,
    /// One ASCII character that can separate fields.
    Delimiter,
    Choice(&'static [&'static str]),
    /// A choice of storage tiers, in which the retired `object` means `disk`.
    Tier(&'static [&'static str]),
    /// Columns with their types.
    Schema,
    /// A mapping of anything.
    Data,
    /// Anything; its strings are templates.
    Templated,
    /// A mapping of anything; its strings are templates.
    TemplatedMap,
    /// A mapping from names to lists of rows.
    RowsByStep,
    /// A list that the caller checks one item at a time.
    Steps,
    List(Box<Shape>),
    Mapping(Vec<Key>),
    /// A mapping, or just the value of its first key.
    Shorthand(Vec<Key>),
    /// A mapping whose `kind` says which other keys it has.
    Tagged(Vec<(&'static str, Vec<Key>)>),
}

impl Shape {
    /// Turns a choice into a [`Shape::Tier`] of the same words.
    pub fn into_tier(self) -> Self {
        match self {
            Self::Choice(words) => Self::Tier(words),
            other => other,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub requests: u32,
    pub per: Duration,
}

macro_rules! shapes {
    ($($type:ty => $shape:expr,)*) => {
        $(impl Options for $type {
            fn shape() -> Shape {
                $shape
            }
        })*
    };
}

shapes! {
    String => Shape::Text,
    bool => Shape::Bool,
    Duration => Shape::Duration,
    Rate => Shape::Rate,
    Value => Shape::Templated,
    Map<String, Value> => Shape::TemplatedMap,
}

impl<T: Options> Options for Option<T> {
    fn shape() -> Shape {
        T::shape()
    }
}
