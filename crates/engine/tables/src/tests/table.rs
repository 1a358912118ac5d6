//! The Table node under each of its feeds.

use std::collections::BTreeMap;

use noetl_core::Result;
use noetl_pb::{Layout, Node, Table, node::Op, table::Feed};
use noetl_stream::{Change, Frontier};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::{Harness, READ, READING, SOURCE, bag, columns, layout, node};

fn pairs() -> Layout {
    layout(&["bigint", "text"], false)
}

fn mirror() -> Table {
    Table { layout: Some(pairs()), source_node: SOURCE, mirror: true, ..Table::default() }
}

async fn harness(table: Table) -> Harness {
    Harness::new(vec![node(1, Op::Table(table))]).await
}

impl Harness {
    /// Rows of `key value position`.
    async fn read(&mut self, rows: &[impl AsRef<str>]) -> Result<()> {
        self.send(Change::inserts(columns(&["bigint", "text", "bigint"], rows), rows.len())).await
    }

    async fn next_read(&mut self) {
        *self.barrier.reads.get_mut(&SOURCE).unwrap() += 1;
        self.barrier(READING).await.unwrap();
    }

    /// Makes it a table of `1 a` and `2 b`, at the start of its second read.
    async fn loaded(mut self) -> Self {
        self.read(&["1 a 0", "2 b 1"]).await.unwrap();
        self.settle().await;
        self.next_read().await;
        self.take();
        self
    }

    /// Sometimes commits, and then sometimes evicts, or restarts at another size.
    async fn disturb(&mut self, random: &mut StdRng) {
        if random.random_bool(0.5) {
            self.barrier(READING).await.unwrap();
            match random.random_range(0..5) {
                0 => self.actors.iter_mut().for_each(|chain| chain[0].evict()),
                1 => self.deploy(random.random_range(1..4)).await,
                _ => {}
            }
        }
    }
}

#[tokio::test]
async fn a_mirror_equals_its_last_read_however_that_arrives() {
    for seed in 0..12 {
        let mut random = StdRng::seed_from_u64(seed);
        let (mut harness, mut seen) = (harness(mirror()).await, Vec::new());
        harness.spills = seed % 3 == 0;
        for _ in 0..5 {
            let mut row = |_| (random.random_range(0..120), random.random_range(0..3));
            let source: Vec<(i64, i64)> = (0..100).map(&mut row).collect();
            let lines = source.iter().enumerate().map(|(at, (k, v))| format!("{k} {v} {at}"));
            let mut lines: Vec<_> = lines.collect();
            lines.shuffle(&mut random);
            for chunk in lines.chunks(17) {
                harness.read(chunk).await.unwrap();
                harness.disturb(&mut random).await;
            }
            harness.settle().await;
            let last: BTreeMap<_, _> = source.into_iter().collect();
            let expected = bag(last.iter().map(|(k, v)| (format!("({k}, {v})"), 1)));
            seen.extend(harness.take());
            assert_eq!(bag(seen.clone()), expected, "seed {seed}");
            assert_eq!(harness.stored(1, &pairs()).await, expected, "seed {seed}");
            harness.next_read().await;
        }
    }
}

#[tokio::test]
async fn writes_apply_in_order_and_retract_only_what_was_emitted() {
    for seed in 0..12 {
        let mut random = StdRng::seed_from_u64(seed);
        let plan = Table { layout: Some(pairs()), feed: Feed::Writes.into(), ..Table::default() };
        let (mut harness, mut model, mut seen) =
            (harness(plan).await, BTreeMap::new(), bag::<&str>([]));
        harness.spills = seed % 3 == 0;
        for _ in 0..40 {
            let mut write = |_| {
                let [key, value, op] = [12, 3, 2].map(|below| random.random_range(0..below));
                let _ = if op == 0 { model.insert(key, value) } else { model.remove(&key) };
                format!("{key} {value} {op}")
            };
            let rows: Vec<_> = (0..8).map(&mut write).collect();
            let types = ["bigint", "text", "smallint"];
            harness.send(Change::inserts(columns(&types, &rows), rows.len())).await.unwrap();
            harness.disturb(&mut random).await;
        }
        harness.settle().await;
        for (row, weight) in harness.take() {
            seen = bag(seen.into_iter().chain([(row, weight)]));
            assert!(seen.values().all(|count| *count == 1), "seed {seed}");
        }
        assert_eq!(seen, bag(model.iter().map(|(k, v)| (format!("({k}, {v})"), 1))), "seed {seed}");
        assert_eq!(harness.stored(1, &pairs()).await, seen, "seed {seed}");
    }
}

#[tokio::test]
async fn a_second_read_emits_only_differences_unless_it_touches() {
    let mut plain = harness(mirror()).await.loaded().await;
    let mut touching = harness(Table { touch: true, ..mirror() }).await.loaded().await;
    for harness in [&mut plain, &mut touching] {
        harness.read(&["1 x 0", "1 a 1", "2 c 2"]).await.unwrap();
        harness.settle().await;
    }
    let text = |harness: &mut Harness| {
        harness.take().iter().map(|(row, w)| format!("{w:+}{row}")).collect::<Vec<_>>()
    };
    assert_eq!(text(&mut plain), ["-1(2, b)", "+1(2, c)"]);
    assert_eq!(text(&mut touching), ["-1(1, a)", "+1(1, a)", "-1(2, b)", "+1(2, c)"]);
}

#[tokio::test]
async fn a_faulty_or_empty_read_deletes_nothing() {
    let empty = Frontier { any_rows: false, ..READ };
    let mut strict = harness(mirror()).await.loaded().await;
    assert!(strict.barrier(Frontier { faulty: true, ..READ }).await.unwrap());
    assert!(strict.barrier(empty).await.unwrap_err().message().contains("allow_empty"));
    assert_eq!(strict.take(), []);

    let mut allowing = harness(Table { allow_empty: true, ..mirror() }).await.loaded().await;
    allowing.barrier(empty).await.unwrap();
    assert_eq!(bag(allowing.take()), bag([("(1, a)", -1), ("(2, b)", -1)]));
    assert!(harness(mirror()).await.barrier(empty).await.unwrap());
}

#[tokio::test]
async fn a_null_key_is_a_row_error() {
    let error = harness(mirror()).await.read(&["1 a 0", "- b 1"]).await.unwrap_err();
    assert_eq!(error.message(), "primary key column `k` is NULL in row (NULL, b)");

    let lenient = Node { continue_on_error: true, ..node(1, Op::Table(mirror())) };
    let mut harness = Harness::new(vec![lenient]).await;
    harness.read(&["1 a 0", "- b 1"]).await.unwrap();
    assert_eq!(bag(harness.take()), bag([("(1, a)", 1)]));
    assert_eq!(harness.signals.take_report().errors[0].row, "(NULL, b)");
}

#[tokio::test]
async fn an_append_only_table_takes_repeats_but_no_changes() {
    let mut harness = harness(Table { append_only: true, ..mirror() }).await.loaded().await;
    harness.read(&["1 a 0"]).await.unwrap();
    let changed = harness.read(&["1 z 1"]).await.unwrap_err();
    assert!(changed.message().ends_with("(k)=(1) would be changed"), "{changed}");
    let deleted = harness.barrier(READ).await.unwrap_err();
    assert!(deleted.message().ends_with("(k)=(2) would be deleted"), "{deleted}");
}

#[tokio::test]
async fn cdc_keeps_unchanged_columns_moves_rows_and_truncates() {
    let layout = layout(&["bigint", "text", "text"], false);
    let mut harness =
        harness(Table { layout: Some(layout.clone()), feed: Feed::Cdc.into(), ..Table::default() })
            .await;
    let steps: &[(&[&str], &[&str])] = &[
        (&["1 a big - 0", "2 b huge - 0"], &["(1, a, big)", "(2, b, huge)"]),
        (&[r"1 x - \x04 0", "2 - - - 3", r"5 y - \x04 0"], &["(1, x, big)", "(5, y, huge)"]),
        (&["6 c d - 0", "- - - - 2", "1 e f - 0"], &["(1, e, f)"]),
    ];
    for restart in [false, true] {
        for (rows, expected) in steps {
            for row in *rows {
                let types = ["bigint", "text", "text", "bytea", "smallint"];
                harness.send(Change::inserts(columns(&types, &[row]), 1)).await.unwrap();
            }
            harness.settle().await;
            let expected = bag(expected.iter().map(|row| (row, 1)));
            assert_eq!(bag(super::listed(&harness.emitted)), expected);
            assert_eq!(harness.stored(1, &layout).await, expected);
            if restart {
                harness.deploy(1).await;
            }
        }
    }
}

#[tokio::test]
async fn memory_follows_the_keys_and_not_the_updates() {
    let mut harness = harness(mirror()).await;
    let rows: Vec<_> = (0..70_000).map(|at| format!("{} {at} {at}", at % 2)).collect();
    harness.read(&rows).await.unwrap();
    harness.settle().await;
    assert!(harness.actors[0][0].memory_bytes() < 4096);
    harness.read(&["1 z 70000"]).await.unwrap();
    harness.settle().await;
    assert_eq!(bag(harness.take()), bag([("(0, 69998)", 1), ("(1, z)", 1)]));
}

#[tokio::test]
async fn wide_rows_that_change_are_emitted_in_batches_of_bounded_size() {
    let mut harness = harness(mirror()).await;
    let rows = |text: &str| (0..40).map(|key| format!("{key} {text} {key}")).collect::<Vec<_>>();
    harness.read(&rows("a")).await.unwrap();
    harness.next_read().await;
    harness.take();
    harness.read(&rows(&"b".repeat(1 << 19))).await.unwrap();
    harness.settle().await;
    assert!(harness.emitted.iter().all(|change| change.memory_bytes() < 10 << 20));
    assert_eq!(harness.emitted.iter().map(|change| change.rows).sum::<usize>(), 80);
}
