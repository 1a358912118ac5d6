//! Changing a pipeline that has run: the new version is prepared beside the live one, and its
//! readers get the difference.

mod alter_table;
mod commands;
mod following;
mod generated;
mod replace;
mod shapes;
mod targets;

use crate::assert_has;
use noetl_testkit::{Noetl, Postgres};

const RUN: &[&str] = &["run", "p.yaml"];
const DEPLOY: &[&str] = &["run", "p.yaml", "--follow", "--detach"];

/// The playbook `p`, whose view `v` reads the table `t` of a file and feeds two tables in PostgreSQL.
const PLAYBOOK: &str = "
- {step: file, kind: source, tool: {kind: file, path: t.csv}}
- {step: t, kind: table, upstream: file, primary_key: [id]}
- {step: v, kind: mv, upstream: t, query: 'SELECT id, n FROM t WHERE id <= 5'}
- {step: current, kind: sink, upstream: v, delivery: exactly_once, tool: {kind: postgres, table: kept}}
- {step: changes, kind: sink, upstream: v, delivery: exactly_once, mode: append, tool: {kind: postgres, table: log}}
";

struct Shop {
    noetl: Noetl,
    postgres: Postgres,
}

impl Shop {
    /// `t.csv` has the ids 1 to 6, each with `n` ten times that and `g` its remainder by 2.
    fn new(playbook: &str) -> Self {
        let postgres = Postgres::start();
        let mut noetl = Noetl::new();
        noetl.set("NOETL_CREDENTIAL_POSTGRES", postgres.url()).set("NOETL_BARRIER_INTERVAL_MS", 50);
        noetl.write("p.yaml", playbook);
        let shop = Self { noetl, postgres };
        shop.write_rows(1..=6);
        shop
    }

    fn write_rows(&self, ids: impl IntoIterator<Item = u32>) {
        let rows = ids.into_iter().map(|id| format!("{id},{},{}\n", id * 10, id % 2));
        self.noetl.write("t.csv", "id,n,g\n".to_owned() + &rows.collect::<String>());
    }

    #[track_caller]
    fn edit(&self, old: &str, new: &str) {
        let text = self.noetl.read("p.yaml");
        assert!(text.contains(old), "no `{old}` in {text}");
        self.noetl.write("p.yaml", text.replace(old, new));
    }

    /// Returns what the run said.
    #[track_caller]
    fn run(&self, flags: &[&str]) -> String {
        let finished = self.noetl.try_cli(&[RUN, flags].concat());
        assert_eq!(finished.code, 0, "{}", finished.stderr);
        finished.stderr
    }

    /// A query's rows in PostgreSQL, on one line; or its error.
    fn target(&self, sql: &str) -> String {
        self.postgres.try_psql(sql).unwrap_or_else(|error| error).replace('\n', " ")
    }

    fn kept(&self) -> String {
        self.target("SELECT * FROM kept ORDER BY 1, 2")
    }

    /// What the append sink has added since this was last called.
    fn take_log(&self) -> String {
        self.target(
            "WITH d AS (DELETE FROM log RETURNING *) SELECT _op, id, n FROM d ORDER BY 1, 2",
        )
    }
}

/// A number from the environment, for a longer generated run.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}
