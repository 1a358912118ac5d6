//! Aggregates that count: rows, truth values and bits.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int64Array};
use noetl_core::Result;
use noetl_types::Type;

use super::{Failures, Feed, Fold};
use crate::{
    ordinal::{from_ordinals, ordinals},
    state::{ValueReader, put_int},
};

pub(super) struct Count;

impl Fold for Count {
    type State = i64;

    fn update(&mut self, states: &mut [i64], feed: &Feed<'_>) -> Result<()> {
        feed.for_each(|_, group, weight| states[group] += weight);
        Ok(())
    }

    fn save(state: &i64, out: &mut Vec<u8>) {
        put_int(out, *state);
    }

    fn merge(&mut self, state: &mut i64, saved: &mut ValueReader<'_>) -> Result<()> {
        *state += saved.int()?;
        Ok(())
    }

    fn finish(&self, states: &[&i64], _: &mut Failures) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from_iter_values(states.iter().map(|count| **count))))
    }
}

/// `bool_and` and `bool_or`.
pub(super) struct Truths {
    pub(super) all: bool,
}

impl Fold for Truths {
    /// How many are false, and how many true.
    type State = [i64; 2];

    fn update(&mut self, states: &mut [[i64; 2]], feed: &Feed<'_>) -> Result<()> {
        let values = feed.arguments[0].as_boolean();
        feed.for_each(|row, group, weight| states[group][usize::from(values.value(row))] += weight);
        Ok(())
    }

    fn save(state: &[i64; 2], out: &mut Vec<u8>) {
        save_counts(state, out);
    }

    fn merge(&mut self, state: &mut [i64; 2], saved: &mut ValueReader<'_>) -> Result<()> {
        merge_counts(state, saved)
    }

    fn finish(&self, states: &[&[i64; 2]], _: &mut Failures) -> Result<ArrayRef> {
        let result = |&&[falses, trues]: &&[i64; 2]| {
            (falses + trues != 0).then_some(if self.all { falses == 0 } else { trues != 0 })
        };
        Ok(Arc::new(states.iter().map(result).collect::<BooleanArray>()))
    }
}

/// `bit_and`, `bit_or` and `bit_xor`.
pub(super) struct Bits {
    /// Given how many values have a bit, out of how many.
    pub(super) is_set: fn(i64, i64) -> bool,
    pub(super) result: Type,
}

/// How many values have each bit, then how many there are.
pub(super) struct BitCounts([i64; 65]);

impl Default for BitCounts {
    fn default() -> Self {
        Self([0; 65])
    }
}

impl Fold for Bits {
    type State = BitCounts;

    fn update(&mut self, states: &mut [BitCounts], feed: &Feed<'_>) -> Result<()> {
        let values = ordinals(&feed.arguments[0]);
        feed.for_each(|row, group, weight| {
            let counts = &mut states[group].0;
            counts[64] += weight;
            let mut bits = values[row] as u64;
            while bits != 0 {
                counts[bits.trailing_zeros() as usize] += weight;
                bits &= bits - 1;
            }
        });
        Ok(())
    }

    fn save(state: &BitCounts, out: &mut Vec<u8>) {
        save_counts(&state.0, out);
    }

    fn merge(&mut self, state: &mut BitCounts, saved: &mut ValueReader<'_>) -> Result<()> {
        merge_counts(&mut state.0, saved)
    }

    fn finish(&self, states: &[&BitCounts], _: &mut Failures) -> Result<ArrayRef> {
        let result = |BitCounts(counts): &BitCounts| {
            let bits = (0..64).map(|bit| i64::from((self.is_set)(counts[bit], counts[64])) << bit);
            (counts[64] != 0).then(|| bits.fold(0, |all, bit| all | bit))
        };
        from_ordinals(states.iter().copied().map(result).collect(), &self.result)
    }
}

fn save_counts(counts: &[i64], out: &mut Vec<u8>) {
    counts.iter().for_each(|count| put_int(out, *count));
}

fn merge_counts(counts: &mut [i64], saved: &mut ValueReader<'_>) -> Result<()> {
    counts.iter_mut().try_for_each(|count| saved.int().map(|saved| *count += saved))
}
