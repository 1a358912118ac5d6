//! The store against real servers, with a registry in memory in place of meta.

mod cluster;
mod conformance;
mod faults;
mod interfaces;
mod lifecycle;
mod python;
mod rules;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures::TryStreamExt;
use noetl_cache::DiskCache;
use noetl_core::{Credential, ErrorKind, KB, MB, Secret, Settings};
use noetl_net::{Security, connect_nats};
use noetl_testkit::{BUCKET, Minio};
use object_store::ObjectStore;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use crate::*;

/// What the workers of one cluster share.
struct Site {
    settings: Settings,
    objects: Arc<dyn ObjectStore>,
    registry: Arc<LocalRegistry>,
    dir: TempDir,
}

impl Site {
    fn new() -> Self {
        Self::with(|_| {})
    }

    fn with(adjust: impl FnOnce(&mut Settings)) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut settings = Settings::for_dir(dir.path().join("data"));
        settings.duckdb_library = std::env::var_os("NOETL_DUCKDB_LIBRARY").map(PathBuf::from);
        adjust(&mut settings);
        let objects = noetl_objects::cloud(&settings).unwrap();
        Self { settings, objects, registry: Arc::default(), dir }
    }

    fn on(mut self, minio: &Minio) -> Self {
        let credential = Credential::parse("minio", &minio.credential()).unwrap();
        self.objects = noetl_objects::s3(&self.settings, BUCKET, Some(&credential)).unwrap().store;
        self
    }

    fn worker(&self, name: &str) -> ResultStore {
        self.worker_on(self.registry.clone(), name)
    }

    fn worker_on(&self, client: Arc<dyn Registry>, name: &str) -> ResultStore {
        ResultStore::on_registry(StoreOptions {
            settings: Arc::new(self.settings.clone()),
            cache: DiskCache::open(&self.settings.cache_dir().join(name), &self.settings).unwrap(),
            objects: self.objects.clone(),
            client,
            worker_name: name.to_owned(),
        })
    }

    /// A worker that the others can call.
    async fn serving_worker(&self, name: &str) -> ResultStore {
        let (store, security) = (self.worker(name), Security::private());
        let listener = security.bind("127.0.0.1:0").await.unwrap();
        self.registry.add_worker(
            name,
            &listener.local_addr().unwrap().to_string(),
            security.clone(),
        );
        let routes = tonic::service::Routes::new(store.grpc_service());
        tokio::spawn(noetl_net::serve_grpc(listener, routes, security, CancellationToken::new()));
        store
    }

    async fn objects_in(&self, folder: &str) -> usize {
        self.objects.list(Some(&folder.into())).try_collect::<Vec<_>>().await.unwrap().len()
    }

    fn cache_files(&self, suffix: &str) -> Vec<PathBuf> {
        let mut found = files(&self.settings.cache_dir());
        found.retain(|path| path.to_string_lossy().ends_with(suffix));
        found
    }
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn named(name: &str) -> PutOptions {
    PutOptions { execution: "42".to_owned(), name: name.to_owned(), ..Default::default() }
}

fn in_tier(tier: Tier) -> PutOptions {
    PutOptions { tier: Some(tier), ..named("fetch") }
}

/// Bytes of every value, different for each seed, with a period that no chunk size shares.
fn bytes(seed: u8, length: u64) -> Bytes {
    let period: Vec<u8> = (0..=255).chain([seed]).map(|byte| byte ^ seed).collect();
    Bytes::from(period.repeat(length as usize / period.len() + 1)).slice(..length as usize)
}

async fn assert_holds(store: &ResultStore, envelope: &Envelope, expected: &Bytes) {
    let found = store.get(&envelope.uri).await.unwrap();
    assert!(found == *expected, "{} has the wrong bytes", envelope.uri);
}

async fn is_gone(store: &ResultStore, envelope: &Envelope) -> bool {
    store.get(&envelope.uri).await.is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

async fn eventually(what: &str, condition: impl AsyncFn() -> bool) {
    let waiting = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    assert!(tokio::time::timeout(Duration::from_secs(120), waiting).await.is_ok(), "{what}");
}
