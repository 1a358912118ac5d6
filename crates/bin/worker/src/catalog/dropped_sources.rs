//! Frees what servers keep for sources that have left the catalog, such as a replication slot.
//!
//! That must wait until the change is committed, since a plan that stays needs its slot. So each
//! such source is first noted in meta's registry, and the note goes once it has been freed. After a
//! crash or a failure, the playbook's next run finds the note and tries again.

use std::collections::HashSet;

use noetl_core::{Error, Result};
use noetl_ingest::SourceConfig;
use noetl_proto::{ApplyRequest, LookupRequest, Node, Pipeline, TransactRequest};
use prost::Message;

use crate::state::WorkerState;

/// A note's first byte. The source's plan node follows.
const NOTE_VERSION: u8 = 1;

pub(super) const NOTES: &str = "dropped-source/";

fn key_prefix(playbook: &str) -> String {
    format!("{NOTES}{playbook}/")
}

/// Only an endless source goes on from one execution to the next, so only it needs a server's help.
fn needs_release(role: &WorkerState, node: &Node) -> bool {
    let tool =
        SourceConfig::of(node).ok().flatten().and_then(|config| config.tool(&role.host).ok());
    tool.is_some_and(|tool| tool.capabilities().endless)
}

/// Notes the sources that a change would take out of the `stored` pipelines.
pub(super) async fn remember(
    role: &WorkerState,
    stored: &[Pipeline],
    change: &ApplyRequest,
) -> Result<()> {
    let kept: HashSet<u64> = change.put.iter().flat_map(Pipeline::nodes).map(|n| n.id).collect();
    let is_changed = |pipeline: &&Pipeline| {
        change.drop.contains(&pipeline.id) || change.put.iter().any(|put| put.id == pipeline.id)
    };
    let mut notes = TransactRequest::default();
    let removed = stored.iter().filter(is_changed).flat_map(|pipeline| {
        pipeline.nodes().filter(|node| !kept.contains(&node.id)).map(move |node| (pipeline, node))
    });
    // Meta may withdraw a candidate at any time.
    let candidates = change.put.iter().flat_map(|put| put.candidate_nodes().map(move |n| (put, n)));
    for (pipeline, node) in removed.chain(candidates).filter(|(_, n)| needs_release(role, n)) {
        let note = [&[NOTE_VERSION], &node.encode_to_vec()[..]].concat();
        notes.put.insert(format!("{}{}", key_prefix(&pipeline.name), node.id), note.into());
    }
    if !notes.put.is_empty() {
        role.client.transact(notes).await?;
    }
    Ok(())
}

/// Frees each noted source of a playbook that is no longer in any plan. One failure stops no other.
pub(super) async fn release(role: &WorkerState, playbook: &str) -> Result<()> {
    let lookup = LookupRequest { key: key_prefix(playbook), prefix: true, after: String::new() };
    let mut outcome = Ok(());
    for note in role.client.lookup(lookup).await?.records {
        let node =
            note.value.strip_prefix(&[NOTE_VERSION]).and_then(|node| Node::decode(node).ok());
        let node = node.ok_or_else(|| {
            Error::corrupt(format!("meta's record `{}` is from a newer NoETL", note.key))
        })?;
        let view = role.committed();
        if view.pipelines.iter().flat_map(Pipeline::nodes).any(|planned| planned.id == node.id) {
            continue;
        }
        let release = async {
            if let Some(config) = SourceConfig::of(&node)? {
                config.source(&role.host, node.id)?.release().await?;
            }
            let forget = TransactRequest { delete: vec![note.key], ..TransactRequest::default() };
            role.client.transact(forget).await.map(drop)
        };
        outcome = outcome.and(release.await);
    }
    outcome
}
