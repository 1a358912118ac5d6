//! Meta's gRPC services. Each call checks its input, then reads the state or proposes a change.

mod catalog;
mod cluster;
mod compaction;
mod executions;
mod monitor;
mod objects;
mod peers;
mod playbook;
mod schedules;
mod views;

use std::sync::Arc;

use async_stream::stream;
use futures::stream::BoxStream;
use noetl_core::{Error, Result};
use noetl_net::{LEADER_METADATA, MAX_MESSAGE_BYTES, REQUEST_METADATA};
use noetl_pb::{
    catalog_server::CatalogServer, cluster_server::ClusterServer,
    compaction_server::CompactionServer, executions_server::ExecutionsServer,
    monitor_server::MonitorServer, objects_server::ObjectsServer, raft_server::RaftServer,
    registry_server::RegistryServer, schedules_server::SchedulesServer, views_server::ViewsServer,
};
use tonic::{Request, Response, Status, metadata::MetadataValue, service::Routes};

use crate::{
    leader::Leader,
    node::Node,
    state::{Op, Outcome, State},
};

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
struct Service(Arc<Node>);

pub(crate) fn routes(node: &Arc<Node>) -> Routes {
    let service = || Service(node.clone());
    let limit = MAX_MESSAGE_BYTES;
    Routes::new(CatalogServer::new(service()).max_decoding_message_size(limit))
        .add_service(ClusterServer::new(service()))
        .add_service(CompactionServer::new(service()).max_decoding_message_size(limit))
        .add_service(ExecutionsServer::new(service()).max_decoding_message_size(limit))
        .add_service(MonitorServer::new(service()))
        .add_service(ObjectsServer::new(service()).max_decoding_message_size(limit))
        .add_service(RaftServer::new(service()).max_decoding_message_size(limit))
        .add_service(RegistryServer::new(service()).max_decoding_message_size(limit))
        .add_service(SchedulesServer::new(service()).max_decoding_message_size(limit))
        .add_service(ViewsServer::new(service()))
}

/// The id that the caller gave this call, which is the same on each retry.
fn call_id<T>(request: &Request<T>) -> u64 {
    let id = request.metadata().get(REQUEST_METADATA).and_then(|id| id.to_str().ok());
    id.and_then(|id| id.parse().ok()).unwrap_or_default()
}

fn within(what: &str, bytes: usize, limit: u64) -> Result<()> {
    if bytes as u64 > limit {
        return Err(Error::exhausted(format!(
            "{what} has {bytes} bytes, and the limit is {limit}"
        )));
    }
    Ok(())
}

/// Marks a transient error as coming from meta, so that the client does not take it for a broken
/// connection.
fn settle<T>(result: Result<T>) -> Result<T, Status> {
    result.map_err(|error| {
        let transient = error.is_transient();
        let mut status = Status::from(error);
        if transient {
            status.metadata_mut().insert(LEADER_METADATA, MetadataValue::from_static(""));
        }
        status
    })
}

fn reply<T>(result: Result<T>) -> Reply<T> {
    settle(result).map(Response::new)
}

impl Service {
    fn leader(&self) -> Result<Arc<Leader>, Status> {
        self.0.leader()
    }

    async fn propose<T>(&self, request: Request<T>, op: fn(T) -> Op) -> Result<Outcome, Status> {
        let call = call_id(&request);
        settle(self.leader()?.propose_for(call, op(request.into_inner())).await)
    }

    /// Reads a state that holds everything committed before the call.
    async fn read<T>(&self, read: impl FnOnce(&State) -> Result<T>) -> Reply<T> {
        let leader = self.leader()?;
        settle(leader.confirm().await)?;
        reply(read(&leader.state()))
    }

    /// Offers the state to `next` now and after each change, and sends what it returns. The stream
    /// ends with the message for which it also returns true.
    async fn stream<T: Send + 'static>(
        &self,
        mut next: impl FnMut(&State) -> Option<(Result<T>, bool)> + Send + 'static,
    ) -> Reply<Replies<T>> {
        let leader = self.leader()?;
        settle(leader.confirm().await)?;
        Ok(Response::new(Box::pin(stream! {
            loop {
                let found = leader.during(async { Ok(leader.node.replica.until(&mut next).await) });
                let (message, last) = found.await.unwrap_or_else(|error| (Err(error), true));
                yield settle(message);
                if last {
                    break;
                }
            }
        })))
    }
}
