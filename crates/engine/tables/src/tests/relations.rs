//! Materialize, Stage, Backfill and the reader.

use std::sync::Arc;

use arrow::{
    array::{AsArray, Int64Array},
    datatypes::Int64Type,
};
use noetl_pb::{Backfill, Layout, Materialize, Node, Stage, node::Op};
use noetl_stream::Change;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{Bag, Harness, READING, bag, columns, layout, listed, node};

const TYPES: [&str; 2] = ["bigint", "bigint"];

fn materialize(layout: &Layout) -> Node {
    node(1, Op::Materialize(Materialize { layout: Some(layout.clone()) }))
}

fn change(rows: &[(i64, i64, i64)]) -> Change {
    let keys = Int64Array::from_iter_values(rows.iter().map(|row| row.0));
    let values = Int64Array::from_iter_values(rows.iter().map(|row| row.1));
    Change::weighted(vec![Arc::new(keys), Arc::new(values)], rows.iter().map(|row| row.2).collect())
}

/// A relation that changes at random. A key's new row often comes before its old one goes.
#[derive(Default)]
struct Upstream {
    rows: Vec<(i64, i64)>,
}

impl Upstream {
    fn step(&mut self, multiset: bool, random: &mut StdRng) -> Change {
        let mut changes = Vec::new();
        for _ in 0..20 {
            let row = (random.random_range(0..25), random.random_range(0..2));
            let old = self.rows.iter().position(|old| old.0 == row.0);
            let old =
                old.filter(|_| !multiset || random.random_bool(0.5)).map(|at| self.rows.remove(at));
            if random.random_bool(0.7) {
                self.rows.push(row);
                changes.push((row.0, row.1, 1));
            }
            changes.extend(old.map(|old| (old.0, old.1, -1)));
        }
        change(&changes)
    }

    fn bag(&self) -> Bag {
        bag(self.rows.iter().map(|(k, v)| (format!("({k}, {v})"), 1)))
    }
}

#[tokio::test]
async fn a_staged_relation_goes_from_one_result_to_the_next_by_their_difference() {
    for seed in 0..16 {
        let (mut random, multiset) = (StdRng::seed_from_u64(seed), seed % 2 == 0);
        let layout = layout(&TYPES, multiset);
        let stage =
            |id| node(id, Op::Stage(Stage { layout: Some(layout.clone()), target_node: 1 }));
        let mut harness = Harness::new(vec![stage(2), materialize(&layout)]).await;
        harness.spills = seed % 3 == 0;
        let mut shown = Bag::new();
        for round in 0..4 {
            let mut upstream = Upstream::default();
            for _ in 0..4 {
                harness.send(upstream.step(multiset, &mut random)).await.unwrap();
                harness.barrier(READING).await.unwrap();
                harness.deploy(random.random_range(1..4)).await;
                let expected = if round == 0 { upstream.bag() } else { shown.clone() };
                assert_eq!(harness.stored(1, &layout).await, expected, "seed {seed}");
            }
            harness.take();
            harness.settle().await;
            if round > 0 {
                let negated = shown.iter().map(|(row, count)| (row.clone(), -count));
                let mut emitted = harness.take();
                emitted.sort();
                assert_eq!(
                    emitted,
                    Vec::from_iter(bag(negated.chain(upstream.bag()))),
                    "seed {seed}"
                );
            }
            harness.send(upstream.step(multiset, &mut random)).await.unwrap();
            harness.settle().await;
            shown = upstream.bag();
            assert_eq!(harness.stored(1, &layout).await, shown, "seed {seed}");
            assert_eq!(harness.stored(harness.nodes[0].id, &layout).await, Bag::new());
            harness.nodes[0] = stage(3 + round);
            harness.deploy(2).await;
        }
    }
}

#[tokio::test]
async fn a_backfill_misses_nothing_and_repeats_nothing_under_writes_and_rescaling() {
    // More than one barrier's worth, however fast the machine.
    const ROWS: usize = 280_000;
    let layout = layout(&TYPES, false);
    let mut harness = Harness::new(vec![materialize(&layout)]).await;
    let mut values = vec![0; ROWS];
    harness
        .send(change(&(0..ROWS as i64).map(|key| (key, 0, 1)).collect::<Vec<_>>()))
        .await
        .unwrap();
    harness.settle().await;
    harness.emitted.clear();
    harness.nodes.push(node(2, Op::Backfill(Backfill { layout: Some(layout), relation_node: 1 })));
    harness.barrier.backfill_rows.insert(2, 20_000);
    harness.deploy(1).await;
    assert_eq!(harness.signals.take_report().busy_nodes, [2]);
    assert!(harness.produce().await > 0);
    assert_eq!(harness.produce().await, 0, "it runs ahead by no more than a slice");

    let mut random = StdRng::seed_from_u64(1);
    for actors in [1, 3, 2] {
        let mut update = |_| {
            let key = random.random_range(0..ROWS);
            values[key] += 1;
            [(key as i64, values[key] - 1, -1), (key as i64, values[key], 1)]
        };
        harness.send(change(&(0..2000).flat_map(&mut update).collect::<Vec<_>>())).await.unwrap();
        if actors == 1 {
            harness.barrier(READING).await.unwrap();
            harness.send(change(&update(0))).await.unwrap();
            assert_eq!(harness.produce().await, 0, "it runs ahead only until a change comes");
            harness.barrier(READING).await.unwrap();
        } else {
            harness.settle().await;
        }
        harness.deploy(actors + 1).await;
    }
    let mut seen = vec![None; ROWS];
    for change in &harness.emitted {
        let [keys, values] =
            [0, 1].map(|column| change.columns[column].as_primitive::<Int64Type>());
        for row in 0..change.rows {
            let (slot, value) = (&mut seen[keys.value(row) as usize], values.value(row));
            match change.weight(row) {
                1 => assert_eq!(slot.replace(value), None),
                _ => assert_eq!(slot.take(), Some(value)),
            }
        }
    }
    assert!(seen.into_iter().eq(values.into_iter().map(Some)));
}

#[tokio::test]
async fn equal_keys_that_print_differently_are_stored_exactly() {
    let types = ["float8", "interval"];
    let rows = ["-0 P1M", "0 P30D", "0 P30D"];
    let key = columns(&types, &["0 PT720H", "0 PT720H", "1 PT1H"]);
    for (multiset, count) in [(true, 3), (false, 1)] {
        let layout = layout(&types, multiset);
        let mut harness = Harness::new(vec![materialize(&layout)]).await;
        harness.send(Change::inserts(columns(&types, &rows[..count]), count)).await.unwrap();
        harness.settle().await;
        let expected = bag([("(-0, 1 mon)", 1), ("(0, 30 days)", count as i64 - 1)]);
        assert_eq!(harness.stored(1, &layout).await, expected);
        let found =
            harness.reader(1, &layout).get(&key[..layout.key.len()], &[0, 1]).await.unwrap();
        assert_eq!(bag(listed(&[Change::from_batch(found)])), expected);
    }
}

#[tokio::test]
async fn the_reader_repeats_counted_rows_under_any_projection() {
    let layout = layout(&TYPES, true);
    let mut harness = Harness::new(vec![materialize(&layout)]).await;
    harness.send(change(&[(1, 2, 20_000), (3, 4, 1)])).await.unwrap();
    harness.settle().await;
    let (reader, key) = (harness.reader(1, &layout), columns(&TYPES, &["1 2"]));
    assert_eq!(reader.get(&key, &[]).await.unwrap().num_rows(), 20_000);
    let swapped = Change::from_batch(reader.get(&key, &[1, 0, 1]).await.unwrap());
    assert_eq!(bag(listed(&[swapped])), bag([("(2, 1, 2)", 20_000)]));
}

#[tokio::test]
async fn copies_that_overflow_within_an_epoch_are_an_error() {
    let plan = Materialize { layout: Some(layout(&["bigint"], true)) };
    let mut harness = Harness::new(vec![node(1, Op::Materialize(plan))]).await;
    let change = Change::weighted(columns(&["bigint"], &["1", "1"]), vec![i64::MAX, 1]);
    assert!(harness.send(change).await.unwrap_err().message().contains("2^63 copies"));
}
