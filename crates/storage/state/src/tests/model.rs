//! Random writes, commits, merges and crashes, against a `BTreeMap`.

use std::collections::{BTreeMap, HashSet};

use noetl_codec::Rows;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{Pairs, TestPipeline, keeping, read_all};
use crate::{Cursor, PipelineState, WriteBatch};

const TABLES: [u64; 3] = [4, 5, 8];

type Model = BTreeMap<(u64, Vec<u8>), Vec<u8>>;

/// Random keys that repeat, are prefixes of one another, and share prefixes longer than an index
/// keeps.
fn key(random: &mut StdRng) -> Vec<u8> {
    let mut key = [0_u16, 1, 255, 256, u16::MAX][random.random_range(0..5)].to_be_bytes().to_vec();
    key.resize(2 + [0, 0, 5, 6, 13, 70][random.random_range(0..6)], 7);
    key.extend((0..random.random_range(0..4)).map(|_| [0, 1, 7, 255][random.random_range(0..4)]));
    key
}

fn write(pipeline: &TestPipeline, model: &mut Model, random: &mut StdRng) {
    let (table, mut batch) = (TABLES[random.random_range(0..3)], WriteBatch::default());
    for _ in 0..[1, 20, 1500][random.random_range(0..3)] {
        let key = key(random);
        if random.random_bool(0.3) {
            batch.delete(&key);
            model.remove(&(table, key));
        } else {
            let length =
                if random.random_bool(0.002) { 90_000 } else { random.random_range(0..300) };
            let value = vec![random.random(); length];
            batch.put(&key, &value);
            model.insert((table, key), value);
        }
    }
    pipeline.state.table(table).write(pipeline.epoch, batch);
}

fn expected(model: &Model, table: u64, wanted: impl Fn(&[u8]) -> bool) -> Pairs {
    let entries = model.iter().filter(|((of, key), _)| *of == table && wanted(key));
    entries.map(|((_, key), value)| (key.clone(), value.clone())).collect()
}

async fn check(pipeline: &TestPipeline, model: &Model, random: &mut StdRng, seed: u64) {
    let id = TABLES[random.random_range(0..3)];
    let table = pipeline.state.table(id);
    let keys: Rows = (0..100).map(|_| key(random)).collect();
    for (key, value) in keys.iter().zip(table.get_many(&keys).await.unwrap()) {
        let stored = model.get(&(id, key.to_vec())).map(Vec::as_slice);
        assert!(value.as_deref() == stored, "seed {seed}: {key:?}");
    }
    let (from, below, step) = (key(random), key(random), random.random_range(1..200));
    let mut cursors = [table.scan(&from, Some(&below)), table.scan_prefix(&from)];
    if random.random() {
        Cursor::start_all(&mut cursors).await.unwrap();
    }
    let [range, prefixed] = cursors;
    let range = read_all(range, step).await.unwrap();
    assert!(range == expected(model, id, |key| *from <= *key && *key < *below), "seed {seed}");
    let prefixed = read_all(prefixed, step).await.unwrap();
    assert!(prefixed == expected(model, id, |key| key.starts_with(&from)), "seed {seed}");
}

#[tokio::test]
async fn reads_match_a_map_through_commits_merges_and_crashes() {
    let mut inline_runs = 0;
    for seed in 0..8 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut pipeline = TestPipeline::new(None, &[]);
        let (mut model, mut committed) = (Model::new(), Model::new());
        let mut held = Vec::new();
        for _ in 0..80 {
            match random.random_range(0..12) {
                0..6 => write(&pipeline, &mut model, &mut random),
                6..9 => {
                    let runs = pipeline.state.upload_or_inline(pipeline.epoch).await.unwrap();
                    inline_runs += runs.iter().filter(|run| !run.inline.is_empty()).count();
                    assert!(runs.iter().all(|run| run.inline.len() <= 16 << 10), "seed {seed}");
                    pipeline.commit_runs(runs);
                    assert!(
                        pipeline.state.buffered_bytes() == 0 || !held.is_empty(),
                        "seed {seed}"
                    );
                    committed = model.clone();
                }
                9 if !pipeline.runs.is_empty() => {
                    let start = random.random_range(0..pipeline.runs.len());
                    let end = random.random_range(start..pipeline.runs.len()) + 1;
                    pipeline.merge(start..end, keeping(&[1, 2])).await;
                }
                10 => {
                    pipeline.state = PipelineState::new(pipeline.cold(None), 3, HashSet::new());
                    model = committed.clone();
                }
                _ => held
                    .push((pipeline.state.table(4).scan(&[], None), expected(&model, 4, |_| true))),
            }
            check(&pipeline, &model, &mut random, seed).await;
        }
        for (cursor, then) in held {
            assert!(read_all(cursor, 64).await.unwrap() == then, "seed {seed}: an old cursor");
        }
        pipeline.commit().await;
        assert_eq!(pipeline.state.buffered_bytes(), 0, "seed {seed}");
    }
    assert!(inline_runs > 8, "{inline_runs}");
}
