//! Aggregate functions whose state is a few words, held in one vector for all groups.
//!
//! States add up: merging a saved state into a group is the same as feeding it those rows. That
//! one operation loads a group from storage, finishes a partial aggregate and slides a frame.

mod counts;
mod exact;
mod extreme;
mod float;
mod list;
mod sum;

use arrow::{
    array::{Array, ArrayRef, AsArray},
    buffer::NullBuffer,
};
use noetl_core::{Error, Result};
use noetl_expr::{AggregateKind as Kind, Combine, Statistic};
use noetl_pb::AggregateCall;
use noetl_types::Type;

pub(crate) use extreme::{ExtremeCodec, decode_optional};
pub(crate) use list::{LongList, collect_lists};

use crate::{
    ordinal::has_ordinals,
    state::{ValueReader, retain, vec_bytes},
};

/// The results that could not be computed, and are NULL: each with its place among the results.
pub(crate) type Failures = Vec<(usize, Error)>;

/// Rows to add to groups.
pub(crate) struct Feed<'a> {
    pub(crate) groups: &'a [u32],
    pub(crate) arguments: &'a [ArrayRef],
    pub(crate) weights: Option<&'a [i64]>,
    /// The rows that count. Absent if all do.
    pub(crate) mask: Option<NullBuffer>,
}

impl Feed<'_> {
    /// Leaves out the rows whose first argument is NULL.
    pub(crate) fn without_nulls(self) -> Self {
        let nulls = self.arguments.first().and_then(|values| values.nulls());
        Self { mask: NullBuffer::union(self.mask.as_ref(), nulls), ..self }
    }

    /// Gives `add` each row with its group and weight.
    #[inline(always)]
    pub(crate) fn for_each(&self, mut add: impl FnMut(usize, usize, i64)) {
        let groups = self.groups;
        match (self.mask.as_ref().filter(|mask| mask.null_count() > 0), self.weights) {
            (None, None) => {
                for (row, group) in groups.iter().enumerate() {
                    add(row, *group as usize, 1);
                }
            }
            (None, Some(weights)) => {
                for (row, weight) in weights.iter().enumerate() {
                    add(row, groups[row] as usize, *weight);
                }
            }
            (Some(mask), weights) => {
                for row in mask.valid_indices() {
                    add(row, groups[row] as usize, weights.map_or(1, |weights| weights[row]));
                }
            }
        }
    }
}

/// The rows where a FILTER's column is true.
pub(crate) fn filter_mask(filter: &dyn Array) -> Option<NullBuffer> {
    NullBuffer::union(Some(&NullBuffer::new(filter.as_boolean().values().clone())), filter.nulls())
}

pub(crate) trait Accumulator: Send + Sync {
    fn resize(&mut self, groups: usize);
    fn update(&mut self, feed: Feed<'_>) -> Result<()>;
    fn save(&self, group: u32, out: &mut Vec<u8>);
    fn merge(&mut self, group: u32, saved: &mut ValueReader<'_>) -> Result<()>;
    fn finish(&self, groups: &[u32], failures: &mut Failures) -> Result<ArrayRef>;
    /// Keeps these groups, numbered afresh.
    fn retain(&mut self, kept: &[u32]);
    fn memory_bytes(&self) -> usize;
}

/// What differs between one accumulator and the next.
trait Fold: Send + Sync + 'static {
    type State: Default + Send + Sync;

    /// No row of the feed has a NULL argument.
    fn update(&mut self, states: &mut [Self::State], feed: &Feed<'_>) -> Result<()>;
    fn save(state: &Self::State, out: &mut Vec<u8>);
    fn merge(&mut self, state: &mut Self::State, saved: &mut ValueReader<'_>) -> Result<()>;
    fn finish(&self, states: &[&Self::State], failures: &mut Failures) -> Result<ArrayRef>;

    /// About how much a state holds outside itself.
    fn heap_bytes_per_group(&self) -> usize {
        0
    }
}

struct States<F: Fold> {
    fold: F,
    states: Vec<F::State>,
}

impl<F: Fold> Accumulator for States<F> {
    fn resize(&mut self, groups: usize) {
        self.states.resize_with(groups, F::State::default);
    }

    fn update(&mut self, feed: Feed<'_>) -> Result<()> {
        self.fold.update(&mut self.states, &feed.without_nulls())
    }

    fn save(&self, group: u32, out: &mut Vec<u8>) {
        F::save(&self.states[group as usize], out);
    }

    fn merge(&mut self, group: u32, saved: &mut ValueReader<'_>) -> Result<()> {
        self.fold.merge(&mut self.states[group as usize], saved)
    }

    fn finish(&self, groups: &[u32], failures: &mut Failures) -> Result<ArrayRef> {
        let states: Vec<_> = groups.iter().map(|group| &self.states[*group as usize]).collect();
        self.fold.finish(&states, failures)
    }

    fn retain(&mut self, kept: &[u32]) {
        retain(&mut self.states, kept);
    }

    fn memory_bytes(&self) -> usize {
        vec_bytes(&self.states) + self.states.len() * self.fold.heap_bytes_per_group()
    }
}

pub(crate) fn argument_types(call: &AggregateCall) -> Result<Vec<Type>> {
    call.argument_types.iter().map(|name| name.parse()).collect()
}

/// `None` for a call that needs every value of its group.
pub(crate) fn build(
    call: &AggregateCall,
    append_only: bool,
) -> Result<Option<Box<dyn Accumulator>>> {
    fn boxed<F: Fold>(fold: F) -> Box<dyn Accumulator> {
        Box::new(States { fold, states: Vec::new() })
    }
    let function = call.function.as_str();
    let result: Type = call.result_type.parse()?;
    let argument = argument_types(call)?.into_iter().next();
    let kind = Kind::named(function);
    let average = kind == Some(Kind::Statistic(Statistic::Average));
    Ok(Some(match (kind, argument) {
        (Some(Kind::Count), _) => boxed(counts::Count),
        (Some(Kind::Statistic(Statistic::Spread { sample, root })), Some(of)) if of.is_number() => {
            boxed(float::Variance { of, sample, root })
        }
        (Some(Kind::Statistic(_)), Some(of)) if of.is_integer() => {
            boxed(sum::IntegerSum { average, result })
        }
        (Some(Kind::Statistic(_)), Some(of)) if of.is_decimal() => {
            boxed(sum::DecimalSum { average, scale: noetl_types::numeric::shape(&of).1, result })
        }
        (Some(Kind::Statistic(_)), Some(of)) if of.is_float() => {
            boxed(float::FloatSum { average, result })
        }
        (Some(Kind::Statistic(Statistic::Sum | Statistic::Average)), Some(Type::Interval)) => {
            boxed(sum::IntervalSum { average })
        }
        (Some(Kind::Truths(combine)), Some(Type::Bool)) => {
            boxed(counts::Truths { all: combine == Combine::All })
        }
        (Some(Kind::Bits(combine)), Some(of)) if of.is_integer() => {
            let is_set = match combine {
                Combine::All => |ones, values| ones == values,
                Combine::Any => |ones, _| ones != 0,
                Combine::Odd => |ones, _| ones % 2 != 0,
            };
            boxed(counts::Bits { is_set, result })
        }
        (Some(Kind::Extreme { is_max }), Some(of)) if append_only && has_ordinals(&of) => {
            boxed(extreme::NarrowExtreme::new(&of, is_max))
        }
        (Some(Kind::Extreme { is_max }), Some(of)) if append_only => {
            boxed(extreme::WideExtreme::new(ExtremeCodec::new(&of, is_max)))
        }
        (
            Some(Kind::Extreme { .. } | Kind::Concatenation | Kind::List | Kind::SingleValue),
            Some(_),
        ) => return Ok(None),
        _ => {
            let arguments = call.argument_types.join(", ");
            return Err(Error::invalid(format!("there is no aggregate {function}({arguments})")));
        }
    }))
}

/// Each state's result, or NULL and an entry in `failures`.
fn results<'a, S, T>(
    states: &'a [&S],
    failures: &'a mut Failures,
    result: impl Fn(&S) -> Result<Option<T>> + 'a,
) -> impl Iterator<Item = Option<T>> + 'a {
    states.iter().enumerate().map(move |(index, state)| {
        result(state).unwrap_or_else(|error| {
            failures.push((index, error));
            None
        })
    })
}
