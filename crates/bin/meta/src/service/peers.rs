//! The Raft service, which the other members call.

use bytes::Bytes;
use noetl_core::{Error, MB, Result};
use noetl_pb::{raft_server::Raft, *};
use openraft::raft::{AppendEntriesResponse, InstallSnapshotRequest};
use serde::{Serialize, de::DeserializeOwned};
use tonic::Request;

use super::{Replies, Reply, Service, reply};
use crate::raft::{Types, decode, encode};

const EXPORT_CHUNK_BYTES: usize = MB as usize;

impl Service {
    fn decode_request<T: DeserializeOwned>(&self, message: &RaftMessage) -> Result<T> {
        if ![message.node, message.target].contains(&self.0.members.node) {
            return Err(Error::unavailable("the node that was at this address is gone"));
        }
        decode(&message.json)
    }
}

fn encode_reply(result: &impl Serialize) -> Reply<RaftMessage> {
    reply(Ok(RaftMessage { json: encode(result).into(), ..RaftMessage::default() }))
}

#[tonic::async_trait]
impl Raft for Service {
    async fn append(&self, request: Request<RaftMessage>) -> Reply<RaftMessage> {
        let answer = self.0.raft.append_entries(self.decode_request(request.get_ref())?).await;
        if !matches!(answer, Err(_) | Ok(AppendEntriesResponse::HigherVote(_))) {
            self.0.pre_vote.hear_leader(&self.0.raft);
        }
        encode_reply(&answer)
    }

    async fn vote(&self, request: Request<RaftMessage>) -> Reply<RaftMessage> {
        encode_reply(&self.0.raft.vote(self.decode_request(request.get_ref())?).await)
    }

    async fn install_snapshot(&self, request: Request<RaftMessage>) -> Reply<RaftMessage> {
        let mut chunk: InstallSnapshotRequest<Types> = self.decode_request(request.get_ref())?;
        chunk.data = request.into_inner().data.into();
        encode_reply(&self.0.raft.install_snapshot(chunk).await)
    }

    async fn greet(&self, _: Request<GreetRequest>) -> Reply<GreetResponse> {
        let holds_log = self
            .0
            .raft
            .with_raft_state(|state| state.membership_state.effective().log_id().is_some());
        let formed = holds_log.await.map_err(Error::unavailable)?;
        reply(Ok(GreetResponse {
            node: self.0.members.node,
            formed,
            leaderless: self.0.is_leaderless(),
            version: self.0.security.version().to_string(),
        }))
    }

    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        let leader = self.leader()?;
        // In a task of its own, so that a caller that leaves does not strand a joint configuration.
        let admitted = tokio::spawn(async move {
            let node = &leader.node;
            let Ok(_guard) = node.admitting.try_lock() else {
                return Err(Error::unavailable("another member is joining"));
            };
            leader.during(node.members.admit(&node.raft, request.into_inner())).await
        });
        reply(admitted.await.map_err(Error::from)?.map(|()| JoinResponse {}))
    }

    type ExportStream = Replies<RaftMessage>;

    async fn export(&self, _: Request<ExportRequest>) -> Reply<Replies<RaftMessage>> {
        let image = self.read(|state| Ok(Bytes::from(state.to_image()))).await?;
        Ok(image.map(|image| -> Replies<_> {
            let chunk =
                |data| Ok(RaftMessage { data: image.slice_ref(data), ..Default::default() });
            let chunks: Vec<_> = image.chunks(EXPORT_CHUNK_BYTES).map(chunk).collect();
            Box::pin(futures::stream::iter(chunks))
        }))
    }
}
