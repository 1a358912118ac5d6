//! The replicated state machine. It is deterministic: no clock, no randomness and no I/O.
//!
//! Each operation checks everything before it changes anything, so a refused proposal leaves the
//! state as it was.

mod connectors;
mod executions;
mod feature_level;
mod garbage;
mod history;
mod objects;
mod pipelines;
mod preparation;
mod progress;
mod registry;
mod schedules;
mod stored;
#[cfg(test)]
mod tests;
mod upgrade;
#[cfg(test)]
mod upgrade_tests;
mod workers;

use bytes::Bytes;
pub(crate) use feature_level::decode_whole;
pub(crate) use garbage::run_id;
use noetl_core::{Error, Result, version::Version};
use noetl_pb::{ListPipelinesResponse, View};
use prost::Message;
pub(crate) use schedules::RunSchedule;
pub(crate) use stored::*;

pub(crate) use upgrade::block_after_restore;

/// The version of meta's state, in its snapshots and its backups.
const STATE_VERSION: u32 = 2;

/// How many calls are remembered, so that sending one again does not apply it again.
const REMEMBERED_CALLS: usize = 2048;

impl State {
    pub(crate) fn apply(&mut self, proposal: Proposal) -> Result<Outcome> {
        let Proposal { tenure, request, at_micros: now, op } = proposal;
        let op = op.ok_or_else(|| Error::corrupt("a log entry is from a newer NoETL"))?;
        if tenure != self.tenure && !matches!(op, Op::Lead(_) | Op::LeadVersion1(_)) {
            return Err(Error::unavailable("meta's leader changed"));
        }
        if let Some(outcome) = self.answers.get(&request) {
            return Ok(*outcome);
        }
        self.revision += 1;
        let mut outcome = Outcome { revision: self.revision, ..Outcome::default() };
        if let Err(error) = self.perform(op, tenure, now, &mut outcome) {
            self.revision -= 1;
            return Err(error);
        }
        self.remember(request, outcome);
        Ok(outcome)
    }

    fn perform(&mut self, op: Op, tenure: u64, now: i64, outcome: &mut Outcome) -> Result<()> {
        match op {
            Op::LeadVersion1(lead) => self.lead(lead, tenure),
            Op::Lead(lead) => {
                self.upgrade(now)?;
                self.lead(lead, tenure);
            }
            Op::ReserveBlock(_) => outcome.id = self.reserve_block(),
            Op::Change(change) => self.change_catalog(change, now)?,
            Op::Isolate(isolate) => self.isolate(isolate, now)?,
            Op::Allocate(count) => outcome.id = self.allocate(count),
            Op::Apply(request) => {
                self.change_plans(request, now)?;
                if self.version == STATE_VERSION {
                    self.lower_plans(now)?;
                }
            }
            Op::Deploy(deploy) => outcome.id = self.deploy(deploy, now)?,
            Op::Commit(commit) => self.commit(commit, now)?,
            Op::Halt(halt) => self.halt(halt, now)?,
            Op::Submit(submit) => self.submit_and_schedule(submit, now, outcome)?,
            Op::RunSchedule(run) => self.run_schedule(run, now, outcome),
            Op::RemoveSchedule(playbook) => _ = self.schedules.remove(&playbook),
            Op::SetStatus(change) => self.set_status(change.execution, change.status(), now)?,
            Op::Drive(mut request) => {
                let errors = std::mem::take(&mut request.errors);
                self.drive(request, now)?;
                self.add_sink_errors(&errors, now);
            }
            Op::Register(worker) => outcome.id = self.register(worker, String::new()),
            Op::Join(WorkerRecord { info, version, .. }) => {
                self.admit("this worker", &Version::advertised(&version))?;
                outcome.id = self.register(info, version);
            }
            Op::RaiseLevel(level) => self.raise_level(level)?,
            Op::BeginLeave(worker) => self.begin_leave(worker),
            Op::RemoveWorker(worker) => self.remove_worker(worker),
            Op::Transact(request) => outcome.declined = !self.transact(request),
            Op::Swap(swap) => self.swap(swap)?,
            Op::Forget(forget) => self.forget(&forget.runs),
            Op::Mirrored(mirrored) => self.history.note_mirrored(mirrored),
        }
        self.withdraw_abandoned(now)
    }

    fn lead(&mut self, lead: Lead, tenure: u64) {
        self.tenure = tenure;
        if self.cluster_id.is_empty() {
            self.cluster_id = lead.cluster_id;
            self.vnode_count = lead.vnode_count;
        }
        // The last leader's barriers in flight went with it.
        for pipeline in self.pipelines.values_mut() {
            pipeline.progress.placement = None;
        }
        for record in self.executions.values_mut() {
            record.dormant = lead.standby && record.is_unfinished();
        }
        self.stop_dormant_connectors();
        self.grant_drivers();
    }

    /// The first of `count` numbers that are never given out again.
    fn allocate(&mut self, count: u64) -> u64 {
        self.counter += count;
        self.counter - count + 1
    }

    fn reserve_block(&mut self) -> u64 {
        self.last_block += 1;
        self.last_block
    }

    fn remember(&mut self, request: u64, outcome: Outcome) {
        if request == 0 {
            return;
        }
        self.answers.insert(request, outcome);
        if self.answers.len() >= 2 * REMEMBERED_CALLS {
            let mut revisions: Vec<_> = self.answers.values().map(|past| past.revision).collect();
            let oldest_kept = *revisions.select_nth_unstable(REMEMBERED_CALLS).1;
            self.answers.retain(|_, past| past.revision >= oldest_kept);
        }
    }

    pub(crate) fn catalog(&self) -> ListPipelinesResponse {
        let pipelines = self.pipelines.values().map(|record| record.definition.clone());
        ListPipelinesResponse { pipelines: pipelines.collect() }
    }

    pub(crate) fn view(&self, with_catalog: bool) -> View {
        let driven = self.unfinished().filter(|record| !record.dormant);
        View {
            revision: self.revision,
            catalog: with_catalog.then(|| self.catalog()),
            objects: with_catalog.then(|| self.object_list()),
            progress: self.pipelines.iter().map(|(id, p)| (*id, p.progress.clone())).collect(),
            workers: self.workers.values().map(|worker| worker.info.clone()).collect(),
            executions: driven.map(|record| self.describe(record, true)).collect(),
        }
    }

    pub(crate) fn to_image(&self) -> Vec<u8> {
        let state = Bytes::from(self.encode_to_vec());
        let crc32 = crc32fast::hash(&state);
        Image { format_version: self.version.max(1), state, crc32 }.encode_to_vec()
    }

    pub(crate) fn from_image(bytes: &[u8]) -> Result<Self> {
        let damaged = || Error::corrupt("meta's saved state is damaged");
        let image = Image::decode(bytes).map_err(|_| damaged())?;
        if !(1..=STATE_VERSION).contains(&image.format_version) {
            return Err(Error::corrupt(format!(
                "meta's saved state has format version {}, and this NoETL reads up to {STATE_VERSION}",
                image.format_version
            )));
        }
        if crc32fast::hash(&image.state) != image.crc32 {
            return Err(damaged());
        }
        // Decoding from a slice copies, so that no small value keeps the whole image alive.
        decode_whole("meta's saved state", &image.state[..])
    }
}
