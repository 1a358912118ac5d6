//! What a server keeps for a source, such as a replication slot. Its note is its plan node.

use noetl_connect::Envelope;
use noetl_core::Result;
use noetl_ingest::SourceConfig;
use noetl_pb::{ApplyRequest, Node, Pipeline};
use prost::Message;

use super::cleanup::unreadable;
use crate::state::WorkerState;

/// Only for a capture does a server keep anything from one execution to the next.
fn needs_release(role: &WorkerState, node: &Node) -> bool {
    let tool =
        SourceConfig::of(node).ok().flatten().and_then(|config| config.tool(&role.host).ok());
    tool.is_some_and(|tool| tool.capabilities().envelope == Envelope::Changes)
}

/// By node, for the sources that a change takes out of a stored pipeline. Its candidates count too,
/// since meta may withdraw them at any time.
pub(super) fn notes<'a>(
    role: &'a WorkerState,
    stored: &'a Pipeline,
    change: &'a ApplyRequest,
) -> impl Iterator<Item = (u64, Vec<u8>)> {
    let is_kept =
        |node: &Node| change.put.iter().flat_map(Pipeline::nodes).any(|n| n.id == node.id);
    let dropped = stored.nodes().filter(move |node| needs_release(role, node) && !is_kept(node));
    let next = change.put.iter().filter(|put| put.id == stored.id);
    let candidates = next.flat_map(Pipeline::candidate_nodes).filter(|n| needs_release(role, n));
    dropped.chain(candidates).map(|node| (node.id, node.encode_to_vec()))
}

pub(super) async fn release(role: &WorkerState, key: &str, note: &[u8]) -> Result<()> {
    let node = Node::decode(note).map_err(|_| unreadable(key))?;
    match SourceConfig::of(&node)? {
        Some(config) => config.source(&role.host, node.id)?.release().await,
        None => Ok(()),
    }
}
