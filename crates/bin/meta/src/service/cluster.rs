//! The Cluster service.

use noetl_core::Error;
use noetl_pb::{cluster_server::Cluster, *};
use tonic::Request;

use super::{Replies, Reply, Service, reply, settle};
use crate::{
    node::Node,
    raft::member_of,
    state::{Op, WorkerRecord},
};

const MAX_PARALLELISM: u32 = 1024;

#[tonic::async_trait]
impl Cluster for Service {
    async fn register(&self, request: Request<RegisterRequest>) -> Reply<RegisterResponse> {
        let leader = self.leader()?;
        let version = noetl_net::version_of(&request);
        leader.state().admit("this worker", &version)?;
        let request = request.map(|request| request.worker.unwrap_or_default());
        let WorkerInfo { name, address, parallelism, .. } = request.get_ref().clone();
        if name.is_empty() || !(1..=MAX_PARALLELISM).contains(&parallelism) {
            let message = format!("a worker needs a name and from 1 to {MAX_PARALLELISM} slots");
            return reply(Err(Error::invalid(message)));
        }
        leader.liveness.check_reachable(&address).await?;
        settle(leader.check_links(request.get_ref()).await)?;
        let version = version.to_string();
        let request = request.map(|info| WorkerRecord { info, version, ..WorkerRecord::default() });
        let worker = self.propose(request, Op::Join).await?.id;
        leader.liveness.hear(HeartbeatRequest { worker, ..HeartbeatRequest::default() });
        tracing::info!(worker = name, address, "a worker has joined");
        let state = leader.state();
        let (cluster_id, vnode_count) = (state.cluster_id.clone(), state.vnode_count);
        reply(Ok(RegisterResponse { worker, cluster_id, vnode_count }))
    }

    async fn heartbeat(&self, request: Request<HeartbeatRequest>) -> Reply<HeartbeatResponse> {
        let leader = self.leader()?;
        let heard = leader.heartbeat(request.into_inner());
        if heard.is_err() {
            // A deposed leader does not know the workers that its successor took in.
            settle(leader.confirm().await)?;
        }
        reply(heard.map(|()| HeartbeatResponse {}))
    }

    async fn leave(&self, request: Request<LeaveRequest>) -> Reply<LeaveResponse> {
        reply(self.leader()?.leave(request.get_ref().worker).await.map(|()| LeaveResponse {}))
    }

    type WatchViewStream = Replies<View>;

    async fn watch_view(&self, _: Request<WatchViewRequest>) -> Reply<Replies<View>> {
        let (mut revision, mut catalog) = (None, None);
        self.stream(move |state| {
            (revision.replace(state.revision) != Some(state.revision)).then(|| {
                let changed =
                    catalog.replace(state.catalog_revision) != Some(state.catalog_revision);
                (Ok(state.view(changed)), false)
            })
        })
        .await
    }

    async fn request_barrier(
        &self,
        request: Request<RequestBarrierRequest>,
    ) -> Reply<RequestBarrierResponse> {
        if let Some(handle) = self.leader()?.coordinator(request.get_ref().pipeline) {
            handle.request();
        }
        reply(Ok(RequestBarrierResponse {}))
    }

    async fn flush(&self, _: Request<FlushRequest>) -> Reply<FlushResponse> {
        reply(self.leader()?.flush().await.map(|revision| FlushResponse { revision }))
    }

    async fn get_revision(&self, _: Request<GetRevisionRequest>) -> Reply<FlushResponse> {
        self.read(|state| Ok(FlushResponse { revision: state.revision })).await
    }

    async fn status(&self, request: Request<StatusRequest>) -> Reply<ClusterStatus> {
        let leader = self.leader()?;
        let mut status = ClusterStatus { members: members(&self.0), ..ClusterStatus::default() };
        {
            let state = leader.state();
            status.cluster_id = state.cluster_id.clone();
            status.vnode_count = state.vnode_count;
            status.workers.extend(state.workers.iter().map(|(id, worker)| WorkerStatus {
                worker: Some(worker.info.clone()),
                last_heartbeat: leader.liveness.heartbeat(*id),
            }));
            // A role needs only to find a worker.
            if !noetl_net::Caller::of(&request).is_administrator() {
                status.workers.iter_mut().for_each(|worker| worker.last_heartbeat = None);
                return reply(Ok(status));
            }
            status.pipelines.extend(state.pipelines.iter().map(|(id, record)| PipelineStatus {
                id: *id,
                name: record.definition.name.clone(),
                progress: Some(record.progress.clone()),
                throttled: leader.hold_reason(&state, record).unwrap_or_default(),
                ..PipelineStatus::default()
            }));
        }
        for pipeline in &mut status.pipelines {
            if let Some(handle) = leader.coordinator(pipeline.id) {
                handle.describe(pipeline);
            }
        }
        leader.describe_compaction(&mut status);
        reply(Ok(status))
    }
}

fn members(node: &Node) -> Vec<MetaMember> {
    let metrics = node.raft.metrics().borrow().clone();
    let voters: Vec<_> = metrics.membership_config.voter_ids().collect();
    let nodes = metrics.membership_config.nodes().filter(|(id, _)| voters.contains(id));
    let mut members: Vec<_> = nodes
        .map(|(id, stored)| {
            let held = metrics.replication.as_ref().and_then(|all| *all.get(id)?);
            MetaMember {
                id: member_of(*id).into(),
                address: node.members.address(*id, stored).to_owned(),
                leader: *id == node.members.node,
                log_index: held.map_or(0, |held| held.index),
            }
        })
        .collect();
    members.sort_by_key(|member| member.id);
    members
}
