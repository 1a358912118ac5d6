//! Finds workers that meta reaches but that cannot reach each other, and gives one of them up.
//!
//! It may join again once the links are mended. Until then it is not ready, so a load balancer sends
//! it no clients, whose writes it could not forward.

use std::{
    collections::{BTreeMap, BTreeSet},
    slice,
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use noetl_core::{Error, Result};
use noetl_pb::{ProbeRequest, WorkerInfo, links_client::LinksClient};
use tokio::time::{sleep, timeout};

use super::Leader;
use crate::state::Op;

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Links are probed only while some pipeline has been trying for this long to finish a barrier.
const STALLED_AFTER: Duration = Duration::from_secs(2);
/// Longer than a worker waits for another.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);
/// One failed probe may only mean a busy machine.
const FAILED_ROUNDS: u32 = 3;
const KEPT_NAMES: usize = 1024;

/// The addresses of a caller, and of a worker that did not answer it.
type Link = (String, String);

impl Leader {
    pub(super) async fn watch_links(self: Arc<Self>) -> Result<()> {
        let mut failed_rounds = BTreeMap::<Link, u32>::new();
        loop {
            sleep(CHECK_EVERY).await;
            let workers = self.workers_of_stalled_pipelines();
            let probes = workers.iter().map(|from| self.broken_links(from, &workers));
            let broken = join_all(probes).await.into_iter().flatten().flatten();
            let rounds = |link: &Link| failed_rounds.get(link).map_or(1, |rounds| rounds + 1);
            failed_rounds = broken.map(|link| (link.clone(), rounds(&link))).collect();

            let lasting = failed_rounds.iter().filter(|(_, rounds)| **rounds >= FAILED_ROUNDS);
            let ends: Vec<_> = lasting.flat_map(|((from, to), _)| [from, to]).collect();
            let count =
                |worker: &WorkerInfo| ends.iter().filter(|at| ***at == worker.address).count();
            let cut_off = workers.iter().filter(|worker| count(worker) > 0);
            // Of two that are equally cut off, the later to join has the colder cache.
            let Some(worker) = cut_off.max_by_key(|worker| (count(worker), worker.id)) else {
                continue;
            };
            tracing::warn!(
                worker = worker.name,
                "a worker is cut off from another; its work moves on"
            );
            self.note_cut_off(&worker.name);
            self.propose(Op::RemoveWorker(worker.id)).await?;
            failed_rounds.clear();
        }
    }

    fn note_cut_off(&self, name: &str) {
        let mut cut_off = self.cut_off.lock();
        if cut_off.len() == KEPT_NAMES {
            cut_off.pop_first();
        }
        cut_off.insert(name.to_owned());
    }

    fn workers_of_stalled_pipelines(&self) -> Vec<WorkerInfo> {
        let handles = self.coordinators.lock().clone();
        let stalled = handles.iter().filter(|(_, handle)| handle.unfinished_for() > STALLED_AFTER);
        let stalled: Vec<_> = stalled.map(|(id, _)| id).collect();
        let state = self.state();
        let records = stalled.into_iter().filter(|id| state.should_run(**id));
        let slots = records.flat_map(|id| &state.pipelines[id].assignments);
        let names: BTreeSet<_> =
            slots.filter(|slot| !slot.vacant).map(|slot| &slot.worker).collect();
        state.staying_workers().filter(|worker| names.contains(&worker.name)).cloned().collect()
    }

    async fn broken_links(&self, from: &WorkerInfo, to: &[WorkerInfo]) -> Result<Vec<Link>> {
        let addresses = to.iter().map(|worker| worker.address.clone());
        let addresses: Vec<_> = addresses.filter(|address| *address != from.address).collect();
        if addresses.is_empty() {
            return Ok(Vec::new());
        }
        let mut client = LinksClient::new(self.node.security.channel(&from.address)?);
        let answer = timeout(ANSWER_TIMEOUT, client.probe(ProbeRequest { addresses })).await;
        let answer = answer.map_err(|_| Error::unavailable("a worker did not answer"))??;
        let unreachable = answer.into_inner().unreachable.into_iter();
        Ok(unreachable.map(|to| (from.address.clone(), to)).collect())
    }

    /// Refuses a worker that was given up for a broken link, for as long as one is broken.
    pub(crate) async fn check_links(&self, joining: &WorkerInfo) -> Result<()> {
        if !self.cut_off.lock().contains(&joining.name) {
            return Ok(());
        }
        let others: Vec<_> = self.state().staying_workers().cloned().collect();
        let incoming = others.iter().map(|from| self.broken_links(from, slice::from_ref(joining)));
        let probes = incoming.chain([self.broken_links(joining, &others)]);
        for broken in join_all(probes).await {
            if let Some((from, to)) = broken?.pop() {
                return Err(Error::unavailable(format!(
                    "the worker at {from} cannot reach the one at {to}"
                )));
            }
        }
        self.cut_off.lock().remove(&joining.name);
        Ok(())
    }
}
