//! Runs as objects: large ones, damaged ones, and their copies in the disk cache.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use noetl_cache::{DiskCache, Pool};
use noetl_codec::Rows;
use noetl_core::{ErrorKind, MB, Settings};
use noetl_pb::{Merge, Run, Tree};
use object_store::{ObjectStoreExt, path::Path};
use rand::{RngCore, SeedableRng, rngs::StdRng};

use super::{Pairs, TestPipeline, keeping, read_all};
use crate::{Snapshot, StateStore, WriteBatch, parse_run_path, run::disk_key, run_path};

/// Ascending keys in vnode 0, shaped as a change log's are, with values that do not compress.
fn pairs(numbers: impl Iterator<Item = u64>, value_bytes: usize) -> Pairs {
    let pair = |number: u64| {
        let mut value = vec![0; value_bytes];
        let mut pattern = [0; 256];
        StdRng::seed_from_u64(number).fill_bytes(&mut pattern);
        value.chunks_mut(256).for_each(|chunk| chunk.copy_from_slice(&pattern[..chunk.len()]));
        ([&[0, 0][..], &number.to_be_bytes()].concat(), value)
    };
    numbers.map(pair).collect()
}

async fn pipeline_with(pairs: &Pairs) -> TestPipeline {
    let mut pipeline = TestPipeline::new(None, &[]);
    pipeline.put(4, pairs);
    pipeline.commit().await;
    pipeline
}

async fn scan(snapshot: &Snapshot, table: u64) -> noetl_core::Result<Pairs> {
    read_all(snapshot.table(table).scan(&[], None), 1000).await
}

fn path(run: &Run) -> Path {
    run_path(run.lease, run.sequence)
}

fn open_cache(dir: &tempfile::TempDir) -> DiskCache {
    DiskCache::open(dir.path(), &Settings::for_dir(dir.path())).unwrap()
}

fn misses(snapshot: &Snapshot) -> u64 {
    snapshot.store().read_stats()[0].cache_misses
}

#[tokio::test]
async fn an_idle_epoch_uploads_nothing() {
    let mut pipeline = TestPipeline::new(None, &[]);
    pipeline.state.table(4).write(1, WriteBatch::default());
    pipeline.commit().await;
    assert!(pipeline.runs.is_empty() && pipeline.state.table(4).is_empty());
}

#[tokio::test]
async fn a_large_epoch_is_several_runs_and_values_may_be_megabytes() {
    let mut written = pairs(0..80_000, 256);
    written.extend(pairs(80_000..80_002, 5 << 20));
    let mut pipeline = pipeline_with(&written).await;
    assert!(pipeline.runs.len() > 1);
    assert_eq!(pipeline.runs.iter().map(|run| run.tables[0].entries).sum::<u64>(), 80_002);
    let sampled: Vec<_> = written.iter().rev().step_by(97).collect();
    let keys: Rows = sampled.iter().map(|pair| &pair.0).collect();
    let found = pipeline.cold(None).table(4).get_many(&keys).await.unwrap();
    assert!(found.iter().zip(sampled).all(|(found, pair)| found.as_deref() == Some(&pair.1[..])));
    pipeline.merge(0..pipeline.runs.len(), keeping(&[1])).await;
    assert!(scan(&pipeline.cold(None), 4).await.unwrap() == written);
}

#[tokio::test]
async fn filters_spare_the_blocks_of_absent_keys() {
    let pipeline = pipeline_with(&pairs((0..20_000).map(|number| number * 2), 256)).await;
    let absent: Rows = pairs((0..400).map(|n| n * 100 + 1), 0).iter().map(|pair| &pair.0).collect();
    let snapshot = pipeline.cold(None);
    assert!(snapshot.table(4).get_many(&absent).await.unwrap().iter().all(Option::is_none));
    // The run has over 300 blocks, an index and six directories.
    assert!(misses(&snapshot) < 15, "{} parts were read", misses(&snapshot));
}

#[tokio::test]
async fn a_merge_drops_dead_tables_read_logs_and_bottom_tombstones() {
    let mut pipeline = TestPipeline::new(None, &[]);
    [4, 6, 8, 9, 12].into_iter().for_each(|table| pipeline.put(table, &pairs(1..10, 8)));
    pipeline.commit().await;
    let mut deletes = WriteBatch::default();
    pairs(1..8, 0).iter().for_each(|pair| deletes.delete(&pair.0));
    pipeline.state.table(4).write(pipeline.epoch, deletes);
    pipeline.commit().await;
    let (trimmed_logs, trimmed_relation_logs) = ([(2, 6)].into(), [(1, 4)].into());
    pipeline.merge(0..2, Merge { trimmed_logs, trimmed_relation_logs, ..keeping(&[1, 2]) }).await;
    let left: Vec<_> = pipeline.runs[0].tables.iter().map(|t| (t.table, t.entries)).collect();
    assert_eq!(left, [(4, 2), (6, 5), (8, 3), (9, 9)]);
    assert_eq!(scan(&pipeline.cold(None), 8).await.unwrap(), pairs(7..10, 8));
    pipeline.merge(0..1, keeping(&[])).await;
    assert!(pipeline.runs.is_empty());
}

#[tokio::test]
async fn any_damaged_byte_is_reported_with_the_object() {
    let pipeline = pipeline_with(&pairs(0..5, 8)).await;
    let path = path(&pipeline.runs[0]);
    let good = pipeline.objects.get(&path).await.unwrap().bytes().await.unwrap();
    let flipped = (0..good.len()).map(|at| {
        let mut bad = good.to_vec();
        bad[at] ^= 0x10;
        bad
    });
    for bad in flipped.chain([good[..good.len() - 1].to_vec()]) {
        pipeline.objects.put(&path, bad.into()).await.unwrap();
        let error = scan(&pipeline.cold(None), 4).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Corrupt);
        assert!(error.message().contains(path.as_ref()), "{error}");
    }
    pipeline.objects.delete(&path).await.unwrap();
    assert_eq!(scan(&pipeline.cold(None), 4).await.unwrap_err().kind(), ErrorKind::Corrupt);
}

#[tokio::test]
async fn an_unknown_version_is_refused_by_readers_and_merges() {
    let pipeline = pipeline_with(&pairs(0..5, 8)).await;
    let path = path(&pipeline.runs[0]);
    let mut bytes = pipeline.objects.get(&path).await.unwrap().bytes().await.unwrap().to_vec();
    let version = bytes.len() - 8;
    assert_eq!(&bytes[version..], b"\x01\0\0\0NRUN");
    bytes[version] = 3;
    pipeline.objects.put(&path, bytes.into()).await.unwrap();
    let merge = Merge { inputs: pipeline.runs.clone(), ..keeping(&[1]) };
    let compactor = StateStore::new(pipeline.objects.clone(), None, MB);
    let merged = compactor.merge(9, &merge, &Default::default(), 1).await;
    for error in [scan(&pipeline.cold(None), 4).await.unwrap_err(), merged.unwrap_err()] {
        assert!(error.message().contains("format version 3"), "{error}");
    }
}

#[tokio::test]
async fn replaced_runs_leave_both_caches() {
    let dir = tempfile::tempdir().unwrap();
    let disk = open_cache(&dir);
    disk.insert(Pool::Data, b"a result", Bytes::from_static(b"stays")).await;
    let mut pipeline = TestPipeline::new(Some(disk.clone()), &[]);
    pipeline.put(4, &pairs(0..5, 8));
    pipeline.commit().await;
    scan(&pipeline.snapshot_in(&pipeline.store), 4).await.unwrap();
    disk.persist().await;
    let entries = || disk.stats().iter().map(|pool| pool.entries).sum::<u64>();
    assert!(pipeline.store.memory_bytes() > 0 && entries() > 1);
    pipeline.merge(0..1, keeping(&[1])).await;
    assert_eq!((pipeline.store.memory_bytes(), entries()), (0, 1));
    disk.close().await;
}

#[tokio::test]
async fn a_cursor_holds_its_snapshots_pin() {
    let pipeline = pipeline_with(&pairs(0..5, 8)).await;
    let pin = Arc::new(());
    pipeline
        .state
        .advance(pipeline.store.snapshot(1, Tree { runs: pipeline.runs.clone() }, pin.clone()), 1);
    let cursor = pipeline.state.table(4).scan(&[], None);
    pipeline.state.advance(pipeline.snapshot_in(&pipeline.store), 1);
    assert_eq!(Arc::strong_count(&pin), 2);
    drop(cursor);
    assert_eq!(Arc::strong_count(&pin), 1);
}

#[tokio::test]
async fn uploads_and_refills_reach_the_disk_cache_unless_the_table_is_uncached() {
    let dir = tempfile::tempdir().unwrap();
    let disk = open_cache(&dir);
    let mut pipeline = TestPipeline::new(Some(disk.clone()), &[8]);
    let written = pairs(0..1000, 256);
    [4, 8].into_iter().for_each(|table| pipeline.put(table, &written));
    pipeline.commit().await;
    for refilled in [false, true] {
        if refilled {
            pipeline.merge(0..1, keeping(&[1, 2])).await;
            let pool_misses = || disk.stats().iter().map(|pool| pool.misses).sum::<u64>();
            let before = pool_misses();
            pipeline.store.refill(1, &pipeline.runs).await.unwrap();
            assert_eq!(pool_misses(), before, "a refill is not a miss");
        }
        disk.persist().await;
        let snapshot = pipeline.cold(Some(disk.clone()));
        assert!(scan(&snapshot, 4).await.unwrap() == written);
        assert_eq!(misses(&snapshot), 0);
        assert!(scan(&snapshot, 8).await.unwrap() == written);
        assert!(misses(&snapshot) >= 16);
    }
    disk.close().await;
}

#[tokio::test]
async fn a_damaged_cached_copy_is_replaced_from_the_object_store() {
    let dir = tempfile::tempdir().unwrap();
    let disk = open_cache(&dir);
    let written = pairs(0..1000, 256);
    let pipeline = pipeline_with(&written).await;
    let (block, index) = (
        disk_key(&pipeline.runs[0], 0),
        disk_key(&pipeline.runs[0], pipeline.runs[0].index_offset),
    );
    disk.insert(Pool::Data, &block, Bytes::from_static(b"not a block at all")).await;
    disk.insert(Pool::Meta, &index, Bytes::from_static(b"cut")).await;
    assert!(scan(&pipeline.cold(Some(disk.clone())), 4).await.unwrap() == written);
    let replaced = async {
        while disk.get(Pool::Data, &block).await.is_none_or(|copy| copy.len() < 1000) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), replaced).await.unwrap();
    disk.close().await;
}

#[test]
fn only_exact_run_names_are_runs() {
    let id = |name: &str| parse_run_path(&Path::from(name)).map(|id| (id.lease, id.sequence));
    assert_eq!(id("state/3-14.run"), Some((3, 14)));
    for other in ["state/03-14.run", "state/old/3-14.run", "state/3-14.run.bak", "state/notes"] {
        assert_eq!(id(other), None);
    }
}
