//! `min` and `max` of rows that are never retracted, which need only the best value so far.

use arrow::{
    array::{ArrayRef, UInt32Array},
    compute::{SortOptions, take},
};
use noetl_codec::{KeyCodec, RowCodec};
use noetl_core::Result;
use noetl_types::Type;
use smallvec::SmallVec;

use super::{Failures, Feed, Fold};
use crate::{
    ordinal::{from_ordinals, has_ordinals, ordinals},
    state::{ValueReader, put_bytes, put_int},
};

/// For the types that have ordinals. The state is the least ordinal, after `flip`.
pub(crate) struct NarrowExtreme {
    of: Type,
    /// All ones for `max`, which reverses the order.
    flip: i64,
}

impl NarrowExtreme {
    pub(super) fn new(of: &Type, greatest: bool) -> Self {
        Self { of: of.clone(), flip: -i64::from(greatest) }
    }
}

pub(crate) struct Least {
    value: i64,
    any: bool,
}

impl Default for Least {
    fn default() -> Self {
        Self { value: i64::MAX, any: false }
    }
}

impl Least {
    #[inline]
    fn offer(&mut self, value: i64) {
        *self = Self { value: self.value.min(value), any: true };
    }
}

impl Fold for NarrowExtreme {
    type State = Least;

    fn update(&mut self, states: &mut [Least], feed: &Feed<'_>) -> Result<()> {
        let values = ordinals(&feed.arguments[0]);
        let (values, flip) = (&values[..], self.flip);
        feed.for_each(|row, group, _| states[group].offer(values[row] ^ flip));
        Ok(())
    }

    fn save(state: &Least, out: &mut Vec<u8>) {
        put_int(out, state.any.into());
        if state.any {
            put_int(out, state.value);
        }
    }

    fn merge(&mut self, state: &mut Least, saved: &mut ValueReader<'_>) -> Result<()> {
        if saved.int()? != 0 {
            state.offer(saved.int()?);
        }
        Ok(())
    }

    fn finish(&self, states: &[&Least], _: &mut Failures) -> Result<ArrayRef> {
        let values = states.iter().map(|least| least.any.then_some(least.value ^ self.flip));
        from_ordinals(values.collect(), &self.of)
    }
}

/// Writes values so that the least string is the `min`, or the `max`, and reads back exactly.
pub(crate) enum ExtremeCodec {
    Ordinal(NarrowExtreme),
    /// With the row form after it, for a type whose key loses something.
    Key(KeyCodec, Option<RowCodec>),
}

impl ExtremeCodec {
    pub(crate) fn new(of: &Type, greatest: bool) -> Self {
        if has_ordinals(of) {
            return Self::Ordinal(NarrowExtreme::new(of, greatest));
        }
        let types = std::slice::from_ref(of);
        let key = KeyCodec::ordered(types, &[SortOptions::new(greatest, false)]);
        Self::Key(key, (!KeyCodec::is_exact(of)).then(|| RowCodec::new(types)))
    }

    /// Gives `add` the string, group and weight of each row of the feed.
    pub(crate) fn encode(
        &self,
        feed: &Feed<'_>,
        mut add: impl FnMut(&[u8], usize, i64),
    ) -> Result<()> {
        let (values, mut bytes) = (&feed.arguments[..1], Vec::new());
        match self {
            Self::Ordinal(narrow) => {
                let values = ordinals(&values[0]);
                feed.for_each(|row, group, weight| {
                    bytes.clear();
                    put_int(&mut bytes, values[row] ^ narrow.flip);
                    add(&bytes, group, weight);
                });
            }
            Self::Key(key, exact) => {
                let codecs = [
                    Some(key.encoder(values)?),
                    exact.as_ref().map(|codec| codec.encoder(values)).transpose()?,
                ];
                feed.for_each(|row, group, weight| {
                    bytes.clear();
                    codecs.iter().flatten().for_each(|codec| codec.write(row, &mut bytes));
                    add(&bytes, group, weight);
                });
            }
        }
        Ok(())
    }

    pub(crate) fn decode<'a>(&self, strings: impl Iterator<Item = &'a [u8]>) -> Result<ArrayRef> {
        match self {
            Self::Ordinal(NarrowExtreme { of, flip }) => {
                let value = |string: &[u8]| match string {
                    [] => Ok(None),
                    _ => Ok(Some(ValueReader::new(string).int()? ^ flip)),
                };
                from_ordinals(strings.map(value).collect::<Result<_>>()?, of)
            }
            Self::Key(key, exact) => decode_optional(strings, |strings| {
                let keys = key.decode(strings)?;
                exact.as_ref().map_or(Ok(keys), |codec| codec.decode(strings))
            }),
        }
    }
}

/// Decodes one column, in which an empty string is NULL.
pub(crate) fn decode_optional<'a>(
    strings: impl Iterator<Item = &'a [u8]>,
    decode: impl FnOnce(&mut [&'a [u8]]) -> Result<Vec<ArrayRef>>,
) -> Result<ArrayRef> {
    let mut present = Vec::new();
    let place = |string: &'a [u8]| {
        present.extend((!string.is_empty()).then_some(string));
        (!string.is_empty()).then(|| present.len() as u32 - 1)
    };
    let places: UInt32Array = strings.map(place).collect();
    let values = decode(&mut present)?.swap_remove(0);
    Ok(if present.len() == places.len() { values } else { take(&values, &places, None)? })
}

/// For any type. The state is the least string, or empty.
pub(super) struct WideExtreme {
    codec: ExtremeCodec,
    /// A running mean of the lengths kept.
    typical_bytes: usize,
}

impl WideExtreme {
    pub(super) fn new(codec: ExtremeCodec) -> Self {
        Self { codec, typical_bytes: 0 }
    }
}

#[inline]
fn offer(least: &mut SmallVec<[u8; 16]>, string: &[u8], typical_bytes: &mut usize) {
    if !string.is_empty() && (least.is_empty() || string < &least[..]) {
        least.clear();
        least.extend_from_slice(string);
        *typical_bytes = (*typical_bytes * 7 + string.len()) / 8;
    }
}

impl Fold for WideExtreme {
    type State = SmallVec<[u8; 16]>;

    fn update(&mut self, states: &mut [Self::State], feed: &Feed<'_>) -> Result<()> {
        let typical_bytes = &mut self.typical_bytes;
        self.codec.encode(feed, |string, group, _| offer(&mut states[group], string, typical_bytes))
    }

    fn save(state: &Self::State, out: &mut Vec<u8>) {
        put_bytes(out, state);
    }

    fn merge(&mut self, state: &mut Self::State, saved: &mut ValueReader<'_>) -> Result<()> {
        offer(state, saved.bytes()?, &mut self.typical_bytes);
        Ok(())
    }

    fn finish(&self, states: &[&Self::State], _: &mut Failures) -> Result<ArrayRef> {
        self.codec.decode(states.iter().map(|state| &state[..]))
    }

    fn heap_bytes_per_group(&self) -> usize {
        self.typical_bytes
    }
}
