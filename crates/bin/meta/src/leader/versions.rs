//! Learns every process's version, and raises the cluster's feature level once all have a higher one.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::StreamExt;
use noetl_core::{Error, Result, version::Version};
use tokio::time::sleep;

use super::Leader;
use crate::state::Op;

const ASK_EVERY: Duration = Duration::from_secs(1);
/// Every compactor that runs has called a new leader after this many rounds.
const COMPACTORS_KNOWN_AFTER: u64 = 5;

impl Leader {
    /// Gives up the workers of an earlier leader that are too old to work with this one.
    pub(super) async fn settle_versions(&self) -> Result<()> {
        let outdated: Vec<_> = {
            let state = self.state();
            let is_outdated = |version| state.admit("", &Version::advertised(version)).is_err();
            let workers = state.workers.values().map(|worker| &worker.info);
            workers.filter(|info| is_outdated(&info.version)).map(|info| info.id).collect()
        };
        for worker in outdated {
            self.propose(Op::RemoveWorker(worker)).await?;
        }
        // A new cluster should have every feature by the time that its first playbook comes.
        let is_new = self.state().pipelines.is_empty() || self.node.members.is_alone();
        if is_new && self.state().workers.is_empty() && self.is_below_own_level() {
            self.ask_members().await;
            self.raise_level().await?;
        }
        Ok(())
    }

    pub(super) async fn watch_versions(self: Arc<Self>) -> Result<()> {
        for round in 0u64.. {
            self.ask_members().await;
            if round >= COMPACTORS_KNOWN_AFTER {
                self.raise_level().await?;
            }
            sleep(ASK_EVERY).await;
        }
        Ok(())
    }

    fn is_below_own_level(&self) -> bool {
        self.state().feature_level() < self.node.security.version().feature_level
    }

    async fn ask_members(&self) {
        let node = &self.node;
        let answers = node.members.greet_all();
        let versions = answers.map(|answer| (answer.node, Version::advertised(&answer.version)));
        let mut versions: BTreeMap<_, _> = versions.collect().await;
        versions.insert(node.members.node, node.security.version());
        *self.member_versions.lock() = versions;
    }

    /// By node. Absent for a member that did not answer when it was last asked.
    pub(crate) fn member_version(&self, node: u64) -> Option<Version> {
        self.member_versions.lock().get(&node).cloned()
    }

    /// Each process, with the level that it offers. A silent member counts as offering none.
    fn offers(&self) -> Vec<(String, u32)> {
        let membership = self.node.raft.server_metrics().borrow().membership_config.clone();
        let members = membership.nodes().map(|(node, _)| {
            let level = self.member_version(*node).map_or(0, |version| version.feature_level);
            (format!("member {}", crate::raft::member_of(*node)), level)
        });
        let compactors = self.compactor_versions().into_iter();
        let mut offers: Vec<_> = members
            .chain(compactors.map(|(name, own)| (format!("compactor `{name}`"), own.feature_level)))
            .collect();
        offers.extend(self.state().workers.values().map(|worker| {
            let version = Version::advertised(&worker.info.version);
            (format!("worker `{}`", worker.info.name), version.feature_level)
        }));
        offers
    }

    async fn raise_level(&self) -> Result<()> {
        let level = self.offers().into_iter().map(|(_, level)| level).min().unwrap_or(0);
        if level <= self.state().feature_level() {
            return Ok(());
        }
        match self.propose(Op::RaiseLevel(level)).await {
            Ok(_) => tracing::info!("the cluster is now at feature level {level}"),
            Err(error) if error.is_transient() => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    /// Refuses a feature until the cluster has its level, and says who is behind.
    pub(crate) async fn require_level(&self, level: u32, feature: &str) -> Result<()> {
        if self.state().feature_level() < level {
            self.ask_members().await;
            self.raise_level().await?;
        }
        if self.state().feature_level() >= level {
            return Ok(());
        }
        let behind = self.offers().into_iter().filter(|(_, offered)| *offered < level);
        let behind: Vec<_> = behind.map(|(who, _)| who).collect();
        Err(Error::failed(format!(
            "{feature} needs feature level {level}, which these do not offer yet: {}",
            behind.join(", ")
        )))
    }
}
