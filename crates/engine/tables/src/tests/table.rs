//! The Table node under each of its feeds.

use std::collections::BTreeMap;

use noetl_core::Result;
use noetl_proto::{Layout, Node, Table, node::Op, table::Feed};
use noetl_stream::{Change, Frontier};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::{READ, READING, Rig, SOURCE, bag, columns, layout, node};

fn pairs() -> Layout {
    layout(&["bigint", "text"], false)
}

fn mirror() -> Table {
    Table { layout: Some(pairs()), source_node: SOURCE, mirror: true, ..Table::default() }
}

async fn rig(table: Table) -> Rig {
    Rig::new(vec![node(1, Op::Table(table))]).await
}

impl Rig {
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
        let (mut rig, mut seen) = (rig(mirror()).await, Vec::new());
        for _ in 0..5 {
            let mut row = |_| (random.random_range(0..120), random.random_range(0..3));
            let source: Vec<(i64, i64)> = (0..100).map(&mut row).collect();
            let lines = source.iter().enumerate().map(|(at, (k, v))| format!("{k} {v} {at}"));
            let mut lines: Vec<_> = lines.collect();
            lines.shuffle(&mut random);
            for chunk in lines.chunks(17) {
                rig.read(chunk).await.unwrap();
                rig.disturb(&mut random).await;
            }
            rig.settle().await;
            let last: BTreeMap<_, _> = source.into_iter().collect();
            let expected = bag(last.iter().map(|(k, v)| (format!("({k}, {v})"), 1)));
            seen.extend(rig.take());
            assert_eq!(bag(seen.clone()), expected, "seed {seed}");
            assert_eq!(rig.stored(1, &pairs()).await, expected, "seed {seed}");
            rig.next_read().await;
        }
    }
}

#[tokio::test]
async fn writes_apply_in_order_and_retract_only_what_was_emitted() {
    for seed in 0..12 {
        let mut random = StdRng::seed_from_u64(seed);
        let plan = Table { layout: Some(pairs()), feed: Feed::Writes.into(), ..Table::default() };
        let (mut rig, mut model, mut seen) = (rig(plan).await, BTreeMap::new(), bag::<&str>([]));
        for _ in 0..40 {
            let mut write = |_| {
                let [key, value, op] = [12, 3, 2].map(|below| random.random_range(0..below));
                let _ = if op == 0 { model.insert(key, value) } else { model.remove(&key) };
                format!("{key} {value} {op}")
            };
            let rows: Vec<_> = (0..8).map(&mut write).collect();
            let types = ["bigint", "text", "smallint"];
            rig.send(Change::inserts(columns(&types, &rows), rows.len())).await.unwrap();
            rig.disturb(&mut random).await;
        }
        rig.settle().await;
        for (row, weight) in rig.take() {
            seen = bag(seen.into_iter().chain([(row, weight)]));
            assert!(seen.values().all(|count| *count == 1), "seed {seed}");
        }
        assert_eq!(seen, bag(model.iter().map(|(k, v)| (format!("({k}, {v})"), 1))), "seed {seed}");
        assert_eq!(rig.stored(1, &pairs()).await, seen, "seed {seed}");
    }
}

#[tokio::test]
async fn a_second_read_emits_only_differences_unless_it_touches() {
    let mut plain = rig(mirror()).await.loaded().await;
    let mut touching = rig(Table { touch: true, ..mirror() }).await.loaded().await;
    for rig in [&mut plain, &mut touching] {
        rig.read(&["1 x 0", "1 a 1", "2 c 2"]).await.unwrap();
        rig.settle().await;
    }
    let text =
        |rig: &mut Rig| rig.take().iter().map(|(row, w)| format!("{w:+}{row}")).collect::<Vec<_>>();
    assert_eq!(text(&mut plain), ["-1(2, b)", "+1(2, c)"]);
    assert_eq!(text(&mut touching), ["-1(1, a)", "+1(1, a)", "-1(2, b)", "+1(2, c)"]);
}

#[tokio::test]
async fn a_faulty_or_empty_read_deletes_nothing() {
    let empty = Frontier { any_rows: false, ..READ };
    let mut strict = rig(mirror()).await.loaded().await;
    assert!(strict.barrier(Frontier { faulty: true, ..READ }).await.unwrap());
    assert!(strict.barrier(empty).await.unwrap_err().message().contains("allow_empty"));
    assert_eq!(strict.take(), []);

    let mut allowing = rig(Table { allow_empty: true, ..mirror() }).await.loaded().await;
    allowing.barrier(empty).await.unwrap();
    assert_eq!(bag(allowing.take()), bag([("(1, a)", -1), ("(2, b)", -1)]));
    assert!(rig(mirror()).await.barrier(empty).await.unwrap());
}

#[tokio::test]
async fn a_null_key_is_a_row_error() {
    let error = rig(mirror()).await.read(&["1 a 0", "- b 1"]).await.unwrap_err();
    assert_eq!(error.message(), "primary key column `k` is NULL in row (NULL, b)");

    let lenient = Node { continue_on_error: true, ..node(1, Op::Table(mirror())) };
    let mut rig = Rig::new(vec![lenient]).await;
    rig.read(&["1 a 0", "- b 1"]).await.unwrap();
    assert_eq!(bag(rig.take()), bag([("(1, a)", 1)]));
    assert_eq!(rig.signals.take_report().errors[0].row, "(NULL, b)");
}

#[tokio::test]
async fn an_append_only_table_takes_repeats_but_no_changes() {
    let mut rig = rig(Table { append_only: true, ..mirror() }).await.loaded().await;
    rig.read(&["1 a 0"]).await.unwrap();
    let changed = rig.read(&["1 z 1"]).await.unwrap_err();
    assert!(changed.message().ends_with("(k)=(1) would be changed"), "{changed}");
    let deleted = rig.barrier(READ).await.unwrap_err();
    assert!(deleted.message().ends_with("(k)=(2) would be deleted"), "{deleted}");
}

#[tokio::test]
async fn cdc_keeps_unchanged_columns_moves_rows_and_truncates() {
    let layout = layout(&["bigint", "text", "text"], false);
    let mut rig =
        rig(Table { layout: Some(layout.clone()), feed: Feed::Cdc.into(), ..Table::default() })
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
                rig.send(Change::inserts(columns(&types, &[row]), 1)).await.unwrap();
            }
            rig.settle().await;
            let expected = bag(expected.iter().map(|row| (row, 1)));
            assert_eq!(bag(super::listed(&rig.emitted)), expected);
            assert_eq!(rig.stored(1, &layout).await, expected);
            if restart {
                rig.deploy(1).await;
            }
        }
    }
}

#[tokio::test]
async fn memory_follows_the_keys_and_not_the_updates() {
    let mut rig = rig(mirror()).await;
    let rows: Vec<_> = (0..70_000).map(|at| format!("{} {at} {at}", at % 2)).collect();
    rig.read(&rows).await.unwrap();
    rig.settle().await;
    assert!(rig.actors[0][0].memory_bytes() < 4096);
    rig.read(&["1 z 70000"]).await.unwrap();
    rig.settle().await;
    assert_eq!(bag(rig.take()), bag([("(0, 69998)", 1), ("(1, z)", 1)]));
}

#[tokio::test]
async fn wide_rows_that_change_are_emitted_in_batches_of_bounded_size() {
    let mut rig = rig(mirror()).await;
    let rows = |text: &str| (0..40).map(|key| format!("{key} {text} {key}")).collect::<Vec<_>>();
    rig.read(&rows("a")).await.unwrap();
    rig.next_read().await;
    rig.take();
    rig.read(&rows(&"b".repeat(1 << 19))).await.unwrap();
    rig.settle().await;
    assert!(rig.emitted.iter().all(|change| change.memory_bytes() < 10 << 20));
    assert_eq!(rig.emitted.iter().map(|change| change.rows).sum::<usize>(), 80);
}
