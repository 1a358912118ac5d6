//! Outages and damage. The end-to-end tests add `kill -9` and a full disk.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures::{StreamExt, stream};
use noetl_core::{Error, RecoverMode, Result};
use noetl_pb::{LookupRequest, LookupResponse, TransactRequest, TransactResponse};

use super::*;

#[tokio::test]
async fn a_full_cache_refuses_clearly_in_an_outage_and_loses_nothing() {
    noetl_testkit::needs!("minio");
    let minio = Minio::start();
    let site = Site::with(|settings| settings.data_cache_capacity_mb = 1).on(&minio);
    let store = site.worker("w");
    minio.stop();
    let puts = (0..20).map(|seed| store.put(in_tier(Tier::Disk), bytes(seed, 256 * KB)));
    let outcomes = futures::future::join_all(puts).await;
    assert_eq!(outcomes.iter().flatten().count(), 4);
    for refused in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
        assert!(refused.message().starts_with("the disk cache is full"), "{refused}");
    }
    minio.restart();
    eventually("the uploads resume", async || store.flush().await.is_ok()).await;
    let cold = site.worker("cold");
    for (seed, outcome) in (0..).zip(&outcomes) {
        if let Ok(envelope) = outcome {
            assert_holds(&cold, envelope, &bytes(seed, 256 * KB)).await;
        }
    }
}

#[tokio::test]
async fn a_cold_restart_still_uploads_what_was_pinned() {
    let site = Site::with(|settings| settings.cache_recover_mode = RecoverMode::None);
    let obstacle = site.settings.object_dir().join("blobs");
    fs::write(&obstacle, "").unwrap();
    let store = site.worker("w");
    let envelope = store.put(named("n"), bytes(1, MB)).await.unwrap();
    assert!(store.put(PutOptions { durable: true, ..named("n") }, bytes(1, MB)).await.is_err());
    store.close().await;
    let spill = site.settings.cache_dir().join("w/v1/spill");
    fs::write(spill.join("a-write-that-never-finished"), "half").unwrap();
    fs::remove_file(obstacle).unwrap();

    site.worker("w").flush().await.unwrap();
    assert_eq!((files(&spill).len(), site.objects_in("blobs").await), (0, 1));
    assert_holds(&site.worker("cold"), &envelope, &bytes(1, MB)).await;
}

#[tokio::test]
async fn damaged_entries_heal_from_the_cloud_while_running_and_after_a_restart() {
    let site = Site::new();
    let mut store = site.worker("w");
    let mut stored = Vec::new();
    for seed in 0..2 {
        stored.push((store.put(named("n"), bytes(seed, MB)).await.unwrap(), bytes(seed, MB)));
        store.flush().await.unwrap();
        store.tiers.blobs.cache.persist().await;
    }
    for restart in [false, true] {
        let mut blobs = site.cache_files(".blob");
        blobs.retain(|path| path.parent().is_some_and(|pool| pool.ends_with("data")));
        blobs.sort();
        let [.., flipped, cut] = &blobs[..] else { panic!("{blobs:?}") };
        let mut content = fs::read(flipped).unwrap();
        content[5000] ^= 1;
        fs::write(flipped, content).unwrap();
        fs::File::options().write(true).open(cut).unwrap().set_len(5000).unwrap();
        if restart {
            store.close().await;
            store = site.worker("w");
        }
        let misses = async || store.stats().await.unwrap().pools[1].misses;
        for (envelope, payload) in stored.iter().chain(&stored) {
            assert_holds(&store, envelope, payload).await;
            store.tiers.blobs.cache.persist().await;
        }
        assert_eq!(misses().await, 2, "each is fetched once, and cached again");
    }
}

#[tokio::test]
async fn a_damaged_cloud_object_is_an_error_and_is_never_cached() {
    for size in [MB, 17 * MB] {
        let site = Site::new();
        let durable = PutOptions { durable: true, ..named("n") };
        let envelope = site.worker("w").put(durable, bytes(1, size)).await.unwrap();
        let (object, cold) = (files(&site.settings.object_dir()).remove(0), site.worker("cold"));
        fs::write(&object, bytes(2, size)).unwrap();
        assert_eq!(cold.get(&envelope.uri).await.unwrap_err().kind(), ErrorKind::Corrupt);
        fs::write(&object, bytes(1, size)).unwrap();
        assert_holds(&cold, &envelope, &bytes(1, size)).await;
    }
}

#[tokio::test]
async fn a_payload_larger_than_the_pool_streams_through_and_a_broken_one_leaves_nothing() {
    let site = Site::with(|settings| settings.data_cache_capacity_mb = 38);
    let store = site.worker("w");
    let chunks = |count| stream::iter(0..count).map(|seed| Ok(bytes(seed, MB)));
    for count in [18, 40] {
        let broken = chunks(count).chain(stream::iter([Err(Error::failed("cut"))]));
        assert_eq!(store.put_stream(named("n"), broken.boxed()).await, Err(Error::failed("cut")));
        assert_eq!(files(site.dir.path()), site.cache_files("lock"));
    }
    let envelope = store.put_stream(named("n"), chunks(40).boxed()).await.unwrap();
    let whole: Vec<_> =
        chunks(40).try_collect::<Vec<_>>().await.map_err(|e: Error| e).unwrap().concat();
    assert_holds(&store, &envelope, &whole.into()).await;
    assert_eq!(store.stats().await.unwrap().pools[1].disk_bytes, 0);
}

/// A registry whose lookups can be made to fail.
struct Flaky {
    registry: Arc<LocalRegistry>,
    is_down: AtomicBool,
}

#[async_trait::async_trait]
impl Registry for Flaky {
    async fn lookup(&self, request: LookupRequest) -> Result<LookupResponse> {
        if self.is_down.load(SeqCst) {
            return Err(Error::unavailable("meta is down"));
        }
        self.registry.lookup(request).await
    }

    async fn transact(&self, request: TransactRequest) -> Result<TransactResponse> {
        self.registry.transact(request).await
    }

    async fn worker(&self, name: &str) -> Result<Peer> {
        self.registry.worker(name).await
    }
}

#[tokio::test]
async fn the_meta_pool_resolves_refs_only_while_meta_is_down() {
    let (site, payload) = (Site::new(), bytes(1, KB));
    let meta = Arc::new(Flaky { registry: site.registry.clone(), is_down: false.into() });
    let store = ResultStore::on_registry(StoreOptions {
        settings: Arc::new(site.settings.clone()),
        cache: DiskCache::open(&site.settings.cache_dir().join("w"), &site.settings).unwrap(),
        objects: site.objects.clone(),
        client: meta.clone(),
        worker_name: "w".to_owned(),
    });
    let other = site.worker("other");
    let put = async |store: &ResultStore| {
        store.put(in_tier(Tier::EventLog), payload.clone()).await.unwrap()
    };
    let (written, read) = (put(&store).await, put(&other).await);
    let (deleted_here, deleted_there) = (put(&store).await, put(&store).await);
    assert_holds(&store, &read, &payload).await;
    store.delete(&deleted_here.uri).await.unwrap();
    other.delete(&deleted_there.uri).await.unwrap();
    assert!(is_gone(&store, &deleted_there).await);

    meta.is_down.store(true, SeqCst);
    for envelope in [written, read] {
        assert_holds(&store, &envelope, &payload).await;
    }
    for envelope in [deleted_here, deleted_there] {
        assert!(store.get(&envelope.uri).await.unwrap_err().is_transient());
    }
}
