//! Reduces changes to their net effect. The result depends only on the log, so a
//! repeated batch is the same to the byte.

use arrow::array::{UInt32Array, new_empty_array};
use hashbrown::{HashMap, HashSet};
use noetl_codec::{KeyCodec, RowCodec, Rows};
use noetl_core::Result;
use noetl_pb::Column;
use noetl_stream::{BATCH_ROWS, Change};
use noetl_types::types;

/// One change with all the rows of these.
pub(crate) fn joined(changes: Vec<Change>, columns: &[Column]) -> Result<Change> {
    if changes.is_empty() {
        let empty = types(columns)?.into_iter().map(|own| new_empty_array(&own.arrow()));
        return Ok(Change::inserts(empty.collect(), 0));
    }
    let shown = |change: Change| change.with_columns(change.columns[..columns.len()].to_vec());
    Change::concat(changes.into_iter().map(shown).collect())
}

/// Rows that cancel out are dropped. Retractions come first, and otherwise the order stays.
pub(crate) fn netted(changes: Vec<Change>, columns: &[Column]) -> Result<Change> {
    let change = joined(changes, columns)?;
    if change.weights.is_none() {
        return Ok(change);
    }
    let mut rows = Rows::default();
    RowCodec::new(&types(columns)?).encode(&change.columns, change.rows, &mut rows)?;
    let mut first_of: HashMap<&[u8], usize> = HashMap::with_capacity(change.rows);
    let mut net = vec![0; change.rows];
    for (index, row) in rows.iter().enumerate() {
        net[*first_of.entry(row).or_insert(index)] += change.weight(index);
    }
    let retracted = (0..change.rows).filter(|row| net[*row] < 0);
    let inserted = (0..change.rows).filter(|row| net[*row] > 0);
    picked(&change, retracted.chain(inserted).map(|row| (row, net[row])))
}

pub(super) fn keys(change: &Change, columns: &[Column], key: &[u32]) -> Result<Rows> {
    let key_columns: Vec<_> = key.iter().map(|column| columns[*column as usize].clone()).collect();
    let mut keys = Rows::default();
    KeyCodec::new(&types(&key_columns)?).encode(&change.pick(key), change.rows, &mut keys)?;
    Ok(keys)
}

/// Leaves out each retraction that no row with the same key replaces. With no key, that is all.
pub(super) fn without_lost(
    netted: &Change,
    columns: &[Column],
    key: Option<&[u32]>,
) -> Result<Change> {
    let keys = key.map(|key| keys(netted, columns, key)).transpose()?;
    let key_of = |row| keys.as_ref().map(|keys| keys.get(row));
    let inserted = (0..netted.rows).filter(|row| netted.weight(*row) > 0);
    let inserted: HashSet<&[u8]> = inserted.filter_map(key_of).collect();
    let stays =
        |row: &usize| netted.weight(*row) > 0 || key_of(*row).is_some_and(|k| inserted.contains(k));
    picked(netted, (0..netted.rows).filter(stays).map(|row| (row, netted.weight(row))))
}

/// One row for each key of a netted change: +1 with its new values, or -1 if it is gone.
pub(super) fn upserts(netted: &Change, columns: &[Column], key: &[u32]) -> Result<Change> {
    if netted.weights.is_none() {
        return Ok(netted.clone());
    }
    let keys = keys(netted, columns, key)?;
    let last_of: HashMap<&[u8], usize> = keys.iter().zip(0..).collect();
    let last = (0..netted.rows).filter(|row| last_of[keys.get(*row)] == *row);
    picked(netted, last.map(|row| (row, netted.weight(row).signum())))
}

/// A row for each copy, so that every weight is +1 or -1. No batch is much longer than the change.
pub(super) fn single_copies(netted: Change) -> impl Iterator<Item = Result<Change>> {
    let (mut row, mut given) = (0, 0);
    std::iter::from_fn(move || {
        if row == 0 && netted.rows > 0 && netted.weights.is_none() {
            row = netted.rows;
            return Some(Ok(netted.clone()));
        }
        let mut copies = Vec::new();
        while row < netted.rows && copies.len() < netted.rows.max(BATCH_ROWS) {
            copies.push((row, netted.weight(row).signum()));
            given += 1;
            if given == netted.weight(row).unsigned_abs() {
                (row, given) = (row + 1, 0);
            }
        }
        (!copies.is_empty()).then(|| picked(&netted, copies.into_iter()))
    })
}

fn picked(change: &Change, rows: impl Iterator<Item = (usize, i64)>) -> Result<Change> {
    let (rows, weights): (Vec<u32>, Vec<i64>) =
        rows.map(|(row, weight)| (row as u32, weight)).unzip();
    Ok(Change::weighted(change.take(&UInt32Array::from(rows))?.columns, weights))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Int32Array, StringArray};
    use noetl_types::row_text;

    use super::*;

    fn upserted(changes: &[(i32, &str, i64)]) -> Vec<(String, i64)> {
        let columns = [Column::new("id", "integer"), Column::new("note", "text")];
        let change = |(id, note, weight): &(i32, &str, i64)| {
            let id = Arc::new(Int32Array::from(vec![*id]));
            Change::weighted(vec![id, Arc::new(StringArray::from(vec![*note]))], vec![*weight])
        };
        let net = netted(changes.iter().map(change).collect(), &columns).unwrap();
        let batch = upserts(&net, &columns, &[0]).unwrap();
        (0..batch.rows).map(|row| (row_text(&batch.columns, row), batch.weight(row))).collect()
    }

    #[test]
    fn a_key_changed_several_times_in_an_epoch_is_sent_once() {
        let replaced = [(4, "old", 1), (4, "old", -1), (4, "new", 1)];
        assert_eq!(upserted(&replaced), [("(4, new)".to_owned(), 1)]);
        assert_eq!(upserted(&[&replaced[..], &[(4, "new", -1)]].concat()), []);
    }

    #[test]
    fn a_new_row_wins_even_if_it_comes_before_the_old_one_goes() {
        let batch = upserted(&[(1, "new", 1), (1, "old", -1), (2, "gone", -1)]);
        assert_eq!(batch, [("(2, gone)".to_owned(), -1), ("(1, new)".to_owned(), 1)]);
    }
}
