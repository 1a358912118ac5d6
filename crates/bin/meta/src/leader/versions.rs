//! Learns every process's version, and raises the cluster's feature level once all have a higher one.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::StreamExt;
use noetl_core::{Error, Result, version::Version};
use noetl_pb::{ProcessVersion, VersionList};
use tokio::time::{sleep, sleep_until};

use super::Leader;
use crate::{raft::member_of, state::Op};

const ASK_EVERY: Duration = Duration::from_secs(1);
/// Every compactor that runs has called a new leader after this long.
const COMPACTORS_KNOWN_AFTER: Duration = Duration::from_secs(5);

impl Leader {
    /// Gives up the workers of an earlier leader that are too old to work with this one.
    pub(super) async fn settle_versions(&self) -> Result<()> {
        let outdated: Vec<_> = {
            let state = self.state();
            let is_outdated = |version| state.admit("", &Version::advertised(version)).is_err();
            let outdated = state.workers.iter().filter(|(_, worker)| is_outdated(&worker.version));
            outdated.map(|(id, _)| *id).collect()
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
        loop {
            self.ask_members().await;
            if self.began.elapsed() >= COMPACTORS_KNOWN_AFTER {
                self.raise_level().await?;
            }
            sleep(ASK_EVERY).await;
        }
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

    pub(crate) fn versions(&self) -> VersionList {
        let membership = self.node.raft.server_metrics().borrow().membership_config.clone();
        let known = self.member_versions.lock().clone();
        let members = membership.nodes().map(|(node, _)| {
            (format!("member {}", member_of(*node)), known.get(node).cloned().unwrap_or_default())
        });
        let compactors = self.compactor_versions().into_iter();
        let compactors = compactors.map(|(name, own)| (format!("compactor `{name}`"), own));
        let state = self.state();
        let workers = state.workers.values().map(|worker| {
            (format!("worker `{}`", worker.info.name), Version::advertised(&worker.version))
        });
        let describe = |(process, Version { release, feature_level })| ProcessVersion {
            process,
            release,
            feature_level,
        };
        let mut processes: Vec<_> =
            members.chain(workers).chain(compactors).map(describe).collect();
        processes.sort_by(|a, b| a.process.cmp(&b.process));
        VersionList { feature_level: state.feature_level(), processes }
    }

    async fn raise_level(&self) -> Result<()> {
        let level =
            self.versions().processes.iter().map(|own| own.feature_level).min().unwrap_or(0);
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
            sleep_until(self.began + COMPACTORS_KNOWN_AFTER).await;
            self.ask_members().await;
            self.raise_level().await?;
        }
        if self.state().feature_level() >= level {
            return Ok(());
        }
        let behind = self.versions().processes.into_iter().filter(|own| own.feature_level < level);
        let behind: Vec<_> = behind.map(|own| own.process).collect();
        Err(Error::failed(format!(
            "{feature} needs feature level {level}, which these do not offer yet: {}",
            behind.join(", ")
        )))
    }
}
