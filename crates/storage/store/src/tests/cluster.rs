//! Several workers on one registry.

use futures::future::try_join_all;
use noetl_core::Result;
use noetl_pb::{LookupRequest, LookupResponse, TransactRequest, TransactResponse};

use super::*;

#[tokio::test]
async fn any_worker_resolves_a_result_that_only_one_holds() {
    noetl_testkit::needs!("libduckdb");
    let site = Site::new();
    // With a file where their folder should be, no upload can succeed.
    let obstacle = site.settings.object_dir().join("blobs");
    fs::write(&obstacle, "").unwrap();
    let (holder, reader) = (site.serving_worker("holder").await, site.worker("reader"));
    let mut stored = Vec::new();
    for (tier, size) in [
        (Tier::Memory, 0),
        (Tier::DuckDb, KB),
        (Tier::Kv, KB),
        (Tier::Disk, 2 * MB),
        (Tier::Disk, 17 * MB),
    ] {
        let envelope = holder.put(in_tier(tier), bytes(1, size)).await.unwrap();
        assert_holds(&reader, &envelope, &bytes(1, size)).await;
        stored.push(envelope);
    }
    fs::remove_file(obstacle).unwrap();
    assert_eq!(reader.end_execution(42).await.unwrap(), 5);
    holder.flush().await.unwrap();
    assert_eq!(holder.tiers.sweep_held(Duration::ZERO).await.unwrap(), 2);
    assert_eq!(site.objects_in("blobs").await, 0);
}

#[tokio::test]
async fn a_put_never_relies_on_another_workers_only_copy() {
    let (site, payload) = (Site::new(), bytes(1, MB));
    let obstacle = site.settings.object_dir().join("blobs");
    fs::write(&obstacle, "").unwrap();
    let (lost, survivor) = (site.worker("lost"), site.worker("survivor"));
    let first = lost.put(named("a"), payload.clone()).await.unwrap();
    lost.close().await;
    let stranded = survivor.get(&first.uri).await.unwrap_err();
    assert!(stranded.is_transient() && stranded.message().contains("`lost`"), "{stranded}");

    let second = survivor.put(named("b"), payload.clone()).await.unwrap();
    fs::remove_file(obstacle).unwrap();
    survivor.flush().await.unwrap();
    let cold = site.worker("cold");
    for envelope in [first, second] {
        assert_holds(&cold, &envelope, &payload).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_puts_and_deletes_of_equal_bytes_harm_no_ref() {
    let site = Site::new();
    let workers = [site.serving_worker("a").await, site.serving_worker("b").await];
    let racers = (0..6).map(|racer| {
        let (writer, reader) = (workers[racer % 2].clone(), workers[racer / 3].clone());
        tokio::spawn(async move {
            for round in 0..25 {
                let payload = bytes(round % 2, KB);
                let options = PutOptions { durable: round % 5 == 0, ..in_tier(Tier::Disk) };
                let envelope = writer.put(options, payload.clone()).await.unwrap();
                assert_holds(&reader, &envelope, &payload).await;
                assert!(reader.delete(&envelope.uri).await.unwrap());
            }
        })
    });
    try_join_all(racers).await.unwrap();
    try_join_all(workers.iter().map(ResultStore::flush)).await.unwrap();
    assert_eq!(site.objects_in("blobs").await, 0);
}

/// A registry that reports every worker as having left the cluster.
struct EvictingRegistry(Arc<LocalRegistry>);

#[async_trait::async_trait]
impl Registry for EvictingRegistry {
    async fn lookup(&self, request: LookupRequest) -> Result<LookupResponse> {
        self.0.lookup(request).await
    }

    async fn transact(&self, request: TransactRequest) -> Result<TransactResponse> {
        self.0.transact(request).await
    }

    async fn worker(&self, name: &str) -> Result<Peer> {
        Ok(Peer { gone: Box::pin(async {}), ..self.0.worker(name).await? })
    }
}

#[tokio::test]
async fn a_read_from_a_frozen_worker_ends_once_that_is_given_up() {
    let site = Site::new();
    let holder = site.worker("holder");
    let envelope = holder.put(in_tier(Tier::Memory), bytes(1, KB)).await.unwrap();
    let frozen = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = frozen.local_addr().unwrap().to_string();
    site.registry.add_worker("holder", &address, Security::private());
    let reader = site.worker_on(Arc::new(EvictingRegistry(site.registry.clone())), "reader");
    let error = reader.get(&envelope.uri).await.unwrap_err();
    assert!(error.is_transient() && error.message().contains("has left the cluster"), "{error}");
}
