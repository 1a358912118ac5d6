//! openraft's calls, sent over gRPC.

use std::{iter, mem, time::Duration};

use noetl_core::{Error, Result};
use noetl_net::Channel;
use noetl_proto::{RaftMessage, raft_client::RaftClient};
use openraft::{
    BasicNode, RaftNetwork, RaftNetworkFactory,
    error::{InstallSnapshotError, RPCError, RaftError, RemoteError, Unreachable},
    network::{Backoff, RPCOption},
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest,
        InstallSnapshotResponse, VoteRequest, VoteResponse,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use tonic::{Response, Status};

use super::{Members, Types};

/// Well under the election timeout, so that a member that has just started hears from the leader.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("Raft's messages are plain data")
}

pub(crate) fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| Error::corrupt(format!("damaged record: {error}")))
}

pub(crate) struct Link {
    node: u64,
    client: Result<RaftClient<Channel>>,
}

type Sent<T, E = RaftError<u64>> = std::result::Result<T, RPCError<u64, BasicNode, E>>;

impl RaftNetworkFactory<Types> for Members {
    type Network = Link;

    async fn new_client(&mut self, node: u64, stored: &BasicNode) -> Link {
        Link { node, client: self.connect(self.address(node, stored)) }
    }
}

impl Link {
    fn message(&self, request: &impl Serialize, data: Vec<u8>) -> RaftMessage {
        RaftMessage { node: self.node, json: encode(request).into(), data: data.into() }
    }

    fn client(&self) -> std::result::Result<RaftClient<Channel>, Unreachable> {
        self.client.clone().map_err(|error| Unreachable::new(&error))
    }

    #[allow(clippy::result_large_err)]
    fn reply<T: DeserializeOwned, E: DeserializeOwned + std::error::Error>(
        &self,
        response: std::result::Result<Response<RaftMessage>, Status>,
    ) -> Sent<T, E> {
        let reply = response.map_err(Error::from).and_then(|reply| decode(&reply.get_ref().json));
        let result: std::result::Result<T, E> = reply.map_err(|error| Unreachable::new(&error))?;
        result.map_err(|error| RPCError::RemoteError(RemoteError::new(self.node, error)))
    }
}

impl RaftNetwork<Types> for Link {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Sent<AppendEntriesResponse<u64>> {
        self.reply(self.client()?.append(self.message(&request, Vec::new())).await)
    }

    async fn vote(&mut self, request: VoteRequest<u64>, _: RPCOption) -> Sent<VoteResponse<u64>> {
        self.reply(self.client()?.vote(self.message(&request, Vec::new())).await)
    }

    async fn install_snapshot(
        &mut self,
        mut request: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> Sent<InstallSnapshotResponse<u64>, RaftError<u64, InstallSnapshotError>> {
        let data = mem::take(&mut request.data);
        self.reply(self.client()?.install_snapshot(self.message(&request, data)).await)
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(iter::repeat(RETRY_PAUSE))
    }
}
