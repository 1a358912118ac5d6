//! openraft's calls, sent over gRPC.
//!
//! openraft gives an append one heartbeat interval, then drops it and sends it again whole, so an
//! entry that takes longer would never arrive. Here an append runs in a task that outlives that
//! wait, and openraft's next attempt picks it up. Heartbeats meanwhile keep the follower from
//! calling an election, and the leader from thinking that it has lost its quorum.

use std::{iter, mem, time::Duration};

use noetl_core::{Error, Result};
use noetl_net::Channel;
use noetl_pb::{RaftMessage, raft_client::RaftClient};
use openraft::{
    BasicNode, LogId, RaftNetwork, RaftNetworkFactory, Vote,
    error::{InstallSnapshotError, RPCError, RaftError, RemoteError, Unreachable},
    network::{Backoff, RPCOption},
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest,
        InstallSnapshotResponse, VoteRequest, VoteResponse,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Response, Status};

use super::{Members, Types, membership::PeerClients};

/// Well under the election timeout, so that a member that has just started hears from the leader.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("Raft's messages are plain data")
}

pub(crate) fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| Error::corrupt(format!("damaged record: {error}")))
}

pub(crate) struct PeerConnection {
    node: u64,
    clients: Result<PeerClients>,
    entries: PendingAppend,
    heartbeat: PendingAppend,
}

type RpcResult<T, E = RaftError<u64>> = std::result::Result<T, RPCError<u64, BasicNode, E>>;
type AppendResult = RpcResult<AppendEntriesResponse<u64>>;

/// The append that has been sent and whose answer has not been taken, if there is one.
#[derive(Default)]
struct PendingAppend(Option<(AppendRange, AbortOnDropHandle<AppendResult>)>);

/// The entries after `previous` and up to `last`, as the leader with this vote has them.
#[derive(Clone, Copy)]
struct AppendRange {
    vote: Vote<u64>,
    previous: Option<LogId<u64>>,
    last: Option<LogId<u64>>,
}

impl PendingAppend {
    /// Sends the request, unless it or a first part of it is on its way, and waits for the answer.
    /// Dropping the future leaves the append running.
    async fn send(
        &mut self,
        node: u64,
        mut client: RaftClient<Channel>,
        request: AppendEntriesRequest<Types>,
    ) -> AppendResult {
        let (vote, previous) = (request.vote, request.prev_log_id);
        let last = request.entries.last().map(|entry| entry.log_id).or(previous);
        self.0.take_if(|(sent, _)| {
            sent.vote != vote || sent.previous != previous || sent.last > last
        });
        let (sent, task) = self.0.get_or_insert_with(|| {
            let call = async move {
                reply(node, client.append(message(node, &request, Vec::new())).await)
            };
            (AppendRange { vote, previous, last }, AbortOnDropHandle::new(tokio::spawn(call)))
        });
        let (sent, answer) = (*sent, task.await);
        self.0 = None;
        Ok(match answer.map_err(|error| Unreachable::new(&error))?? {
            AppendEntriesResponse::Success if sent.last < last => {
                AppendEntriesResponse::PartialSuccess(sent.last)
            }
            answer => answer,
        })
    }
}

impl RaftNetworkFactory<Types> for Members {
    type Network = PeerConnection;

    async fn new_client(&mut self, node: u64, stored: &BasicNode) -> PeerConnection {
        let (entries, heartbeat) = Default::default();
        PeerConnection {
            node,
            clients: self.connect(self.address(node, stored)),
            entries,
            heartbeat,
        }
    }
}

impl PeerConnection {
    fn clients(&self) -> std::result::Result<PeerClients, Unreachable> {
        self.clients.clone().map_err(|error| Unreachable::new(&error))
    }
}

fn message(node: u64, request: &impl Serialize, data: Vec<u8>) -> RaftMessage {
    RaftMessage { node: 0, target: node, json: encode(request).into(), data: data.into() }
}

#[allow(clippy::result_large_err)]
fn reply<T: DeserializeOwned, E: DeserializeOwned + std::error::Error>(
    node: u64,
    response: std::result::Result<Response<RaftMessage>, Status>,
) -> RpcResult<T, E> {
    let reply = response.map_err(Error::from).and_then(|reply| decode(&reply.get_ref().json));
    let result: std::result::Result<T, E> = reply.map_err(|error| Unreachable::new(&error))?;
    result.map_err(|error| RPCError::RemoteError(RemoteError::new(node, error)))
}

impl RaftNetwork<Types> for PeerConnection {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> AppendResult {
        let (node, PeerClients { control, bulk }) = (self.node, self.clients()?);
        if request.entries.is_empty() {
            return self.heartbeat.send(node, control, request).await;
        }
        let AppendEntriesRequest { vote, prev_log_id, leader_commit, .. } = request;
        let heartbeat = async {
            sleep(option.hard_ttl() / 2).await;
            let empty =
                AppendEntriesRequest { vote, prev_log_id, leader_commit, entries: Vec::new() };
            self.heartbeat.send(node, control, empty).await
        };
        let answer = tokio::select! {
            biased;
            answer = self.entries.send(node, bulk, request) => answer,
            // openraft takes no partial success that matches nothing.
            answer = heartbeat, if prev_log_id.is_some() => match answer? {
                AppendEntriesResponse::Success => {
                    return Ok(AppendEntriesResponse::PartialSuccess(prev_log_id));
                }
                refusal => Ok(refusal),
            },
        };
        (self.entries, self.heartbeat) = Default::default();
        answer
    }

    async fn vote(
        &mut self,
        request: VoteRequest<u64>,
        _: RPCOption,
    ) -> RpcResult<VoteResponse<u64>> {
        let request = message(self.node, &request, Vec::new());
        reply(self.node, self.clients()?.control.vote(request).await)
    }

    async fn install_snapshot(
        &mut self,
        mut request: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<InstallSnapshotResponse<u64>, RaftError<u64, InstallSnapshotError>> {
        let data = mem::take(&mut request.data);
        let request = message(self.node, &request, data);
        reply(self.node, self.clients()?.bulk.install_snapshot(request).await)
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(iter::repeat(RETRY_INTERVAL))
    }
}
