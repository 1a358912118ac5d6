//! Forming the group, and joining it.
//!
//! A member that has lost its disk has forgotten its votes, so it must never pass for its old self.
//! It draws a new node id, and the leader swaps that for the old one. A group is formed only when
//! every peer answers that it is empty too, so a group that exists is never formed again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{
    Stream, StreamExt,
    future::{join_all, ready},
    stream::FuturesUnordered,
};
use noetl_core::{Error, Result};
use noetl_net::{Channel, Security};
use noetl_pb::{GreetRequest, GreetResponse, JoinRequest, raft_client::RaftClient};
use openraft::{BasicNode, ChangeMembers, ServerState};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::Raft;

const GREET_TIMEOUT: Duration = Duration::from_secs(2);
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// In attempts: about ten seconds.
const WARN_EVERY: u64 = 100;

/// A node is one member with one disk. Its id is a random number above the member's 16-bit id.
pub(super) fn new_node(member: u16) -> u64 {
    u64::from(rand::random::<u32>()) << 16 | u64::from(member)
}

pub(crate) fn member_of(node: u64) -> u16 {
    node as u16
}

/// The members that `--peers` names, and the connections to them.
#[derive(Clone)]
pub(crate) struct Members {
    pub node: u64,
    /// By member id, including this member's.
    addresses: Arc<BTreeMap<u16, String>>,
    security: Security,
    clients: Arc<Mutex<BTreeMap<String, PeerClients>>>,
}

/// Two connections to one peer, so that a heartbeat never waits behind a large entry.
#[derive(Clone)]
pub(super) struct PeerClients {
    pub control: RaftClient<Channel>,
    /// For log entries and snapshots.
    pub bulk: RaftClient<Channel>,
}

impl Members {
    pub(crate) fn new(node: u64, addresses: BTreeMap<u16, String>, security: Security) -> Self {
        Self { node, addresses: Arc::new(addresses), security, clients: Arc::default() }
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.addresses.len() == 1
    }

    /// The configured address wins over the stored one, so that a member can move.
    pub(crate) fn address<'a>(&'a self, node: u64, stored: &'a BasicNode) -> &'a str {
        self.addresses.get(&member_of(node)).unwrap_or(&stored.addr)
    }

    pub(super) fn connect(&self, address: &str) -> Result<PeerClients> {
        let mut clients = self.clients.lock();
        if !clients.contains_key(address) {
            let client = || self.security.channel(address).map(RaftClient::new);
            clients.insert(address.to_owned(), PeerClients { control: client()?, bulk: client()? });
        }
        Ok(clients[address].clone())
    }

    /// Makes a group of one, and leads it without waiting for an election timeout.
    pub(crate) async fn start_single(&self, raft: &Raft) -> Result<()> {
        let (voters, role) = voters_and_role(raft).await?;
        if voters.is_empty() {
            self.form(raft, [self.node]).await
        } else if voters != BTreeSet::from([self.node]) {
            Err(Error::invalid(format!(
                "this data directory belongs to one of {} meta members: start it with --peers",
                voters.len()
            )))
        } else if role == ServerState::Follower {
            raft.trigger().elect().await.map_err(Error::internal)
        } else {
            Ok(())
        }
    }

    /// Returns once this node is a voter.
    pub(crate) async fn join_group(&self, raft: &Raft) -> Result<()> {
        let mut attempts = 0;
        while !voters_and_role(raft).await?.0.contains(&self.node) {
            attempts += 1;
            if let Err(error) = self.form_or_join(raft).await
                && attempts % WARN_EVERY == 0
            {
                tracing::warn!("this member has not joined yet: {error}");
            }
            sleep(RETRY_INTERVAL).await;
        }
        Ok(())
    }

    async fn form_or_join(&self, raft: &Raft) -> Result<()> {
        let own = member_of(self.node);
        let peers = self.addresses.iter().filter(|(member, _)| **member != own);
        let greetings = join_all(peers.clone().map(|(member, at)| self.greet(*member, at))).await;
        if greetings.iter().flatten().any(|peer| peer.formed) {
            let request = JoinRequest { node: self.node, address: self.addresses[&own].clone() };
            let mut outcome = Ok(());
            for ((_, address), _) in peers.zip(&greetings).filter(|(_, peer)| peer.is_ok()) {
                match timeout(JOIN_TIMEOUT, self.connect(address)?.control.join(request.clone()))
                    .await
                {
                    Ok(Ok(_)) => return Ok(()),
                    Ok(Err(status)) => outcome = Err(status.into()),
                    Err(_) => outcome = Err(Error::unavailable("the leader does not answer")),
                }
            }
            return outcome;
        }
        let nodes = greetings.into_iter().map(|peer| Ok(peer?.node)).collect::<Result<Vec<_>>>()?;
        // Only the lowest id forms the group, so that members cannot form different ones.
        if self.addresses.keys().next() == Some(&own) {
            self.form(raft, nodes.into_iter().chain([self.node])).await?;
        }
        Ok(())
    }

    /// Greets each other member. The answers come as they arrive, and those that fail are left out.
    pub(crate) fn greet_all(&self) -> impl Stream<Item = GreetResponse> {
        let peers = self.addresses.iter().filter(|(member, _)| **member != member_of(self.node));
        let calls: FuturesUnordered<_> =
            peers.map(|(member, at)| self.greet(*member, at)).collect();
        calls.filter_map(|answer| ready(answer.ok()))
    }

    async fn greet(&self, member: u16, address: &str) -> Result<GreetResponse> {
        let place = || format!("member {member} at {address}");
        let answer =
            timeout(GREET_TIMEOUT, self.connect(address)?.control.greet(GreetRequest {})).await;
        let answer = answer.map_err(|_| Error::unavailable("no answer").context(place()))?;
        let peer = answer.map_err(|status| Error::from(status).context(place()))?.into_inner();
        match member_of(peer.node) {
            answered if answered == member => Ok(peer),
            other => Err(Error::invalid(format!("it has --id {other}")).context(place())),
        }
    }

    async fn form(&self, raft: &Raft, nodes: impl IntoIterator<Item = u64>) -> Result<()> {
        let entry = |node| (node, BasicNode::new(&self.addresses[&member_of(node)]));
        let nodes: BTreeMap<_, _> = nodes.into_iter().map(entry).collect();
        raft.initialize(nodes).await.map_err(Error::internal)
    }

    /// On the leader: makes a node a voter, in place of its member's earlier nodes.
    pub(crate) async fn admit(&self, raft: &Raft, request: JoinRequest) -> Result<()> {
        let JoinRequest { node, address } = request;
        let member = member_of(node);
        if member == member_of(self.node) || !self.addresses.contains_key(&member) {
            return Err(Error::invalid(format!("member {member} is not in the leader's --peers")));
        }
        let (voters, _) = voters_and_role(raft).await?;
        if voters.contains(&node) {
            return Ok(());
        }
        raft.add_learner(node, BasicNode::new(address), true).await.map_err(Error::unavailable)?;
        let replaces = |other: &u64| member_of(*other) == member && *other != node;
        let voters = voters.into_iter().filter(|voter| !replaces(voter)).chain([node]);
        let change = ChangeMembers::ReplaceAllVoters(voters.collect());
        let members = raft.change_membership(change, false).await.map_err(Error::unavailable)?;
        // Learners left by earlier disks of this member that never finished joining.
        let learners = members.membership.iter().flat_map(|members| members.learner_ids());
        let stale_learners: BTreeSet<_> = learners.filter(replaces).collect();
        if !stale_learners.is_empty() {
            let change = ChangeMembers::RemoveNodes(stale_learners);
            raft.change_membership(change, false).await.map_err(Error::unavailable)?;
        }
        tracing::info!(member, "a member has joined");
        Ok(())
    }
}

async fn voters_and_role(raft: &Raft) -> Result<(BTreeSet<u64>, ServerState)> {
    raft.with_raft_state(|state| {
        (state.membership_state.effective().voter_ids().collect(), state.server_state)
    })
    .await
    .map_err(Error::internal)
}
