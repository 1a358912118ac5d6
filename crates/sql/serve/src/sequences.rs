//! The values of sequences. Each has a record in meta's registry, so no value is given out twice.

use noetl_core::{Error, Result};
use noetl_pb::{CatalogObject, LookupRequest, TransactRequest};

use crate::server::ServerState;

/// The record is the last value that was given out, in decimal. A new sequence has none.
const PREFIX: &str = "sequence/1/";

/// Replaces a sequence's last value by what `advance` makes of it, and returns that.
async fn swap(
    server: &ServerState,
    id: u64,
    advance: impl Fn(Option<i128>) -> Result<i128>,
) -> Result<i128> {
    let (client, key) = (server.engine.client(), format!("{PREFIX}{id}"));
    let _turn = server.sequence_turn.lock().await;
    loop {
        let record = client
            .lookup(LookupRequest { key: key.clone(), ..Default::default() })
            .await?
            .records
            .pop();
        let parse = |value: &[u8]| str::from_utf8(value).ok()?.parse().ok();
        let last = record.as_ref().map(|record| {
            parse(&record.value).ok_or_else(|| Error::corrupt("a sequence's value is damaged"))
        });
        let next = advance(last.transpose()?)?;
        let expect = [(key.clone(), record.map_or(0, |record| record.revision))].into();
        let put = [(key.clone(), next.to_string().into())].into();
        if client.transact(TransactRequest { expect, put, delete: Vec::new() }).await?.applied {
            return Ok(next);
        }
    }
}

fn check_bounds(object: &CatalogObject, value: i128) -> Result<i128> {
    let sequence = object.sequence.clone().unwrap_or_default();
    if (sequence.least.into()..=sequence.greatest.into()).contains(&value) {
        return Ok(value);
    }
    let message = format!(
        "sequence \"{}\" holds only {} to {}",
        object.name, sequence.least, sequence.greatest
    );
    Err(Error::failed(message).with_sqlstate("2200H"))
}

pub(crate) async fn next(
    server: &ServerState,
    object: &CatalogObject,
    count: usize,
) -> Result<Vec<i64>> {
    let sequence = object.sequence.clone().unwrap_or_default();
    let (step, count) = (i128::from(sequence.increment), count as i128);
    let advance = |last: Option<i128>| {
        check_bounds(object, last.unwrap_or(i128::from(sequence.start) - step) + step * count)
    };
    let last = swap(server, object.id, advance).await?;
    Ok((0..count).rev().map(|back| (last - step * back) as i64).collect())
}

/// Makes `value` the last one given out, or else the next.
pub(crate) async fn set(
    server: &ServerState,
    object: &CatalogObject,
    value: i64,
    is_used: bool,
) -> Result<()> {
    let step =
        object.sequence.as_ref().filter(|_| !is_used).map_or(0, |sequence| sequence.increment);
    let last = check_bounds(object, value.into())? - i128::from(step);
    swap(server, object.id, |_| Ok(last)).await.map(drop)
}

/// Deletes the records of the sequences that were `known` and are gone, and updates that.
pub(crate) async fn forget_dropped(server: &ServerState, known: &mut Vec<u64>) -> Result<()> {
    let catalog = server.engine.committed().catalog.clone();
    let delete: Vec<_> = known
        .iter()
        .filter(|id| catalog.get(**id).is_none())
        .map(|id| format!("{PREFIX}{id}"))
        .collect();
    if !delete.is_empty() {
        server.engine.client().transact(TransactRequest { delete, ..Default::default() }).await?;
    }
    *known = catalog
        .objects()
        .filter(|object| object.sequence.is_some())
        .map(|object| object.id)
        .collect();
    Ok(())
}
