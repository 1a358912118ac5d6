use std::{
    path::PathBuf,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use futures::FutureExt;
use noetl_core::{ErrorKind, KB, MB, RecoverMode};
use rand::{Rng, SeedableRng, rngs::StdRng};
use tempfile::TempDir;

use super::*;

const VALUE_BYTES: u64 = 32 * KB;

fn settings(capacity_mb: u64) -> Settings {
    Settings {
        data_cache_capacity_mb: capacity_mb,
        cache_insert_rate_mb: 0,
        ..Settings::for_dir("unused")
    }
}

fn open(capacity_mb: u64) -> (TempDir, DiskCache) {
    let dir = tempfile::tempdir().unwrap();
    let cache = DiskCache::open(dir.path(), &settings(capacity_mb)).unwrap();
    (dir, cache)
}

fn value(id: u64) -> Bytes {
    id.to_le_bytes().repeat(VALUE_BYTES as usize / 8).into()
}

/// Reads an entry as the engine does, and says whether it was cached.
async fn read(cache: &DiskCache, id: u64) -> bool {
    let found = cache.get(Pool::Data, &id.to_be_bytes()).await;
    match &found {
        Some(found) => assert!(*found == value(id), "entry {id} has the wrong bytes"),
        None => cache.insert(Pool::Data, &id.to_be_bytes(), value(id)).await,
    }
    found.is_some()
}

async fn count_hits(cache: &DiskCache, ids: std::ops::Range<u64>) -> u64 {
    let mut hits = 0;
    for id in ids {
        hits += u64::from(read(cache, id).await);
    }
    cache.persist().await;
    hits
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn bytes_on_disk(dir: &Path) -> u64 {
    files(dir).iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum()
}

async fn pin(cache: &DiskCache, name: &str, bytes: u64) -> Result<()> {
    cache.spill().create(name).finish(vec![7; bytes as usize].into(), name.to_owned()).await
}

#[tokio::test]
async fn quiet_starts_warm_and_none_starts_cold_but_keeps_the_spill() {
    let (dir, cache) = open(8);
    assert_eq!(count_hits(&cache, 0..100).await, 0);
    cache.remove(Pool::Data, &0u64.to_be_bytes());
    cache.offer(Pool::Meta, b"small", "record".into());
    pin(&cache, "only-copy", KB).await.unwrap();
    drop(cache);

    let cache = DiskCache::open(dir.path(), &settings(8)).unwrap();
    assert_eq!(count_hits(&cache, 0..100).await, 99);
    drop(cache);

    let cold = Settings { data_cache_recover_mode: Some(RecoverMode::None), ..settings(8) };
    let cache = DiskCache::open(dir.path(), &cold).unwrap();
    assert_eq!(count_hits(&cache, 0..100).await, 0);
    assert_eq!(cache.get(Pool::Meta, b"small").await.unwrap(), "record");
    assert_eq!(cache.spill().names(), ["only-copy"]);
}

#[tokio::test]
async fn the_files_on_disk_stay_within_the_headroom() {
    for capacity_mb in [1, 4] {
        let (dir, cache) = open(capacity_mb);
        let done = Arc::new(AtomicBool::new(false));
        let watcher = std::thread::spawn({
            let (done, dir) = (done.clone(), dir.path().to_owned());
            move || {
                let mut peak = 0;
                while !done.load(SeqCst) {
                    peak = peak.max(bytes_on_disk(&dir));
                    std::thread::sleep(Duration::from_millis(1));
                }
                peak
            }
        });
        let mut random = StdRng::seed_from_u64(capacity_mb);
        let held = capacity_mb * MB / VALUE_BYTES;
        for round in 0..6 * held {
            read(&cache, random.random_range(0..3 * held)).await;
            if round % 7 == 0 {
                cache.remove(Pool::Data, &random.random_range(0..3 * held).to_be_bytes());
                cache.persist().await;
            }
            if round == 4 * held {
                pin(&cache, "pinned", capacity_mb * MB / 3).await.unwrap();
            }
        }
        cache.persist().await;
        done.store(true, SeqCst);
        let (peak, stats) = (watcher.join().unwrap(), cache.stats().remove(1));
        assert!(peak <= capacity_mb * MB * 5 / 4, "{peak} bytes in a pool of {capacity_mb} MB");
        assert!(stats.evictions > 0 && stats.live_bytes > stats.capacity_bytes / 2, "{stats:?}");
    }
}

#[tokio::test]
async fn a_scan_leaves_the_working_set_cached() {
    let (_dir, cache) = open(4);
    count_hits(&cache, 0..100).await;
    let working_set = || (0..100).step_by(2);
    for id in working_set() {
        assert!(read(&cache, id).await);
    }
    assert_eq!(count_hits(&cache, 1000..1400).await, 0);
    for id in working_set() {
        assert!(read(&cache, id).await, "the scan evicted {id}");
    }
}

#[tokio::test]
async fn concurrent_misses_make_one_fetch_and_a_failure_is_not_kept() {
    let (_dir, cache) = open(4);
    let failing = async { Err(Error::unavailable("down")) };
    assert!(cache.get_or_fetch(Pool::Data, b"key", failing).await.is_err());
    let fetches = AtomicU64::new(0);
    let readers = (0..20).map(|_| {
        cache.get_or_fetch(Pool::Data, b"key", async {
            fetches.fetch_add(1, SeqCst);
            tokio::task::yield_now().await;
            Ok(value(1))
        })
    });
    let values = futures::future::try_join_all(readers).await.unwrap();
    assert!(values.iter().all(|found| *found == value(1)));
    assert_eq!(fetches.load(SeqCst), 1);
}

#[tokio::test]
async fn a_queued_value_is_read_without_waiting() {
    let (_dir, cache) = open(4);
    cache.offer(Pool::Data, b"written", value(1));
    cache.persist().await;
    let stalled = cache.0.data.state().database.write();
    cache.offer(Pool::Data, b"queued", value(2));
    let keys = vec![b"absent".to_vec(), b"queued".to_vec()];
    let found = cache.get_many(Pool::Data, keys).now_or_never();
    drop(stalled);
    assert!(found == Some(vec![None, Some(value(2))]));
}

#[tokio::test]
async fn forgetting_a_prefix_drops_written_and_queued_keys_and_spares_their_neighbours() {
    let (_dir, cache) = open(4);
    let pools = [Pool::Meta, Pool::Data];
    let offer = |keys: [&'static str; 3]| {
        for pool in pools {
            keys.into_iter().for_each(|key| cache.offer(pool, key.as_bytes(), key.into()));
        }
    };
    offer(["a", "ab", "ac"]);
    cache.persist().await;
    let stalled = [&cache.0.meta, &cache.0.data].map(|pool| pool.state().database.write());
    offer(["aa", "ab1", "b"]);
    cache.forget_prefix(b"ab");
    drop(stalled);
    cache.persist().await;
    for pool in pools {
        let keys = ["a", "aa", "ab", "ab1", "ac", "b"].map(Vec::from);
        let found: Vec<_> = cache.get_many(pool, keys.into()).await.into_iter().flatten().collect();
        assert_eq!(found, ["a", "aa", "ac", "b"]);
    }
}

#[tokio::test]
async fn damage_to_any_file_costs_only_misses() {
    let (dir, cache) = open(8);
    count_hits(&cache, 0..40).await;
    drop(cache);
    let flip = |bytes: &mut Vec<u8>| bytes.iter_mut().step_by(1000).for_each(|byte| *byte ^= 1);
    let cut = |bytes: &mut Vec<u8>| bytes.truncate(bytes.len() / 2);
    for suffix in [".blob", ".sst", "CURRENT", ""] {
        for damage in [flip, cut] {
            for path in files(dir.path()).iter().filter(|p| p.to_string_lossy().ends_with(suffix)) {
                let mut bytes = fs::read(path).unwrap();
                damage(&mut bytes);
                fs::write(path, bytes).unwrap();
            }
            let cache = DiskCache::open(dir.path(), &settings(8)).unwrap();
            assert!(count_hits(&cache, 0..40).await < 40, "damage to `{suffix}` went unseen");
            assert_eq!(count_hits(&cache, 0..40).await, 40, "after damage to `{suffix}`");
        }
    }
}

#[tokio::test]
async fn a_cache_that_is_deleted_while_open_fills_again() {
    let (dir, cache) = open(8);
    count_hits(&cache, 0..20).await;
    fs::remove_dir_all(dir.path()).unwrap();
    pin(&cache, "after", KB).await.unwrap();
    count_hits(&cache, 0..40).await;
    let healing = async {
        while count_hits(&cache, 0..40).await < 40 {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), healing).await.unwrap();
    assert!(bytes_on_disk(dir.path()) > 40 * VALUE_BYTES);
}

#[tokio::test]
async fn compaction_returns_the_space_of_removed_entries() {
    let (dir, cache) = open(8);
    count_hits(&cache, 0..100).await;
    (10..100u64).for_each(|id| cache.remove(Pool::Data, &id.to_be_bytes()));
    cache.persist().await;
    assert!(cache.stats()[1].tombstones > 0);
    cache.compact(Pool::Data).await;
    let stats = cache.stats().remove(1);
    assert_eq!((stats.entries, stats.tombstones, stats.evictions), (10, 0, 0));
    assert!(bytes_on_disk(dir.path()) < 15 * VALUE_BYTES);
    assert_eq!(count_hits(&cache, 0..10).await, 10);
}

#[tokio::test]
async fn a_pool_full_of_pinned_data_makes_writers_wait_and_then_fail() {
    let (_dir, cache) = open(1);
    pin(&cache, "first", 512 * KB).await.unwrap();
    pin(&cache, "second", 512 * KB).await.unwrap();
    tokio::time::pause();
    let refused = pin(&cache, "third", KB).await.unwrap_err();
    tokio::time::resume();
    assert_eq!(refused.kind(), ErrorKind::Unavailable);
    assert!(refused.message().contains("1024 KB of its 1 MB await upload"), "{refused}");

    let (waited, _) = tokio::join!(pin(&cache, "third", KB), cache.spill().release("first"));
    waited.unwrap();
    assert_eq!(cache.stats()[1].spill_backlog_bytes, 516 * KB);
}

#[test]
fn two_workers_cannot_share_a_folder() {
    let (dir, _first) = open(1);
    let second = DiskCache::open(dir.path(), &settings(1));
    assert_eq!(second.err().map(|error| error.kind()), Some(ErrorKind::Conflict));
}
