//! One member. It watches Raft, and runs a `Leader` while it leads. One such period is a tenure.

use std::{sync::Arc, time::Duration};

use futures::TryFutureExt;
use noetl_core::{Error, Result, Settings};
use noetl_net::{LEADER_METADATA, Security};
use openraft::{BasicNode, RaftMetrics, ServerState};
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::{
    leader::Leader,
    metrics,
    raft::{Members, PreVote, Raft, Replica, member_of},
};

/// A leader that no majority has answered for this long stops serving.
const QUORUM_TIMEOUT_MS: u64 = 2000;
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

type Metrics = RaftMetrics<u64, BasicNode>;

pub(crate) struct Node {
    pub settings: Settings,
    pub security: Security,
    pub raft: Raft,
    pub replica: Arc<Replica>,
    pub members: Members,
    pub pre_vote: PreVote,
    /// See `MetaOptions::standby`.
    pub standby: bool,
    /// Held while a member is being admitted.
    pub admitting: tokio::sync::Mutex<()>,
    leader: watch::Sender<Option<Arc<Leader>>>,
}

/// The term in which this node leads with a majority behind it.
fn leading_term(metrics: &Metrics) -> Option<u64> {
    let alone = metrics.membership_config.voter_ids().count() == 1;
    let has_quorum =
        alone || metrics.millis_since_quorum_ack.is_some_and(|ms| ms < QUORUM_TIMEOUT_MS);
    (metrics.state == ServerState::Leader && has_quorum).then_some(metrics.current_term)
}

impl Node {
    pub(crate) fn new(
        settings: Settings,
        security: Security,
        raft: Raft,
        replica: Arc<Replica>,
        members: Members,
        standby: bool,
    ) -> Self {
        let (pre_vote, admitting, leader) = Default::default();
        Self { settings, security, raft, replica, members, pre_vote, standby, admitting, leader }
    }

    pub(crate) async fn supervise(self: Arc<Self>, stop: CancellationToken) {
        let join = async {
            if self.members.is_alone() {
                return;
            }
            let (raft, members) = (&self.raft, &self.members);
            let joined = members.join_group(raft).inspect_err(|error| {
                tracing::error!("cannot join the other members: {error}");
            });
            _ = tokio::join!(joined, self.pre_vote.run(raft, members));
        };
        let report = metrics::follow_raft(self.raft.metrics());
        stop.run_until_cancelled(async { tokio::join!(join, self.lead_when_elected(), report) })
            .await;
        self.step_down();
    }

    async fn lead_when_elected(self: &Arc<Self>) {
        let mut metrics = self.raft.metrics();
        loop {
            let term = match metrics.wait_for(|now| leading_term(now).is_some()).await {
                Ok(now) => leading_term(&now),
                Err(_) => return,
            };
            let serve = async {
                let leader = Leader::begin(self.clone()).await?;
                tracing::info!("this member leads");
                metrics::LEADER.set(1);
                self.leader.send_replace(Some(leader.clone()));
                leader.ended.cancelled().await;
                Ok::<_, Error>(())
            };
            let lost = async { metrics.wait_for(|now| leading_term(now) != term).await.is_ok() };
            tokio::select! {
                _ = serve => {}
                _ = lost => tracing::warn!("this member no longer leads"),
            }
            self.step_down();
            sleep(RETRY_INTERVAL).await;
        }
    }

    fn step_down(&self) {
        if let Some(leader) = self.leader.send_replace(None) {
            leader.ended.cancel();
            metrics::LEADER.set(0);
            metrics::clear_cluster();
        }
    }

    pub(crate) async fn lead_alone(&self) -> Result<()> {
        self.members.start_single(&self.raft).await?;
        let mut leader = self.leader.subscribe();
        tokio::select! {
            biased;
            error = self.failed() => Err(error),
            _ = async { leader.wait_for(Option::is_some).await.is_ok() } => Ok(()),
        }
    }

    pub(crate) async fn failed(&self) -> Error {
        let own = self.security.version();
        tokio::select! {
            error = self.replica.until(|state| state.admit("this member", &own).err()) => error,
            error = self.raft_failed() => error,
        }
    }

    async fn raft_failed(&self) -> Error {
        let mut metrics = self.raft.metrics();
        let _ = metrics.wait_for(|now| now.running_state.is_err()).await;
        match metrics.borrow().running_state.clone() {
            Err(fatal) => Error::failed(format!("meta has stopped: {fatal}")),
            Ok(()) => Error::failed("meta has stopped"),
        }
    }

    /// The `Leader` if this member leads, or else an error with the leader's address.
    pub(crate) fn leader(&self) -> Result<Arc<Leader>, Status> {
        self.leader.borrow().clone().ok_or_else(|| self.refusal())
    }

    pub(crate) fn refusal(&self) -> Status {
        let (message, address) = match self.other_leader() {
            Some((member, address)) => {
                (format!("meta's leader is member {member}, at {address}"), address)
            }
            None => {
                let message = "meta has no quorum: nothing commits until a majority of its members \
                               can reach each other";
                (message.to_owned(), String::new())
            }
        };
        let mut status = Status::unavailable(message);
        if let Ok(address) = address.parse() {
            status.metadata_mut().insert(LEADER_METADATA, address);
        }
        status
    }

    fn other_leader(&self) -> Option<(u16, String)> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow();
        let leader = metrics.current_leader.filter(|leader| *leader != self.members.node)?;
        let stored = metrics.membership_config.membership().get_node(&leader)?;
        Some((member_of(leader), self.members.address(leader, stored).to_owned()))
    }

    pub(crate) fn is_leaderless(&self) -> bool {
        leading_term(&self.raft.metrics().borrow()).is_none() && self.pre_vote.misses_leader()
    }

    /// Whether this member leads, or is a voter that the leader reaches. A member remembers its
    /// leader over a restart, so that alone would let a rolling restart go on too soon.
    pub(crate) fn is_ready(&self) -> bool {
        let follows = self.raft.server_metrics().borrow().state == ServerState::Follower;
        let is_reached = !self.pre_vote.is_silent_for(Duration::from_millis(QUORUM_TIMEOUT_MS));
        self.leader.borrow().is_some() || follows && is_reached && self.other_leader().is_some()
    }
}
