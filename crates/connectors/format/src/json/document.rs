//! A whole JSON document in memory, such as a page of an API.

use std::collections::HashMap;

use bytes::Bytes;
use noetl_core::{Error, Result};
use noetl_options::Path;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{Values, is_key};
use crate::{
    Chunk,
    chunk::{Layout, Origin},
    window::count,
};

pub struct Document(Bytes);

fn not_json(error: serde_json::Error) -> Error {
    Error::failed(format!("it is not JSON: {error}"))
}

/// The items of a list, or the keys and values of an object.
fn inside(value: &[u8]) -> Values<'_> {
    Values::new(match value {
        [b'[' | b'{', inner @ .., _] => inner,
        _ => &[],
    })
}

fn members(value: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut values = inside(if value.starts_with(b"{") { value } else { &[] });
    std::iter::from_fn(move || values.next().zip(values.next()))
}

/// A negative number counts items from the end.
fn child<'a>(value: &'a [u8], key: &str) -> Option<&'a [u8]> {
    if !value.starts_with(b"[") {
        return members(value).find(|member| is_key(member.0, key)).map(|member| member.1);
    }
    let index = key.parse::<isize>().ok()?;
    let from_end = || inside(value).count().checked_add_signed(index);
    inside(value).nth(usize::try_from(index).ok().or_else(from_end)?)
}

fn descend<'a>(value: &'a [u8], path: &Path, steps: &[&str]) -> Option<&'a [u8]> {
    let follow =
        |(key, count): (String, usize)| descend(child(value, &key)?, path, &steps[count..]);
    if steps.is_empty() { Some(value) } else { path.first_keys(steps).into_iter().find_map(follow) }
}

impl Document {
    pub fn parse(mut text: Bytes) -> Result<Self> {
        if text.starts_with("\u{feff}".as_bytes()) {
            text = text.slice(3..);
        }
        serde_json::from_slice::<IgnoredAny>(&text).map_err(not_json)?;
        Ok(Self(text))
    }

    pub fn text(&self) -> &[u8] {
        self.0.trim_ascii()
    }

    /// The text of the first value at a path.
    pub fn find(&self, path: &Path) -> Result<Option<&[u8]>> {
        Ok(self.matches(path)?.first().copied())
    }

    /// The library's tree rounds numbers, so it only says where the values are.
    fn matches(&self, path: &Path) -> Result<Vec<&[u8]>> {
        if let Some(steps) = path.steps() {
            return Ok(Vec::from_iter(descend(self.text(), path, &steps)));
        }
        let tree: Value = serde_json::from_slice(&self.0).map_err(not_json)?;
        let mut lists = HashMap::<_, Vec<&[u8]>>::new();
        let found = path.query()?.query_located(&tree);
        let values = found.locations().filter_map(|location| {
            location.iter().try_fold(self.text(), |value, step| match step.as_index() {
                Some(index) => lists
                    .entry(value.as_ptr())
                    .or_insert_with(|| inside(value).collect())
                    .get(index)
                    .copied(),
                None => child(value, step.as_name()?),
            })
        });
        Ok(values.collect())
    }

    /// If it is an object: its keys, each with its value's text.
    pub fn members(&self) -> impl Iterator<Item = (String, &[u8])> {
        members(self.text())
            .filter_map(|(key, value)| Some((serde_json::from_slice(key).ok()?, value)))
    }

    /// The keys that stand where a path's last step would.
    pub fn keys_beside(&self, path: &Path) -> Vec<String> {
        let steps = path.steps().unwrap_or_default();
        let parent = descend(self.text(), path, &steps[..steps.len().saturating_sub(1)]);
        let keys = members(parent.unwrap_or_default()).map(|member| member.0);
        keys.filter_map(|key| serde_json::from_slice(key).ok()).collect()
    }

    /// The rows, with the line that they start on. A wildcard may well match nothing, so then it is
    /// the place before it that must be there.
    fn text_of_rows(&self, path: &Path) -> Result<Option<(Bytes, u64)>> {
        let found = self.matches(path)?;
        let fixed = path.steps().is_none().then(|| path.fixed_part()).flatten();
        if let Some(fixed) = fixed.as_ref().filter(|_| found.is_empty()) {
            let is_there = self.find(fixed)?.is_some_and(|value| value != b"null");
            return Ok(is_there.then(|| (Bytes::new(), 1)));
        }
        let is_one_place = fixed.is_none() && found.len() == 1;
        let rows = found.into_iter().map(|value| match value {
            [b'[', items @ .., b']'] => Ok(items),
            b"null" => Ok(&value[..0]),
            _ if value.starts_with(b"{") || !is_one_place => Ok(value),
            _ => Err(Error::failed(format!("`{path}` is neither a list nor an object"))),
        });
        Ok(match rows.collect::<Result<Vec<_>>>()?[..] {
            [] => None,
            [rows] => {
                let before = &self.0[..rows.as_ptr().addr() - self.0.as_ptr().addr()];
                Some((self.0.slice_ref(rows), 1 + count(b'\n', before)))
            }
            ref several => Some((several.join(&b'\n').into(), 1)),
        })
    }

    /// The first of [`Self::rows`], each as a document of its own.
    pub fn first_rows(&self, path: &Path, most: usize) -> Result<Option<Vec<Self>>> {
        let split = |(rows, _): (Bytes, _)| {
            Values::new(&rows).take(most).map(|row| Self(rows.slice_ref(row))).collect()
        };
        Ok(self.text_of_rows(path)?.map(split))
    }

    /// The rows at a path, and their number: the items of a list, or one object, or none for null.
    pub fn rows(&self, path: &Path, name: &str, position: i64) -> Result<Option<(Chunk, usize)>> {
        let Some((rows, line)) = self.text_of_rows(path)? else { return Ok(None) };
        let count = Values::new(&rows).count();
        Ok(Some((Origin::new(name, line, Layout::JsonValues, None).chunk(rows, position)?, count)))
    }

    /// The last of a chunk that [`Self::rows`] gave.
    pub fn last_row(rows: &Chunk) -> Option<Self> {
        Values::new(&rows.data).last().map(|row| Self(rows.data.slice_ref(row)))
    }
}
