//! Meta: the catalog and the barrier coordinator, on Raft.
//!
//! `state` is the deterministic state machine, and `raft` replicates it. The member that leads runs
//! `leader`: one coordinator for each pipeline, worker liveness, and compaction leases. Those
//! are in memory, and start afresh with each leader. `service` turns calls into proposals.
//! No row passes through meta.

pub mod backup;
mod leader;
mod metrics;
mod mirror;
mod node;
mod raft;
mod service;
mod state;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use axum::Router;
use noetl_core::{Error, Result, Settings};
use noetl_net::{Security, serve_grpc, serve_http};
use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    node::Node,
    raft::{Disk, Machine, Members},
};

/// How long shutting down waits for history to be copied out, and for the directory to close.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

pub struct MetaOptions {
    pub settings: Settings,
    pub security: Security,
    pub id: u16,
    pub listen: String,
    /// Every member's address by id, including this one's. Empty for a single member.
    pub peers: BTreeMap<u16, String>,
    pub http_listen: Option<String>,
    /// Leave unfinished executions alone until they are submitted again.
    pub standby: bool,
}

impl MetaOptions {
    /// A single member on a free loopback port.
    pub fn local(settings: Settings, security: Security) -> Self {
        let listen = "127.0.0.1:0".to_owned();
        let peers = BTreeMap::new();
        Self { settings, security, id: 1, listen, peers, http_listen: None, standby: false }
    }
}

pub struct Meta {
    node: Arc<Node>,
    disk: Disk,
    address: SocketAddr,
    tasks: TaskTracker,
    stop: CancellationToken,
}

impl Meta {
    /// A member with no peers leads by the time this returns. One with peers joins them afterwards.
    pub async fn start(options: MetaOptions) -> Result<Self> {
        let MetaOptions { settings, security, id, listen, mut peers, http_listen, standby } =
            options;
        let security = security.with_feature_level(settings.feature_level);
        if !peers.is_empty() && !peers.contains_key(&id) {
            return Err(Error::invalid(format!("--peers must name this member, {id}, too")));
        }
        let (data_dir, has_peers) = (settings.data_dir.clone(), peers.len() > 1);
        if !has_peers && !Disk::exists(&data_dir) {
            refuse_used_folder(&settings)?;
        }
        let open = move || Disk::open_member(&data_dir, id, has_peers);
        let disk = tokio::task::spawn_blocking(open).await??;
        let listener = security.bind(&listen).await?;
        let address = listener.local_addr()?;
        let http = match &http_listen {
            Some(address) => Some(security.bind(address).await?),
            None => None,
        };

        peers.entry(id).or_insert_with(|| address.to_string());
        let members = Members::new(disk.node(), peers, security.clone());
        let machine = Machine::open(disk.clone())?;
        let replica = machine.replica();
        replica.read().admit("this member", &security.version())?;
        let raft = raft::start(machine, &members).await?;
        let node = Arc::new(Node::new(settings, security.clone(), raft, replica, members, standby));
        let (tasks, stop) = (TaskTracker::new(), CancellationToken::new());
        let meta = Self { node: node.clone(), disk, address, tasks, stop };

        meta.tasks.spawn(node.clone().supervise(meta.stop.clone()));
        if node.members.is_alone()
            && let Err(error) = node.lead_alone().await
        {
            meta.shutdown().await;
            return Err(error);
        }
        let routes = service::routes(&node);
        let replica = node.replica.clone();
        let with_roles = security.clone().with_roles(move |name| replica.read().verifier(name));
        meta.tasks.spawn(serve_grpc(listener, routes, with_roles, meta.stop.clone()));
        if let Some(http) = http {
            let ready = Arc::new(move || node.is_ready());
            let (none, stop) = (Router::new, meta.stop.clone());
            meta.tasks.spawn(serve_http(http, none(), none(), security, ready, stop));
        }
        Ok(meta)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Resolves if this member can go on no longer, as when its disk fails.
    pub async fn failed(&self) -> Error {
        self.node.failed().await
    }

    /// Sends no more barriers, so that stopping the only worker is not taken for a failure.
    pub fn halt_pipelines(&self) {
        if let Ok(leader) = self.node.leader() {
            leader.halted.cancel();
        }
    }

    /// Returns once the data directory is free.
    pub async fn shutdown(self) {
        if let Ok(leader) = self.node.leader() {
            let _ = timeout(SHUTDOWN_TIMEOUT, mirror::caught_up(&leader)).await;
        }
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        let _ = self.node.raft.shutdown().await;
        // openraft's own tasks end a moment after it does, and there is no handle to wait on.
        let closed = async {
            while !self.disk.is_last() {
                sleep(Duration::from_millis(1)).await;
            }
        };
        let _ = timeout(SHUTDOWN_TIMEOUT, closed).await;
    }
}

/// A new catalog beside an object folder that is in use would take the place of the lost one.
fn refuse_used_folder(settings: &Settings) -> Result<()> {
    if !noetl_objects::is_claimed_folder(settings) {
        return Ok(());
    }
    Err(Error::failed(format!(
        "{} is missing or empty, and the object folder {} belongs to a cluster: put that cluster's \
         catalog back, run `noetl-meta restore`, or give a new cluster a folder of its own",
        settings.data_dir.join("meta").display(),
        settings.object_dir().display()
    )))
}
