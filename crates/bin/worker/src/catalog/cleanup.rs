//! Frees what other servers keep for sources and sinks that have left the catalog.
//!
//! That must wait until the change is committed, since a plan that stays needs its replication slot.
//! So each is first noted in meta's registry, and the note goes once it has been freed. After a crash
//! or a failure, `noetl drop` or the playbook's next run finds the note and tries again.

use std::{
    collections::{BTreeSet, HashSet},
    time::Duration,
};

use futures::{StreamExt, stream};
use noetl_core::{Error, Result};
use noetl_pb::{ApplyRequest, Pipeline, Record, TransactRequest};

use super::{dropped_sinks, dropped_sources};
use crate::state::WorkerState;

/// How the keys of notes start. The playbook's name and the node's id follow.
const SOURCES: &str = "dropped-source/";
const SINKS: &str = "dropped-sink/";
/// A note's first byte.
const NOTE_VERSION: u8 = 1;
const CONCURRENT_RELEASES: usize = 4;
const RELEASE_LIMIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Cleanup {
    /// Whether there was anything to free.
    pub(super) had_work: bool,
    /// What could not be freed, each with the cause.
    pub(super) left_behind: Vec<String>,
}

/// Notes what a change would take out of the `stored` pipelines.
pub(super) async fn remember(
    role: &WorkerState,
    stored: &[Pipeline],
    change: &ApplyRequest,
) -> Result<()> {
    let is_changed = |pipeline: &&Pipeline| {
        change.drop.contains(&pipeline.id) || change.put.iter().any(|put| put.id == pipeline.id)
    };
    let mut notes = TransactRequest::default();
    for pipeline in stored.iter().filter(is_changed) {
        let mut note = |kind: &str, (node, about): (u64, Vec<u8>)| {
            let value = [&[NOTE_VERSION], &about[..]].concat();
            notes.put.insert(format!("{kind}{}/{node}", pipeline.name), value.into());
        };
        dropped_sources::notes(role, pipeline, change).for_each(|about| note(SOURCES, about));
        // While a playbook goes on, a sink's last record also stops a late write by an old worker.
        if change.drop.contains(&pipeline.id) && change.driver.is_none() {
            dropped_sinks::notes(role, pipeline)
                .await?
                .into_iter()
                .for_each(|about| note(SINKS, about));
        }
    }
    if !notes.put.is_empty() {
        role.client.transact(notes).await?;
    }
    Ok(())
}

/// Frees all that is noted for a playbook and is in no plan. One failure stops no other. With
/// `force`, the note of what cannot be freed goes too.
pub(super) async fn release(role: &WorkerState, playbook: &str, force: bool) -> Result<Cleanup> {
    let mut notes = role.records(&format!("{SOURCES}{playbook}/")).await?;
    notes.extend(role.records(&format!("{SINKS}{playbook}/")).await?);
    if notes.is_empty() {
        return Ok(Cleanup::default());
    }
    // A note is also left by a change that was then refused.
    let view = role.latest().await?;
    let planned: HashSet<_> =
        view.pipelines.iter().flat_map(Pipeline::nodes).map(|n| n.id).collect();
    drop(view);
    let node_of = |note: &Record| note.key.rsplit('/').next()?.parse::<u64>().ok();
    notes.retain(|note| node_of(note).is_none_or(|node| !planned.contains(&node)));

    let mut cleanup = Cleanup { had_work: !notes.is_empty(), left_behind: Vec::new() };
    let attempts = stream::iter(notes).map(|note| async move {
        let outcome = release_one(role, &note).await;
        (note.key, outcome)
    });
    let mut forget = TransactRequest::default();
    for (key, outcome) in attempts.buffered(CONCURRENT_RELEASES).collect::<Vec<_>>().await {
        forget.delete.extend((outcome.is_ok() || force).then_some(key));
        cleanup.left_behind.extend(outcome.err().map(|error| error.to_string()));
    }
    if !forget.delete.is_empty() {
        role.client.transact(forget).await?;
    }
    Ok(cleanup)
}

/// The names that start with `prefix`, of the pipelines that have something left to free.
pub(super) async fn pipelines_with_notes(
    role: &WorkerState,
    prefix: &str,
) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for kind in [SOURCES, SINKS] {
        let notes = role.records(&format!("{kind}{prefix}")).await?;
        let keys = notes.iter().filter_map(|note| note.key.strip_prefix(kind)?.rsplit_once('/'));
        names.extend(keys.map(|(name, _)| name.to_owned()));
    }
    Ok(names)
}

async fn release_one(role: &WorkerState, note: &Record) -> Result<()> {
    let about = note.value.strip_prefix(&[NOTE_VERSION]).ok_or_else(|| unreadable(&note.key))?;
    let release = async {
        match note.key.starts_with(SOURCES) {
            true => dropped_sources::release(role, &note.key, about).await,
            false => dropped_sinks::release(role, &note.key, about).await,
        }
    };
    let silent = |_| Error::unavailable(format!("`{}`: its server did not answer", note.key));
    tokio::time::timeout(RELEASE_LIMIT, release).await.map_err(silent)?
}

pub(super) fn unreadable(key: &str) -> Error {
    Error::corrupt(format!("meta's record `{key}` is from a newer NoETL"))
}
