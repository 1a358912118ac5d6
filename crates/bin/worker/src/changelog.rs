//! The layout of a change log, and how it is read.
//!
//! Every entry is in vnode 0, under `epoch | the writing actor's first vnode | sequence`, and holds
//! one encoded change. So an epoch is one range, in an order that never changes once committed.

use bytes::Bytes;
use noetl_core::{Epoch, Error, Result, Vnode, table_id};
use noetl_state::Snapshot;
use noetl_stream::Change;

pub(crate) const SLOT: u8 = 0;
const ENTRIES_AT_ONCE: usize = 16;

pub(crate) fn key(epoch: Epoch, actor: Vnode, sequence: u32) -> Vec<u8> {
    [&[0, 0][..], &epoch.to_be_bytes(), &actor.to_be_bytes(), &sequence.to_be_bytes()].concat()
}

/// The first epoch after `after` that has changes, with all of them.
pub(crate) async fn next_epoch(
    snapshot: &Snapshot,
    log: u64,
    after: Epoch,
) -> Result<Option<(Epoch, Vec<Change>)>> {
    let table = snapshot.table(table_id(log, SLOT));
    let Some(first) = table.scan(&key(after.saturating_add(1), 0, 0), None).next(1).await? else {
        return Ok(None);
    };
    let epoch = first.keys.get(0).get(2..).and_then(|rest| rest.first_chunk());
    let epoch = Epoch::from_be_bytes(
        *epoch.ok_or_else(|| Error::corrupt("a change log's key is cut short"))?,
    );

    let mut cursor = table.scan(&key(epoch, 0, 0), Some(&key(epoch + 1, 0, 0)));
    let mut changes = Vec::new();
    while let Some(entries) = cursor.next(ENTRIES_AT_ONCE).await? {
        for value in entries.values.iter() {
            changes.push(Change::decode(Bytes::copy_from_slice(value))?);
        }
    }
    Ok(Some((epoch, changes)))
}
