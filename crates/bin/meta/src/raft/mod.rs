//! Consensus: openraft over a RocksDB log and gRPC.

mod disk;
mod integrity;
mod log;
mod machine;
mod membership;
mod network;
mod pre_vote;
mod write_count;

use std::{io::Cursor, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
pub(crate) use disk::Disk;
#[cfg(test)]
pub(crate) use log::LogStore;
pub(crate) use machine::{Machine, Replica};
pub(crate) use membership::{Members, member_of};
pub(crate) use network::{decode, encode};
use noetl_core::{Error, KB, Result};
use openraft::{Config, SnapshotPolicy};
pub(crate) use pre_vote::PreVote;
use prost::Message;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::state::{Outcome, Proposal, decode_whole};

openraft::declare_raft_types!(pub(crate) Types: D = Proposal, R = ApplyResult);

pub(crate) type Raft = openraft::Raft<Types>;

/// What the state machine tells the proposer, which is always in the same process.
#[derive(Debug)]
pub(crate) struct ApplyResult(pub Result<Outcome>);

pub(crate) async fn start(machine: Machine, members: &Members) -> Result<Raft> {
    let config = Config {
        cluster_name: "noetl".to_owned(),
        // openraft also stops waiting for an append after this long: see `network`.
        heartbeat_interval: 150,
        // A follower waits for the longest timeout and then its own: 1.05 to 1.3 s in all, so that
        // a vote that is split once is still over within 3 s.
        election_timeout_min: 400,
        election_timeout_max: 650,
        // In a group, `PreVote` says when.
        enable_elect: members.is_alone(),
        install_snapshot_timeout: 30_000,
        // With that timeout, a link of 10 KB/s can still carry a snapshot.
        snapshot_max_chunk_size: 256 * KB,
        max_payload_entries: 64,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(1000),
        max_in_snapshot_log_to_keep: 500,
        ..Config::default()
    };
    let config = Arc::new(config.validate().map_err(Error::internal)?);
    let mut log = machine.log_store();
    if !members.is_alone() {
        log.give_up_leadership(members.node).await?;
    }
    Raft::new(members.node, config, members.clone(), log, machine)
        .await
        .map_err(|error| Error::corrupt(format!("cannot recover meta's log: {error}")))
}

impl Serialize for Proposal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(self.encode_to_vec()))
    }
}

impl<'de> Deserialize<'de> for Proposal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?);
        decode_whole("a log entry", &bytes.map_err(de::Error::custom)?).map_err(de::Error::custom)
    }
}

// openraft's bounds require these two, though it never calls them.
impl Serialize for ApplyResult {
    fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(ser::Error::custom("the result of an entry is never sent"))
    }
}

impl<'de> Deserialize<'de> for ApplyResult {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(de::Error::custom("the result of an entry is never sent"))
    }
}
