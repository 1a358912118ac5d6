//! Tables with a watermark: what they store is what they emit, and nothing late is either.

use std::collections::BTreeMap;

use noetl_pb::{Input, Layout, Materialize, Node, Table, Watermark, node::Op, table::Feed};
use noetl_stream::{Change, Frontier};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{Bag, Harness, READING, SOURCE, bag, columns, layout, node};

const DELAY_DAYS: i64 = 2;
const TYPES: [&str; 2] = ["bigint", "timestamp"];

fn timed(multiset: bool) -> Layout {
    layout(&TYPES, multiset)
}

fn table(feed: Feed) -> Op {
    let (layout, mirror) = (Some(timed(false)), feed == Feed::Reads);
    Op::Table(Table { layout, feed: feed.into(), mirror, source_node: SOURCE, ..Table::default() })
}

fn materialize(multiset: bool) -> Op {
    Op::Materialize(Materialize { layout: Some(timed(multiset)) })
}

async fn harness(stores: Op, continue_on_error: bool) -> Harness {
    let spec = Watermark { column: 1, delay_micros: DELAY_DAYS * 86_400_000_000 };
    let (inputs, columns) = (vec![Input::local(1)], timed(false).columns);
    let watermark = Node { inputs, columns, continue_on_error, ..node(2, Op::Watermark(spec)) };
    Harness::new(vec![Node { continue_on_error, ..node(1, stores) }, watermark]).await
}

fn text(key: i64, day: i64) -> String {
    format!("({key}, 2026-01-{day:02} 00:00:00)")
}

impl Harness {
    /// Rows of a key, a day of the month, and a control value of the given type or else a weight.
    async fn send_days(&mut self, control: Option<&str>, rows: &[[i64; 3]]) {
        let line = |[key, day, last]: &[i64; 3]| format!("{key} 2026-01-{day:02} {last}");
        let lines: Vec<_> = rows.iter().map(line).collect();
        let change = match control {
            Some(of) => Change::inserts(columns(&[TYPES[0], TYPES[1], of], &lines), rows.len()),
            None => Change::weighted(columns(&TYPES, &lines), rows.iter().map(|r| r[2]).collect()),
        };
        self.send(change).await.unwrap();
    }

    /// Commits an epoch, and lets every actor learn its watermark.
    async fn agree(&mut self) {
        self.settle().await;
        self.settle().await;
    }

    async fn assert_holds(&self, multiset: bool, expected: &Bag) {
        assert_eq!(bag(super::listed(&self.emitted)), *expected, "what readers have");
        assert_eq!(self.stored(1, &timed(multiset)).await, *expected, "what is stored");
    }

    fn refusals(&self) -> Vec<String> {
        self.signals.take_report().errors.into_iter().map(|error| error.row).collect()
    }
}

#[tokio::test]
async fn a_key_changes_only_if_its_old_and_new_rows_are_both_on_time() {
    for seed in 0..24 {
        let mut random = StdRng::seed_from_u64(seed);
        let feed = [Some(Feed::Writes), Some(Feed::Reads), None][seed as usize % 3];
        let mut harness = harness(feed.map_or(materialize(false), table), true).await;
        let (mut input, mut model) = (BTreeMap::new(), BTreeMap::new());
        let (mut watermark, mut refused) = (0, 0);
        for today in 6..28 {
            let before = input.clone();
            let keys: Vec<i64> = (today..today + 8).filter(|_| random.random_bool(0.5)).collect();
            for key in &keys {
                let day = today - random.random_range(0..6);
                _ = if random.random_bool(0.7) {
                    input.insert(*key, day)
                } else {
                    input.remove(key)
                };
            }
            // A stream does not say that a row is as it was, and a read gives every row.
            let named: Vec<_> = match feed {
                Some(Feed::Writes) => keys,
                Some(_) => (0..40).collect(),
                None => keys.into_iter().filter(|key| before.get(key) != input.get(key)).collect(),
            };
            let mut rows = Vec::new();
            for key in named {
                let (old, new) = (before.get(&key).copied(), input.get(&key).copied());
                match feed {
                    Some(Feed::Writes) => rows.push([key, new.unwrap_or(1), new.is_none().into()]),
                    Some(_) => rows.extend(new.map(|day| [key, day, key])),
                    None => {
                        rows.extend(new.map(|day| [key, day, 1]));
                        rows.extend(old.map(|day| [key, day, -1]));
                    }
                }
                let stored = model.get(&key).copied();
                if stored.into_iter().chain(new).all(|day| day >= watermark) {
                    _ = model.remove(&key);
                    model.extend(new.map(|day| (key, day)));
                } else {
                    refused += usize::from(stored != new);
                }
            }
            let control = feed.map(|feed| if feed == Feed::Reads { "bigint" } else { "smallint" });
            harness.send_days(control, &rows).await;
            harness.agree().await;
            watermark = watermark.max(model.values().max().unwrap_or(&0) - DELAY_DAYS);
            harness
                .assert_holds(false, &bag(model.iter().map(|(k, day)| (text(*k, *day), 1))))
                .await;

            *harness.barrier.reads.get_mut(&SOURCE).unwrap() += 1;
            harness.barrier(READING).await.unwrap();
            if random.random_bool(0.3) {
                harness.deploy(random.random_range(1..4)).await;
            }
        }
        assert!(refused > 0, "seed {seed}");
        assert_eq!(harness.refusals().len(), refused, "seed {seed}");
    }
}

#[tokio::test]
async fn rows_with_no_key_are_refused_one_by_one() {
    let mut harness = harness(materialize(true), true).await;
    harness.send_days(None, &[[1, 1, 2], [2, 9, 2]]).await;
    harness.agree().await;
    // Reading a parent again retracts and inserts its rows, which is no change.
    harness.send_days(None, &[[1, 1, -2], [1, 1, 2]]).await;
    harness.agree().await;
    assert!(harness.refusals().is_empty());
    harness.send_days(None, &[[1, 1, -1], [3, 2, 1], [2, 9, -1]]).await;
    harness.agree().await;
    harness.send_days(None, &[[3, 2, -1]]).await;
    harness.agree().await;
    harness.assert_holds(true, &bag([(text(1, 1), 2), (text(2, 9), 1)])).await;
    assert_eq!(harness.refusals(), [text(1, 1), text(3, 2), text(3, 2)]);
}

#[tokio::test]
async fn a_late_write_does_not_undo_an_earlier_one_of_its_epoch() {
    let mut harness = harness(table(Feed::Writes), true).await;
    harness.send_days(Some("smallint"), &[[1, 9, 0], [2, 9, 0], [3, 1, 0]]).await;
    harness.agree().await;
    // An update and a delete, each followed by a late row; and an old row deleted and put back.
    let writes = [[1, 8, 0], [1, 1, 0], [2, 9, 1], [2, 1, 0], [3, 1, 1], [3, 1, 0]];
    harness.send_days(Some("smallint"), &writes).await;
    harness.agree().await;
    harness.assert_holds(false, &bag([(text(1, 8), 1), (text(3, 1), 1)])).await;
    assert_eq!(harness.refusals(), [text(1, 1), text(2, 1)]);
}

#[tokio::test]
async fn a_read_may_repeat_old_rows_but_not_lose_them_even_straight_after_a_restart() {
    let mut harness = harness(table(Feed::Reads), false).await;
    for rows in [[[1, 1, 0], [1, 2, 1], [2, 9, 2]]; 2] {
        harness.send_days(Some("bigint"), &rows).await;
        harness.agree().await;
        *harness.barrier.reads.get_mut(&SOURCE).unwrap() += 1;
        harness.barrier(READING).await.unwrap();
    }
    harness.assert_holds(false, &bag([(text(1, 2), 1), (text(2, 9), 1)])).await;

    harness.send_days(Some("bigint"), &[[2, 9, 0]]).await;
    harness.barrier(READING).await.unwrap();
    harness.build_actors(1);
    let error = harness.barrier(super::READ).await.unwrap_err();
    assert!(error.message().contains("00:00:00), so it cannot be changed or deleted"), "{error}");
}

#[tokio::test]
async fn the_watermark_waits_for_a_backfill_that_feeds_its_table() {
    let mut harness = harness(materialize(false), true).await;
    for row in [[1, 20, 1], [2, 1, 1], [3, 2, 1]] {
        harness.send_days(None, &[row]).await;
        harness.barrier(Frontier { backfilling: true, ..READING }).await.unwrap();
    }
    harness.agree().await;
    harness.send_days(None, &[[4, 3, 1]]).await;
    harness.agree().await;
    harness.assert_holds(false, &bag([(text(1, 20), 1), (text(2, 1), 1), (text(3, 2), 1)])).await;
}
