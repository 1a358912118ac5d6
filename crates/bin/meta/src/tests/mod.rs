//! Meta over gRPC, with workers that only answer barriers.

mod coordination;
mod copies;
mod damage;
mod group;
pub(crate) mod plans;
mod versions;
mod views;
mod worker;

use std::{path::Path, time::Duration};

use noetl_core::Settings;
use noetl_meta_client::Client;
use noetl_net::Security;
use noetl_pb::*;
use tempfile::TempDir;

use self::plans::{PIPELINE, PLAYBOOK, READ, playbook_pipeline};
use crate::{Meta, MetaOptions, state::State};

const LIMIT: Duration = Duration::from_secs(60);

/// With no tick to fall back on, a barrier that should come at once and does not fails the test.
fn settings(dir: &Path) -> Settings {
    Settings { barrier_interval_ms: 3_600_000, shard_count: 16, ..Settings::for_dir(dir) }
}

struct Single {
    meta: Meta,
    client: Client,
    dir: TempDir,
}

impl Single {
    async fn start() -> Self {
        Self::open(TempDir::new().unwrap(), |_| {}).await
    }

    async fn open(dir: TempDir, adjust: impl FnOnce(&mut MetaOptions)) -> Self {
        let security = Security::private();
        let mut options = MetaOptions::local(settings(dir.path()), security.clone());
        adjust(&mut options);
        let meta = Meta::start(options).await.unwrap();
        Self { client: Client::new(&[meta.address().to_string()], security), meta, dir }
    }

    async fn stop(self) -> TempDir {
        self.meta.shutdown().await;
        self.dir
    }

    async fn until<T>(&self, what: &str, answer: impl FnMut(&State) -> Option<T>) -> T {
        let found = tokio::time::timeout(LIMIT, self.meta.node.replica.until(answer)).await;
        found.unwrap_or_else(|_| panic!("gave up waiting until {what}"))
    }

    async fn progress(&self, what: &str, holds: impl Fn(&Progress) -> bool) -> Progress {
        self.until(what, |state| {
            Some(state.pipelines.get(&PIPELINE)?.progress.clone()).filter(&holds)
        })
        .await
    }
}

async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = tokio::time::Instant::now() + LIMIT;
    while !holds().await {
        assert!(tokio::time::Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

fn request() -> SubmitRequest {
    SubmitRequest { playbook: PLAYBOOK.into(), file_name: "p.yaml".into(), ..Default::default() }
}

/// Does what a driver does, up to starting the read.
async fn start_execution(client: &Client) -> DriverLease {
    let execution = client.submit(request()).await.unwrap().execution.unwrap();
    let granted = DriverLease { execution: execution.id, lease: execution.driver_lease };
    let lease = Some(granted);
    let stored = client.list_pipelines(ListPipelinesRequest {}).await.unwrap().pipelines;
    let revision = stored.iter().find(|p| p.id == PIPELINE).map_or(0, |p| p.revision);
    let put = vec![Pipeline { revision, ..playbook_pipeline() }];
    client.apply(ApplyRequest { put, drop: vec![], driver: lease }).await.unwrap();
    client
        .drive(DriveRequest { lease, start_reads: vec![READ], ..Default::default() })
        .await
        .unwrap();
    granted
}

async fn put(
    client: &Client,
    key: &str,
    value: &'static str,
) -> noetl_core::Result<TransactResponse> {
    client
        .transact(TransactRequest {
            put: [(key.into(), value.into())].into(),
            ..Default::default()
        })
        .await
}

async fn keys(client: &Client, prefix: &str) -> Vec<String> {
    let mut request = LookupRequest { key: prefix.into(), prefix: true, after: String::new() };
    let mut keys = Vec::new();
    loop {
        let page = client.lookup(request.clone()).await.unwrap();
        keys.extend(page.records.into_iter().map(|record| record.key));
        match keys.last().filter(|_| page.more) {
            Some(last) => request.after.clone_from(last),
            None => return keys,
        }
    }
}
