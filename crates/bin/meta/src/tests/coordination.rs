//! Barriers, deployments, executions and compaction on a meta of one.

use std::fs;

use futures::StreamExt;
use noetl_core::ErrorKind;
use noetl_pb::{compaction_task::Work, drive_request::End, *};

use super::{
    plans::*,
    worker::{FakeWorker, complete},
    *,
};
use crate::state::run_id;

/// A meta with one worker, whose execution has read everything.
async fn settled() -> (Single, FakeWorker, DriverLease) {
    let single = Single::start().await;
    let worker = FakeWorker::join(&single.client, "a").await;
    let lease = start_execution(&single.client).await;
    single.progress("the read settles", |progress| progress.settled_epoch > 0).await;
    (single, worker, lease)
}

fn failing(message: &str, transient: bool) -> Option<BarrierReport> {
    let failure = Failure { message: message.into(), step: "in".into(), transient, invalid: false };
    Some(BarrierReport { failure: Some(failure), ..Default::default() })
}

async fn flush(single: &Single) {
    single.client.flush(FlushRequest {}).await.unwrap();
}

#[tokio::test]
async fn an_execution_runs_to_its_end_without_a_tick() {
    let single = Single::start().await;
    let worker = FakeWorker::join(&single.client, "a").await;
    let mut slices = 0..3;
    worker.script(move |_, barrier| {
        let slice = !barrier.reads.is_empty() && slices.next().is_some();
        let busy =
            BarrierReport { busy_nodes: vec![READ], rows: [(READ, 10)].into(), ..complete() };
        Some(if slice { busy } else { complete() })
    });
    let lease = start_execution(&single.client).await;
    let updates = single.client.watch(ExecutionRequest { id: lease.execution }).await.unwrap();
    single.progress("the read settles", |progress| progress.settled_epoch > 0).await;
    let end =
        DriveRequest { lease: Some(lease), end: Some(End::Completed(true)), ..Default::default() };
    single.client.drive(end).await.unwrap();

    let last = updates.collect::<Vec<_>>().await.pop().unwrap().unwrap();
    assert_eq!((last.status(), last.steps[0].rows_out), (ExecutionStatus::Completed, 30));
    eventually("the read is withdrawn", async || worker.last_barrier().reads.is_empty()).await;
    assert!(worker.calls.lock().barriers.is_sorted_by(|a, b| a.epoch < b.epoch));
}

#[tokio::test]
async fn an_idle_barrier_is_committed_only_on_request() {
    let dir = TempDir::new().unwrap();
    let single = Single::open(dir, |options| options.settings.barrier_interval_ms = 5).await;
    let worker = FakeWorker::join(&single.client, "a").await;
    start_execution(&single.client).await;
    let epoch =
        single.progress("the read settles", |progress| progress.settled_epoch > 0).await.epoch;
    eventually("ten ticks pass", async || worker.last_barrier().epoch > epoch + 10).await;
    assert_eq!(single.progress("now", |_| true).await.epoch, epoch);
    single.client.request_barrier(RequestBarrierRequest { pipeline: PIPELINE }).await.unwrap();
    single.progress("it commits", |progress| progress.epoch > epoch).await;
}

#[tokio::test]
async fn a_new_worker_gets_its_share_after_a_last_barrier_and_hands_it_back() {
    let (single, a, _) = settled().await;
    let b = FakeWorker::join(&single.client, "b").await;
    let slots = |progress: &Progress| progress.placement.as_ref().map_or(0, |p| p.slots.len());
    let shared = single.progress("both run it", |progress| slots(progress) == 4).await;
    let last = a.calls.lock().barriers.iter().find(|barrier| barrier.last).unwrap().epoch;
    assert!(shared.epoch >= last);
    assert_eq!(shared.placement.unwrap().slots[0].worker, a.id, "the owner stays");

    flush(&single).await;
    single.client.leave(LeaveRequest { worker: b.id }).await.unwrap();
    assert!(b.last_barrier().last);
    let alone = single.progress("one runs it", |progress| slots(progress) == 2).await;
    assert!(alone.epoch >= b.last_barrier().epoch);
}

#[tokio::test]
async fn a_dead_workers_vnodes_and_execution_move_on() {
    let (single, a, lease) = settled().await;
    let b = FakeWorker::join(&single.client, "b").await;
    flush(&single).await;
    let dead = a.id;
    drop(a);
    flush(&single).await;
    let slots = single.progress("now", |_| true).await.placement.unwrap().slots;
    assert!(slots.iter().all(|slot| slot.worker == b.id));
    let execution = single.client.get(ExecutionRequest { id: lease.execution }).await.unwrap();
    assert_eq!((execution.status(), execution.driver_worker), (ExecutionStatus::Running, b.id));
    let late = single.client.heartbeat(HeartbeatRequest { worker: dead, ..Default::default() });
    assert_eq!(late.await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn a_worker_that_is_heard_but_cannot_be_reached_is_given_up_and_kept_out() {
    let (single, a, _) = settled().await;
    let b = FakeWorker::join(&single.client, "b").await;
    flush(&single).await;
    b.listening.cancel();
    single
        .until("it is given up", |state| (!state.workers.contains_key(&b.id)).then_some(()))
        .await;
    flush(&single).await;
    let slots = single.progress("now", |_| true).await.placement.unwrap().slots;
    assert!(slots.iter().all(|slot| slot.worker == a.id));

    let worker = WorkerInfo { id: 0, name: "b".into(), address: b.address.clone(), parallelism: 2 };
    let client = single.client.with_patience(Duration::from_secs(1));
    let refusal = client.register(RegisterRequest { worker: Some(worker) }).await.unwrap_err();
    assert!(refusal.message().contains("check its --advertise"), "{refusal}");
}

#[tokio::test]
async fn a_transient_failure_is_shown_and_retried_without_waiting_for_the_other_workers() {
    let (single, a, lease) = settled().await;
    let b = FakeWorker::join(&single.client, "b").await;
    flush(&single).await;
    a.script(|_, _| failing("connection refused", true));
    b.script(|_, _| None);
    single.client.request_barrier(RequestBarrierRequest { pipeline: PIPELINE }).await.unwrap();
    eventually("it is deployed thrice", async || b.calls.lock().deploys.len() >= 3).await;
    let status = single.client.status(StatusRequest {}).await.unwrap();
    assert_eq!(status.pipelines[0].throttled, "restarting: step `in`: connection refused");

    b.script(|_, _| Some(complete()));
    a.script(|_, _| Some(complete()));
    flush(&single).await;
    let execution = single.client.get(ExecutionRequest { id: lease.execution }).await.unwrap();
    assert_eq!(execution.status(), ExecutionStatus::Running);
}

#[tokio::test]
async fn a_failure_ends_the_execution_and_stops_the_pipeline_only_if_it_comes_again() {
    let (single, worker, lease) = settled().await;
    worker.script(|_, barrier| {
        if barrier.reads.is_empty() { Some(complete()) } else { failing("bad row", false) }
    });
    flush(&single).await;
    let execution = single.client.get(ExecutionRequest { id: lease.execution }).await.unwrap();
    assert_eq!(execution.status(), ExecutionStatus::Failed);
    assert_eq!(execution.failure.unwrap().message, "bad row");
    let progress = single.progress("now", |_| true).await;
    assert!(progress.failure.is_none() && progress.placement.is_some());

    worker.script(|_, _| failing("bad state", false));
    flush(&single).await;
    let progress = single.progress("now", |_| true).await;
    assert!(progress.failure.is_some() && progress.placement.is_none());

    worker.script(|_, _| Some(complete()));
    start_execution(&single.client).await;
    single.progress("the next execution settles", |progress| progress.settled_epoch > 0).await;
}

#[tokio::test]
async fn replacing_every_node_does_not_wait_for_a_barrier_that_is_stuck() {
    let (single, worker, _) = settled().await;
    let stored = single.client.list_pipelines(ListPipelinesRequest {}).await.unwrap().pipelines;
    let stuck = single.progress("now", |_| true).await.placement.unwrap().generation;
    worker.script(move |request, _| (request.generation != stuck).then(complete));
    let put = vec![Pipeline { steps: following_pipeline().steps, ..stored[0].clone() }];
    let apply = ApplyRequest { put, ..Default::default() };
    let revision = single.client.apply(apply.clone()).await.unwrap().revision;
    single
        .progress("the new plan commits", |progress| progress.pipeline_revision == revision)
        .await;
    assert_eq!(single.client.apply(apply).await.unwrap_err().kind(), ErrorKind::Conflict);
}

#[tokio::test]
async fn pause_returns_once_a_paused_barrier_has_committed() {
    let (single, worker, lease) = settled().await;
    let id = ExecutionRequest { id: lease.execution };
    let paused = single.client.pause(id).await.unwrap();
    assert!(worker.calls.lock().barriers.iter().any(|b| b.paused && b.epoch == paused.epoch));
    single.client.resume(id).await.unwrap();
    eventually("the sources go on", async || !worker.last_barrier().paused).await;
    single.client.cancel(id).await.unwrap();
    let refusal = single.client.resume(id).await.unwrap_err();
    assert_eq!(refusal.message(), "execution 1 has already ended: cancelled");
}

#[tokio::test]
async fn flush_waits_for_the_pipelines_downstream() {
    let (single, worker, _) = settled().await;
    single
        .client
        .apply(ApplyRequest { put: vec![following_pipeline()], ..Default::default() })
        .await
        .unwrap();
    flush(&single).await;
    let (mut written, mut slow) = (0, 0..5);
    worker.script(move |request, barrier| {
        let mut report = complete();
        if request.pipeline == PIPELINE {
            written = barrier.epoch;
            // A node that keeps no rows reports a change as growth by nothing.
            report.log_bytes.insert(LOG, 0);
        } else if slow.next().is_none() {
            report.followed.insert(LOG, written);
        }
        Some(report)
    });
    flush(&single).await;
    let log = single.progress("now", |_| true).await.logs[&LOG];
    assert!(log.written_epoch > 0 && log.read_epoch == log.written_epoch);
}

#[tokio::test]
async fn in_standby_an_unfinished_execution_waits_to_be_submitted_again() {
    let (single, worker, lease) = settled().await;
    let before = single.progress("now", |_| true).await;
    drop(worker);
    let single = Single::open(single.stop().await, |options| options.standby = true).await;
    let worker = FakeWorker::join(&single.client, "a").await;
    flush(&single).await;
    let mut views = single.client.watch_view(WatchViewRequest {}).await.unwrap();
    assert_eq!(views.next().await.unwrap().unwrap().executions, []);
    assert_eq!(worker.calls.lock().deploys, []);

    let answer = single.client.submit(request()).await.unwrap();
    assert!(answer.resumed && answer.execution.unwrap().id == lease.execution);
    single.progress("it goes on", |progress| progress.epoch > before.epoch).await;
    assert_eq!(worker.last_barrier().reads, before.reads);
}

#[tokio::test]
async fn a_merge_is_refilled_and_swapped_in_and_its_inputs_outlive_the_pins() {
    let (single, worker, _) = settled().await;
    let client = &single.client;
    worker.script(|request, barrier| {
        Some(BarrierReport { runs: vec![run(request.generation, barrier.epoch)], ..complete() })
    });
    for _ in 0..30 {
        flush(&single).await;
    }
    let task =
        client.lease_task(LeaseTaskRequest { compactor: "c".into() }).await.unwrap().task.unwrap();
    let Some(Work::Merge(merge)) = task.work else { panic!("no merge") };
    let output = run(task.lease, 1);
    let listed =
        FindGarbageRequest { listed: merge.inputs.iter().chain([&output]).map(run_id).collect() };
    assert_eq!(client.find_garbage(listed.clone()).await.unwrap().garbage, []);

    let finish =
        FinishTaskRequest { lease: task.lease, outputs: vec![output.clone()], failure: None };
    client.finish_task(finish.clone()).await.unwrap();
    assert_eq!(client.finish_task(finish).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert!(single.progress("now", |_| true).await.tree.unwrap().runs.contains(&output));
    assert_eq!(worker.calls.lock().refills, 1);
    assert_eq!(client.find_garbage(listed.clone()).await.unwrap().garbage, []);

    let revision = client.get_revision(GetRevisionRequest {}).await.unwrap().revision;
    worker.calls.lock().pinned_revision = revision;
    eventually("the inputs are garbage", async || {
        client.find_garbage(listed.clone()).await.unwrap().garbage.len() == merge.inputs.len()
    })
    .await;
}

#[tokio::test]
async fn bad_requests_are_refused_with_their_cause() {
    let single = Single::start().await;
    let broken = SubmitRequest {
        playbook: PLAYBOOK.replace("upstream: rows", "upstream: rows]"),
        ..request()
    };
    let error = single.client.submit(broken).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.message().contains("p.yaml:2"), "{error}");
    let error = put(&single.client, &"k".repeat(5000), "").await.unwrap_err();
    assert_eq!(error.message(), "a key has 5000 bytes, and the limit is 4096");
    assert_eq!(
        single.client.get(ExecutionRequest { id: 9 }).await.unwrap_err().kind(),
        ErrorKind::NotFound
    );

    let revision = put(&single.client, "k", "one").await.unwrap().revision;
    for (expected, applied) in [(0, false), (revision, true)] {
        let expect = [("k".into(), expected)].into();
        let delete = TransactRequest { expect, delete: vec!["k".into()], ..Default::default() };
        assert_eq!(single.client.transact(delete).await.unwrap().applied, applied);
        assert_eq!(keys(&single.client, "").await.is_empty(), applied);
    }
}

#[tokio::test]
async fn a_directory_that_is_in_use_or_newer_is_refused() {
    let refusal = async |dir: &TempDir| {
        let options = MetaOptions::local(settings(dir.path()), Security::private());
        Meta::start(options).await.err().unwrap().to_string()
    };
    let single = Single::start().await;
    assert!(refusal(&single.dir).await.contains("is in use by another NoETL process"));
    let dir = single.stop().await;
    let format = dir.path().join("meta/format.json");
    fs::write(&format, r#"{"format_version": 99}"#).unwrap();
    assert!(refusal(&dir).await.contains("format version 99"));
    assert_eq!(fs::read_to_string(format).unwrap(), r#"{"format_version": 99}"#);
}

#[tokio::test]
async fn a_dropped_pipeline_leaves_no_metric_behind() {
    let single = Single::start().await;
    let put = vec![Pipeline { name: "short_lived".into(), ..playbook_pipeline() }];
    single.client.apply(ApplyRequest { put, ..Default::default() }).await.unwrap();
    let labels = crate::metrics::of_pipeline("short_lived");
    let is_shown = || crate::metrics::FAILURES.get(&labels).is_some();
    eventually("it is shown", async || is_shown()).await;
    single.client.apply(ApplyRequest { drop: vec![PIPELINE], ..Default::default() }).await.unwrap();
    eventually("it is not shown", async || !is_shown()).await;
    single.stop().await;
}
