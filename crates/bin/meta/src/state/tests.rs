//! The state machine's rules, with no Raft and no workers.

use noetl_core::{ErrorKind, MB};
use noetl_pb::{compaction_task::Work, *};

use super::{Commit, Deploy, Lead, Op, Outcome, Proposal, State, Submit, Swap, run_id};
use crate::tests::plans::{LOG, PIPELINE, READ, playbook_pipeline, run};

struct Subject {
    state: State,
    lease: DriverLease,
    generation: u64,
    epoch: u64,
}

impl Subject {
    /// One worker, driving an execution whose pipeline is deployed.
    fn running() -> Self {
        let (state, lease) = Default::default();
        let mut subject = Self { state, lease, generation: 0, epoch: 0 };
        subject.must(Op::Lead(Lead { cluster_id: "c".into(), vnode_count: 4, standby: false }));
        subject.must(Op::Allocate(1000));
        subject.must(Op::Register(WorkerInfo { name: "w".into(), ..Default::default() }));
        let execution = subject.submit(SubmitRequest::default()).id;
        let lease = subject.state.executions[&execution].execution.driver_lease;
        subject.lease = DriverLease { execution, lease };
        subject.put(playbook_pipeline());
        subject.deploy();
        subject
    }

    fn attempt(&mut self, request: u64, op: Op) -> noetl_core::Result<Outcome> {
        self.state.apply(Proposal { tenure: 1, request, at_micros: 5, op: Some(op) })
    }

    fn must(&mut self, op: Op) -> Outcome {
        self.attempt(0, op).unwrap()
    }

    fn submit(&mut self, request: SubmitRequest) -> Outcome {
        self.must(Op::Submit(Submit { playbook: "p".into(), request, ..Default::default() }))
    }

    fn put(&mut self, pipeline: Pipeline) {
        let revision = self.state.pipelines.get(&PIPELINE).map_or(0, |p| p.definition.revision);
        let put = vec![Pipeline { revision, ..pipeline }];
        self.must(Op::Apply(ApplyRequest { put, drop: vec![], driver: Some(self.lease) }));
    }

    fn deploy(&mut self) {
        let slots = vec![Slot { worker: 1, vnodes: vec![0, 1, 3], ..Default::default() }];
        let deploy = Deploy {
            pipeline: PIPELINE,
            pipeline_revision: self.state.pipelines[&PIPELINE].definition.revision,
            placement: Placement { generation: 0, slots },
            assignments: Vec::new(),
        };
        self.generation = self.must(Op::Deploy(deploy)).id;
    }

    fn next_commit(&mut self, report: BarrierReport) -> Commit {
        self.epoch += 1;
        let (generation, epoch, reads) =
            (self.generation, self.epoch, self.progress().reads.clone());
        Commit { pipeline: PIPELINE, generation, epoch, time_micros: 0, reads, report }
    }

    fn commit(&mut self, report: BarrierReport) {
        let commit = self.next_commit(report);
        self.must(Op::Commit(commit));
    }

    fn drive(&mut self, request: DriveRequest) {
        self.must(Op::Drive(DriveRequest { lease: Some(self.lease), ..request }));
    }

    fn progress(&self) -> &Progress {
        &self.state.pipelines[&PIPELINE].progress
    }

    fn hold_reason(&self) -> Option<String> {
        self.state.hold_reason(&self.state.pipelines[&PIPELINE], |_| false)
    }
}

fn complete() -> BarrierReport {
    BarrierReport { complete: true, ..Default::default() }
}

#[test]
fn only_a_barrier_with_the_current_reads_and_definition_settles() {
    let mut subject = Subject::running();
    let in_flight = subject.next_commit(complete());
    subject.drive(DriveRequest { start_reads: vec![READ], ..Default::default() });
    subject.must(Op::Commit(in_flight));
    assert_eq!(subject.progress().settled_epoch, 0);
    subject.commit(BarrierReport { busy_nodes: vec![READ], ..complete() });
    assert_eq!(subject.progress().settled_epoch, 0);
    subject.commit(complete());
    subject.commit(complete());
    assert_eq!(subject.progress().settled_epoch, 3);

    subject.put(playbook_pipeline());
    subject.commit(complete());
    assert_eq!(subject.progress().settled_epoch, 0, "that generation ran the old definition");
    subject.deploy();
    subject.commit(complete());
    assert_eq!(subject.progress().settled_epoch, 6);
}

#[test]
fn nodes_that_are_gone_leave_no_trace_even_after_the_last_barrier() {
    let mut subject = Subject::running();
    subject.drive(DriveRequest { start_reads: vec![READ], ..Default::default() });
    let report = BarrierReport {
        rows: [(READ, 3)].into(),
        log_bytes: [(LOG, 9)].into(),
        watermarks: [(READ, 4)].into(),
        ..Default::default()
    };
    subject.commit(report.clone());
    subject.put(Pipeline { steps: Vec::new(), ..playbook_pipeline() });
    subject.commit(report);
    let Progress { reads, rows, logs, watermarks, .. } = subject.progress();
    assert_eq!([reads.len(), rows.len(), logs.len(), watermarks.len()], [0; 4]);
}

#[test]
fn a_worker_that_was_given_up_commits_and_drives_nothing() {
    let mut subject = Subject::running();
    subject.must(Op::RemoveWorker(1));
    let late = subject.next_commit(complete());
    let before = subject.state.clone();
    let drive = DriveRequest { lease: Some(subject.lease), ..Default::default() };
    for op in [Op::Commit(late), Op::Drive(drive)] {
        assert_eq!(subject.attempt(0, op).unwrap_err().kind(), ErrorKind::Conflict);
    }
    assert_eq!(subject.state, before);

    subject.must(Op::Register(WorkerInfo { name: "other".into(), ..Default::default() }));
    let execution = &subject.state.executions[&1].execution;
    assert!(execution.driver_worker == 2 && execution.driver_lease > subject.lease.lease);
}

#[test]
fn a_call_that_is_sent_twice_is_applied_once() {
    let mut subject = Subject::running();
    let first = subject.attempt(77, Op::Allocate(10)).unwrap();
    assert_eq!(subject.attempt(77, Op::Allocate(10)).unwrap(), first);
    for request in 100..10_000 {
        subject.attempt(request, Op::Allocate(1)).unwrap();
    }
    assert!(subject.state.answers.len() < 5000 && subject.state.answers.contains_key(&9000));
}

#[test]
fn a_deposed_leaders_proposal_is_refused() {
    let mut subject = Subject::running();
    let lead = Some(Op::Lead(Lead::default()));
    subject.state.apply(Proposal { tenure: 2, op: lead, ..Default::default() }).unwrap();
    assert!(subject.attempt(0, Op::Allocate(1)).unwrap_err().is_transient());
    assert_eq!(subject.state.cluster_id, "c");
}

#[test]
fn submitting_resumes_waits_or_replaces() {
    let edited = SubmitRequest { playbook: "edited".into(), ..Default::default() };
    let follow = SubmitRequest { follow: true, ..Default::default() };
    let mut subject = Subject::running();
    let mut submit = |request| {
        let outcome = subject.submit(request);
        (outcome.id, outcome.resumed, outcome.submit_again)
    };
    assert_eq!(submit(SubmitRequest::default()), (1, true, false));
    assert_eq!(submit(edited.clone()), (1, true, true));
    assert_eq!(submit(SubmitRequest { fresh: true, ..follow.clone() }), (2, false, false));
    assert_eq!(submit(follow), (2, true, false));
    assert_eq!(submit(edited), (3, false, false));
    assert_eq!(subject.state.unfinished().count(), 1);
}

#[test]
fn a_sink_that_is_far_behind_holds_the_sources_until_it_catches_up() {
    let mut subject = Subject::running();
    for _ in 0..300 {
        subject.commit(BarrierReport { log_bytes: [(LOG, MB)].into(), ..Default::default() });
    }
    assert_eq!(subject.hold_reason().unwrap(), "sink `out` is 300 MB behind");
    assert_eq!(subject.state.hold_reason(&subject.state.pipelines[&PIPELINE], |_| true), None);
    let delivered = vec![Delivery { node: LOG, epoch: 290, rows: 7 }];
    for _ in 0..2 {
        subject.drive(DriveRequest { delivered: delivered.clone(), ..Default::default() });
    }
    assert_eq!(subject.hold_reason(), None);
    assert_eq!(subject.progress().logs[&LOG].backlog_bytes, 10 * MB);
    let execution = subject.state.describe(&subject.state.executions[&1], false);
    assert_eq!(execution.steps[1].rows_out, 7, "a repeated delivery counts once");
}

#[test]
fn an_object_is_garbage_only_when_nothing_can_need_it() {
    let mut subject = Subject::running();
    let generation = subject.generation;
    let [old, kept, uploading] = [1, 2, 3].map(|sequence| run(generation, sequence));
    let [merged, being_written, abandoned] = [run(501, 1), run(502, 1), run(503, 1)];
    subject.commit(BarrierReport { runs: vec![old.clone(), kept.clone()], ..Default::default() });
    let swap =
        Swap { pipeline: PIPELINE, inputs: vec![run_id(&old)], outputs: vec![merged.clone()] };
    let swapped = subject.must(Op::Swap(swap.clone())).revision;
    assert!(subject.attempt(0, Op::Swap(swap)).is_err());

    let listed = [&old, &kept, &uploading, &merged, &being_written, &abandoned].map(run_id);
    let task = |inputs| {
        let work = Some(Work::Merge(Merge { inputs, ..Default::default() }));
        [CompactionTask { lease: 502, work, ..Default::default() }]
    };
    let state = &subject.state;
    assert_eq!(state.garbage(&listed, swapped - 1, &task(vec![])), [listed[5]]);
    assert_eq!(state.garbage(&listed, swapped, &task(vec![old])), [listed[5]]);
    assert_eq!(state.garbage(&listed, swapped, &task(vec![])), [listed[0], listed[5]]);
    assert_eq!(state.forgettable(swapped, &[]), []);
    assert_eq!(state.forgettable(swapped, &listed), [listed[0]]);

    subject.deploy();
    let garbage = subject.state.garbage(&listed, swapped, &[]);
    assert_eq!(garbage, [listed[0], listed[2], listed[4], listed[5]]);
}

#[test]
fn an_inline_run_leaves_no_record_once_it_is_merged() {
    let mut subject = Subject::running();
    let inline = noetl_pb::Run { inline: "its bytes".into(), ..run(subject.generation, 1) };
    let inputs = vec![run_id(&inline)];
    subject.commit(BarrierReport { runs: vec![inline], ..Default::default() });
    assert_eq!(subject.state.live_runs().count(), 0);
    subject.must(Op::Swap(Swap { pipeline: PIPELINE, inputs, outputs: vec![run(501, 1)] }));
    assert_eq!((subject.state.live_runs().count(), subject.state.retired.len()), (1, 0));
}

#[test]
fn commands_follow_their_execution_and_history_is_bounded() {
    let mut subject = Subject::running();
    subject.deploy();
    subject.drive(DriveRequest {
        end: Some(drive_request::End::Completed(true)),
        ..Default::default()
    });
    let history = &subject.state.history;
    let commands =
        history.commands.values().map(|c| format!("{} {} {}", c.step, c.vnodes, c.status));
    assert_eq!(commands.collect::<Vec<_>>(), ["in 0-1,3 completed", "out 0-1,3 completed"]);
    let events: Vec<_> = history.events.values().map(|event| event.r#type.as_str()).collect();
    let [issued, completed] = ["command.issued", "command.completed"];
    assert_eq!(
        events,
        ["execution.started", issued, issued, completed, completed, "execution.completed"]
    );

    for _ in 0..300 {
        subject.submit(SubmitRequest { fresh: true, ..Default::default() });
        subject
            .commit(BarrierReport { errors: vec![RowError::default(); 20], ..Default::default() });
    }
    assert_eq!((subject.state.executions.len(), subject.state.history.errors.len()), (200, 5000));
    assert!(subject.state.executions.contains_key(&1), "a replay needs the pipeline's last one");
}

#[test]
fn an_image_that_is_damaged_or_newer_is_refused() {
    let state = Subject::running().state;
    let mut image = state.to_image();
    assert_eq!(State::from_image(&image).unwrap(), state);
    image[20] ^= 1;
    assert!(State::from_image(&image).unwrap_err().message().contains("damaged"));
    image[1] = 9;
    assert!(State::from_image(&image).unwrap_err().message().contains("format version 9"));
}
