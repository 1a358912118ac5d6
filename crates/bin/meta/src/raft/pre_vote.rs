//! Lets a member call an election only when a majority has no leader either.
//!
//! An election raises the member's term, and a leader steps down when it meets a higher one. So
//! without this check, a member that was cut off, or whose name was slow to resolve after a restart,
//! would depose a sound leader when it came back. openraft 0.9 has no pre-vote of its own.

use std::{collections::BTreeSet, time::Duration};

use futures::StreamExt;
use openraft::ServerState;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{Members, Raft};

/// Two heartbeats have been missed.
const LEADERLESS_AFTER: Duration = Duration::from_millis(500);
/// Later than the others give the same leader up, and earlier than openraft's election timeout.
const ASK_AFTER: Duration = Duration::from_millis(700);
/// A member that has just started may be at an address that workers cannot resolve yet, so it lets
/// those that stayed up go first.
const FIRST_ASK_AFTER: Duration = Duration::from_secs(2);
const ASK_EVERY: Duration = Duration::from_millis(100);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct PreVote {
    leader_heard: Mutex<Option<Instant>>,
}

impl PreVote {
    pub(crate) fn hear_leader(&self, raft: &Raft) {
        *self.leader_heard.lock() = Some(Instant::now());
        raft.runtime_config().elect(false);
    }

    pub(crate) fn misses_leader(&self) -> bool {
        self.is_silent_for(LEADERLESS_AFTER)
    }

    pub(crate) fn is_silent_for(&self, time: Duration) -> bool {
        self.leader_heard.lock().is_none_or(|heard| heard.elapsed() >= time)
    }

    /// Turns openraft's elections on and off, for ever.
    pub(crate) async fn run(&self, raft: &Raft, members: &Members) {
        let needs_leader = || {
            let state = raft.server_metrics().borrow().state;
            matches!(state, ServerState::Follower | ServerState::Candidate)
                && self.is_silent_for(ASK_AFTER)
        };
        sleep(FIRST_ASK_AFTER).await;
        loop {
            let agreed = needs_leader()
                && timeout(ANSWER_TIMEOUT, majority_agrees(raft, members)).await == Ok(true);
            raft.runtime_config().elect(agreed && needs_leader());
            sleep(ASK_EVERY).await;
        }
    }
}

async fn majority_agrees(raft: &Raft, members: &Members) -> bool {
    let membership = raft.server_metrics().borrow().membership_config.clone();
    // While a member is being replaced there are two sets of voters, and each must agree.
    let is_majority = |agreeing: &BTreeSet<u64>| {
        let mut sets = membership.membership().get_joint_config().iter();
        sets.all(|voters| 2 * voters.intersection(agreeing).count() > voters.len())
    };
    let (mut agreeing, mut answers) = (BTreeSet::from([members.node]), members.greet_all());
    while !is_majority(&agreeing) {
        let Some(answer) = answers.next().await else { return false };
        agreeing.extend(answer.leaderless.then_some(answer.node));
    }
    true
}
