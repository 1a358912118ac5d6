//! What each worker is sent of the committed view.

use futures::{StreamExt, stream::BoxStream};

use super::{worker::FakeWorker, *};

type Deltas = BoxStream<'static, noetl_core::Result<ViewDelta>>;

async fn next(deltas: &mut Deltas) -> ViewDelta {
    tokio::time::timeout(LIMIT, deltas.next()).await.unwrap().unwrap().unwrap()
}

#[tokio::test]
async fn a_worker_gets_the_commits_of_other_workers_pipelines_only_when_it_asks() {
    let dir = TempDir::new().unwrap();
    let single = Single::open(dir, |options| options.settings.pipeline_parallelism = Some(1)).await;
    let client = &single.client;
    let _workers = (FakeWorker::join(client, "a").await, FakeWorker::join(client, "b").await);
    start_execution(client).await;
    let commit = async || {
        let revision = client.flush(FlushRequest {}).await.unwrap().revision;
        (revision, single.progress("now", |_| true).await.epoch)
    };
    let epoch_in =
        |delta: &ViewDelta| Some(delta.progress.get(&PIPELINE)?.progress.as_ref()?.epoch);
    commit().await;
    let open =
        |name: &str| client.watch_view_deltas(WatchViewDeltasRequest { worker: name.into() });
    let (mut own, mut other) = (open("a").await.unwrap(), open("b").await.unwrap());
    let (first, whole) = (next(&mut own).await, next(&mut other).await);
    assert!(!first.partial && whole.partial && epoch_in(&whole).is_some());

    let mut last = (0, 0);
    for _ in 0..3 {
        last = commit().await;
        while epoch_in(&next(&mut own).await) != Some(last.1) {}
    }
    client.catch_up(CatchUpRequest { worker: "b".into(), everything: false }).await.unwrap();
    let caught_up = next(&mut other).await;
    assert_eq!((caught_up.since, epoch_in(&caught_up)), (Some(whole.revision), Some(last.1)));
    assert!(caught_up.complete_revision >= last.0 && caught_up.partial);

    client.catch_up(CatchUpRequest { worker: "b".into(), everything: true }).await.unwrap();
    assert!(!next(&mut other).await.partial);
    let (_, epoch) = commit().await;
    while epoch_in(&next(&mut other).await) != Some(epoch) {}
}
