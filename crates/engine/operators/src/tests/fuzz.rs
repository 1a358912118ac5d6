//! Feeds random changes, and compares the result with a model's at every barrier.

use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{Row, TextRow, harness::Harness};

const EPOCHS: i64 = 14;

/// How to make up a column's values.
#[derive(Clone, Copy)]
pub(super) enum ValueDomain {
    /// From 0 to below this, or sometimes NULL.
    Below(i64),
    /// At or a little past the watermark.
    Time,
}

pub(super) struct Fuzz {
    pub(super) random: StdRng,
    seed: u64,
}

impl Fuzz {
    pub(super) fn new(seed: u64) -> Self {
        Self { random: StdRng::seed_from_u64(seed), seed }
    }

    pub(super) fn flip(&mut self) -> bool {
        self.random.random()
    }

    pub(super) fn one_of<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.random_range(0..choices.len())].clone()
    }

    /// `inputs` has each input's columns, and whether it is append-only. At the end, every row is
    /// deleted or expired if it can be, and then exactly `constant` entries must be left in
    /// storage.
    pub(super) async fn run(
        &mut self,
        harness: &mut Harness,
        inputs: &[(&[ValueDomain], bool)],
        constant: usize,
        model: impl Fn(&[Vec<Row>]) -> Vec<TextRow>,
    ) {
        let seed = self.seed;
        let check = |harness: &Harness, tables: &[Vec<Row>]| {
            let mut expected = model(tables);
            expected.sort();
            assert_eq!(harness.result(), expected, "seed {seed}, epoch {}", harness.barrier.epoch);
        };
        let expires = inputs[0].0.iter().any(|values| matches!(values, ValueDomain::Time));
        let undisturbed = seed.is_multiple_of(5);
        let spills = !undisturbed && !seed.is_multiple_of(3);
        if spills {
            harness.limit_memory(self.one_of(&[8 << 10, 32 << 10, 128 << 10]));
        }
        let mut tables = vec![Vec::new(); inputs.len()];
        check(harness, &tables);
        let lookups = harness.lookups();
        for now in 0..EPOCHS {
            let deletions = self.one_of(&[0.0, 0.3, 0.3, 0.9]);
            for _ in 0..self.random.random_range(1..4) {
                let input = self.random.random_range(0..inputs.len());
                let (columns, append_only) = inputs[input];
                let deletions = if append_only { 0.0 } else { deletions };
                let changes = (0..self.one_of(&[1, 2, 6, 15]))
                    .map(|_| self.change(&mut tables[input], columns, now, deletions));
                harness.push(input, &changes.collect::<Vec<_>>()).await;
                if spills && self.random.random_bool(0.3) {
                    harness.spill().await;
                }
            }
            harness.set_watermark(now + 1);
            harness.barrier().await;
            check(harness, &tables);
            match self.random.random_range(0..8) {
                0 | 1 => drop(harness.commit().await),
                2 if !undisturbed => harness.evict(),
                3 if !undisturbed => harness.restart(),
                _ => {}
            }
        }
        if undisturbed && !expires {
            assert_eq!(harness.lookups(), lookups, "seed {seed} read what it had in memory");
        }
        harness.commit().await;
        harness.barrier().await;
        assert!(!harness.commit().await, "seed {seed} wrote while idle");

        if expires {
            harness.set_watermark(2 * EPOCHS);
        } else if inputs.iter().any(|(_, append_only)| *append_only) {
            return;
        } else {
            for (input, table) in
                tables.iter_mut().enumerate().filter(|(_, table)| !table.is_empty())
            {
                harness
                    .push(input, &table.drain(..).map(|row| (row, -1)).collect::<Vec<_>>())
                    .await;
            }
        }
        harness.barrier().await;
        check(harness, &tables);
        assert_eq!(harness.stored_entries().await, constant, "seed {seed} left state behind");
    }

    fn change(
        &mut self,
        table: &mut Vec<Row>,
        columns: &[ValueDomain],
        now: i64,
        deletions: f64,
    ) -> (Row, i64) {
        if !table.is_empty() && self.random.random_bool(deletions) {
            let index = self.random.random_range(0..table.len());
            let closed = |(values, value): (&ValueDomain, &Option<i64>)| {
                matches!(values, ValueDomain::Time) && *value < Some(now)
            };
            if !columns.iter().zip(&table[index]).any(closed) {
                return (table.swap_remove(index), -1);
            }
        }
        let value = |values: &ValueDomain| match values {
            ValueDomain::Below(end) => {
                self.random.random_bool(0.9).then(|| self.random.random_range(0..*end))
            }
            ValueDomain::Time => Some(now + self.random.random_range(0..4)),
        };
        let row: Row = columns.iter().map(value).collect();
        let copies = self.one_of(&[1, 1, 1, 1, 1, 3]);
        table.extend(std::iter::repeat_n(row.clone(), copies));
        (row, copies as i64)
    }
}
