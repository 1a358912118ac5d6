//! Seeded edits to how a playbook's steps are connected, and crashes during them. After each run, the
//! targets are compared with a model.
//! `EDIT_STEPS` and `EDIT_SEED` choose another sequence than the short one.

use std::{collections::BTreeMap, thread::sleep, time::Duration};

use noetl_testkit::wait_until;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::{RUN, Shop, setting};

/// Each has the same rows of `id` and `n`, which it gets in its own way.
const INPUTS: [&str; 7] = ["file", "query", "each", "keyed", "keyless", "selected", "captured"];
const VIEWS: usize = 3;

type Rows = BTreeMap<i64, i64>;

#[derive(Clone, Copy, Debug, Default)]
struct View {
    /// One of `INPUTS`, or past those an earlier view.
    input: usize,
    below: i64,
    groups: Option<i64>,
    is_stored: bool,
}

#[derive(Clone, Debug, Default)]
struct Playbook {
    views: [View; VIEWS],
    /// Each edits one source or table, and changes none of its rows.
    options: [bool; 6],
}

impl View {
    fn any(position: usize, random: &mut StdRng) -> Self {
        Self {
            input: random.random_range(0..INPUTS.len() + position),
            below: random.random_range(1..30),
            groups: *[None, Some(2), Some(5)].choose(random).unwrap(),
            is_stored: random.random_bool(0.7),
        }
    }

    fn steps(self, position: usize) -> String {
        let View { input, below, groups, is_stored } = self;
        let input = INPUTS
            .get(input)
            .map_or_else(|| format!("v{}", input - INPUTS.len()), |name| name.to_string());
        let query = match groups {
            Some(groups) => format!(
                "SELECT id % {groups} AS id, sum(n)::bigint AS n FROM {input} WHERE id < {below} GROUP BY 1"
            ),
            None => format!("SELECT id, n FROM {input} WHERE id < {below}"),
        };
        let (v, tool) = (format!("v{position}"), "tool: {kind: postgres, table:");
        format!(
            "- {{step: {v}, kind: mv, upstream: {input}, materialize: {is_stored}, query: '{query}'}}
- {{step: {v}_rows, kind: sink, upstream: {v}, primary_key: [id], {tool} {v}_rows}}}}
- {{step: {v}_log, kind: sink, upstream: {v}, mode: append, delivery: exactly_once, {tool} {v}_log}}}}
"
        )
    }
}

impl Playbook {
    fn text(&self) -> String {
        let [a, b, c, d, e, f] = self.options;
        let (poll, order) = (["", "poll: 200ms, "][a as usize], ["id", "n"][b as usize]);
        let views = self.views.iter().enumerate().map(|(position, view)| view.steps(position));
        format!(
            "- {{step: file, kind: source, {poll}tool: {{kind: file, path: t.csv}}}}
- {{step: query, kind: source, tool: {{kind: postgres, query: 'SELECT id, n FROM source ORDER BY {order}'}}}}
- {{step: changes, kind: source, tool: {{kind: postgres, table: source, cdc: true}}}}
- {{step: keyed, kind: table, upstream: file, primary_key: [id], allow_empty: {c}}}
- {{step: keyless, kind: table, upstream: file, allow_empty: {d}}}
- {{step: selected, kind: table, upstream: query, primary_key: [id], allow_empty: {e}}}
- {{step: captured, kind: table, upstream: changes, allow_empty: {f}}}
- {{step: each, kind: source, for_each: selected, tool: {{kind: postgres, query: 'SELECT 1 AS one'}}}}
{}",
            views.collect::<String>()
        )
    }

    fn edited(&self, random: &mut StdRng) -> Self {
        let mut edited = self.clone();
        for _ in 0..random.random_range(1..3) {
            let position = random.random_range(0..VIEWS);
            match random.random_range(0..3) {
                0 => edited.options[random.random_range(0..self.options.len())] ^= true,
                1 => edited.views[position].below = random.random_range(1..30),
                _ => edited.views[position] = View::any(position, random),
            }
        }
        edited
    }

    fn results(&self, source: &Rows) -> Vec<Rows> {
        let mut results: Vec<Rows> = Vec::new();
        for View { input, below, groups, .. } in self.views {
            let input = input.checked_sub(INPUTS.len()).map_or(source, |view| &results[view]);
            let mut rows = Rows::new();
            for (id, n) in input.range(..below) {
                *rows.entry(groups.map_or(*id, |groups| id % groups)).or_default() += n;
            }
            results.push(rows);
        }
        results
    }
}

fn fill_sources(shop: &Shop, random: &mut StdRng) -> Rows {
    let rows: Rows =
        (0..20).map(|_| (random.random_range(0..30), random.random_range(1..4))).collect();
    let lines: Vec<_> = rows.iter().map(|(id, n)| format!("{id},{n}")).collect();
    shop.noetl.replace("t.csv", format!("id,n\n{}\n", lines.join("\n")));
    let values = lines.join("), (");
    shop.postgres
        .psql(&format!("BEGIN; DELETE FROM source; INSERT INTO source VALUES ({values}); COMMIT"));
    rows
}

/// Asserts that a view's targets have these rows, or will once a following execution has caught up.
fn check_targets(shop: &Shop, view: usize, rows: &Rows, follows: bool) {
    let wanted = Vec::from_iter(rows.iter().map(|(id, n)| format!("{id}|{n}|1"))).join(" ");
    let copies = "sum(CASE _op WHEN 'insert' THEN 1 ELSE -1 END)";
    for query in [
        format!("SELECT id, n, 1 FROM v{view}_rows ORDER BY 1"),
        format!(
            "SELECT id, n, {copies} FROM v{view}_log GROUP BY 1, 2 HAVING {copies} <> 0 ORDER BY 1"
        ),
    ] {
        if follows {
            wait_until(&format!("{query} to give {wanted}"), || shop.target(&query) == wanted);
        }
        assert_eq!(shop.target(&query), wanted, "{query}");
    }
}

/// The epochs that have reached a view's log since this was last called.
fn new_epochs(shop: &Shop, view: usize) -> u32 {
    let epochs = shop.target(&format!(
        "SELECT count(DISTINCT _epoch) FROM v{view}_log WHERE _epoch > 0; UPDATE v{view}_log SET _epoch = 0"
    ));
    epochs.parse().unwrap()
}

fn run(follows: bool) {
    let (steps, seed) = (setting("EDIT_STEPS", 12), setting("EDIT_SEED", 1));
    let (mut shop, mut random) = (Shop::new(""), StdRng::seed_from_u64(seed));
    let server = follows.then(|| shop.noetl.serve());
    server.iter().for_each(|server| _ = shop.noetl.set("NOETL_SERVER", &server.address));
    shop.postgres.psql("CREATE TABLE source (id bigint PRIMARY KEY, n bigint)");
    let mut source = fill_sources(&shop, &mut random);
    // From the start, views and tables share the file, and a view has nothing stored above it.
    let on_file = View { below: 9, is_stored: true, ..View::default() };
    let views = [on_file, View { input: 2, is_stored: false, ..on_file }, on_file];
    let mut playbook = Playbook { views, ..Playbook::default() };
    for step in 0..steps {
        let has_new_rows = random.random_bool(0.3);
        let mut most_epochs = 1;
        if has_new_rows {
            source = fill_sources(&shop, &mut random);
        }
        // The same text would not start another execution, and so no read.
        shop.noetl.write("p.yaml", format!("{}# {step}\n", playbook.text()));
        let mut flags = if follows { vec!["--follow", "--detach"] } else { Vec::new() };
        flags.extend(random.random_bool(0.1).then_some("--fresh"));
        eprintln!("seed {seed}, step {step}: {flags:?}, new rows: {has_new_rows}, {playbook:?}");
        if !follows && step > 0 && random.random_bool(0.4) {
            // This run is killed. The next one resumes it, or else replaces it.
            let other = random.random_bool(0.5).then(|| playbook.edited(&mut random).text());
            let text = shop.noetl.read("p.yaml");
            shop.noetl.write("p.yaml", other.as_ref().unwrap_or(&text));
            let killed = shop.noetl.start("noetl", &[RUN, &flags].concat());
            sleep(Duration::from_millis(random.random_range(100..900)));
            drop(killed);
            shop.noetl.write("p.yaml", text);
            most_epochs += u32::from(other.is_some());
        }
        shop.run(&flags);

        if follows {
            let wanted = Vec::from_iter(source.iter().map(|(id, n)| format!("{id},{n}")));
            wait_until("the plan", || {
                shop.noetl.try_cli(&["sql", "SELECT 1 FROM p.keyed"]).code == 0
            });
            for table in &INPUTS[3..] {
                let query = format!("SELECT id, n FROM p.{table} ORDER BY 1");
                wait_until(&query, || shop.noetl.sql(&query) == wanted);
            }
        }
        for (view, rows) in playbook.results(&source).iter().enumerate() {
            check_targets(&shop, view, rows, follows);
            let epochs = new_epochs(&shop, view);
            assert!(
                step == 0 || has_new_rows || epochs <= most_epochs,
                "v{view} had rows between two versions"
            );
        }
        playbook = playbook.edited(&mut random);
    }
}

#[test]
fn targets_equal_a_model_after_each_run_and_an_edit_reaches_them_in_one_epoch() {
    run(false);
}

#[test]
fn the_same_holds_while_the_sources_are_followed() {
    run(true);
}
