//! NoETL and PostgreSQL side by side, taking the same writes.

use noetl_testkit::{Noetl, Postgres, Server, metric, wait_until};

use super::client::{Client, Row};

pub(super) struct Pair {
    pub(super) engine: Client,
    pub(super) postgres: Client,
    /// Each view that has agreed so far: its name, and its query as PostgreSQL takes it.
    views: Vec<(String, String)>,
    failures: Vec<String>,
    served: Server,
    home: Noetl,
    server: Postgres,
}

impl Pair {
    pub(super) fn start() -> Self {
        Self::in_home(Noetl::new())
    }

    pub(super) fn in_home(home: Noetl) -> Self {
        let (server, served) = (Postgres::start(), home.serve());
        Self {
            engine: Client::connect(&served.url()),
            postgres: Client::connect(&server.url()),
            views: Vec::new(),
            failures: Vec::new(),
            served,
            home,
            server,
        }
    }

    /// Kills the engine, and starts it again on the same data.
    pub(super) fn crash(&mut self) {
        self.home.restart(&mut self.served);
        self.engine = Client::connect(&self.served.url());
    }

    /// Waits until the compactor has copied the rows by column, which it does to a table at rest.
    pub(super) fn until_copied_by_column(&self) {
        let folder = self.home.dir().join(".noetl/objects/state");
        wait_until("a run with columns", || {
            let runs = std::fs::read_dir(&folder).unwrap().flatten();
            runs.filter_map(|run| std::fs::read(run.path()).ok())
                .any(|run| run.ends_with(b"\x02\0\0\0NRUN"))
        });
        wait_until("its merge", || {
            metric(self.served.http_port, "noetl_compactor_merges_total") > 0
        });
    }

    pub(super) fn url(&self) -> String {
        self.served.url()
    }

    /// Another session on each side.
    pub(super) fn sessions(&self) -> [Client; 2] {
        [self.served.url(), self.server.url()].map(|url| Client::connect(&url))
    }

    /// Runs a statement in such sessions. Both must give the same rows, or the same SQLSTATE.
    pub(super) fn compare_outcomes(&mut self, [engine, postgres]: &mut [Client; 2], sql: &str) {
        let sqlstate =
            |error: &sqlx::Error| error.as_database_error().map(|own| own.code().map(String::from));
        let problem = match (engine.try_run(sql), postgres.try_run(sql)) {
            (Ok(found), Ok(expected)) => difference(found, expected),
            (Err(found), Err(expected)) if sqlstate(&found) == sqlstate(&expected) => None,
            (found, expected) => Some(format!("gave {found:?}, and PostgreSQL {expected:?}")),
        };
        self.failures.extend(problem.map(|problem| format!("{sql}\n  {problem}")));
    }

    pub(super) fn both(&mut self, sql: &str) {
        self.postgres.run(sql);
        self.engine.run(sql);
    }

    pub(super) fn copy(&mut self, table: &str, lines: &str) {
        self.postgres.copy(table, lines);
        self.engine.copy(table, lines);
    }

    /// `reference` is `query` as PostgreSQL spells it.
    pub(super) fn create_view(&mut self, name: &str, query: &str, reference: &str) {
        match self.engine.try_run(&format!("CREATE MATERIALIZED VIEW {name} AS {query}")) {
            Ok(_) => self.watch_view(name, reference),
            Err(error) => self.failures.push(format!("{name} is refused: {error}\n  {query}")),
        }
    }

    pub(super) fn watch_view(&mut self, name: &str, reference: &str) {
        self.views.push((name.to_owned(), reference.to_owned()));
    }

    /// Gives the playbook's plan.
    pub(super) fn run_playbook(&self, text: &str) -> String {
        self.home.write("views.yaml", text);
        self.home.cli(&["run", "views.yaml", "--server", &self.served.address]);
        self.home.cli(&["explain", "views.yaml"])
    }

    /// Compares every view, and gives the names of those that have rows.
    pub(super) fn compare_views(&mut self, when: &str) -> Vec<String> {
        self.engine.run("FLUSH");
        let mut with_rows = Vec::new();
        for (name, query) in std::mem::take(&mut self.views) {
            let place = format!("{name}, {when}");
            if let Some(rows) = self.compare(&place, &format!("SELECT * FROM {name}"), &query) {
                with_rows.extend((rows > 0).then(|| name.clone()));
                self.views.push((name, query));
            }
        }
        with_rows
    }

    /// The number of rows, if both sides give the same ones.
    pub(super) fn compare(&mut self, place: &str, query: &str, reference: &str) -> Option<usize> {
        let expected = self.postgres.run(reference);
        let rows = expected.len();
        let problem = match self.engine.try_run(query) {
            Ok(found) => difference(found, expected),
            Err(error) => Some(error.to_string()),
        };
        let Some(problem) = problem else { return Some(rows) };
        self.failures.push(format!("{place}: {problem}\n  {reference}"));
        None
    }

    pub(super) fn assert_agreed(&mut self) {
        let failures = std::mem::take(&mut self.failures);
        assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n\n"));
    }
}

/// A failure that stops the test should not hide those before it.
impl Drop for Pair {
    fn drop(&mut self) {
        self.failures.iter().for_each(|failure| eprintln!("{failure}\n"));
    }
}

/// Spells TUMBLE and HOP as subqueries that PostgreSQL can run.
pub(super) fn for_postgres(query: &str) -> String {
    let Some(start) = query.find("TUMBLE(").or_else(|| query.find("HOP(")) else {
        return query.to_owned();
    };
    let (call, rest) = query[start..].split_once(')').unwrap();
    let arguments: Vec<_> = call.split_once('(').unwrap().1.split(", ").collect();
    let (table, time, slide, size) =
        (arguments[0], arguments[1], arguments[2], arguments[arguments.len() - 1]);
    let last = format!("date_bin({slide}, {time}, 'epoch')");
    for_postgres(&format!(
        "{}(SELECT *, window_start + {size} AS window_end
            FROM {table}, generate_series({last} - {size} + {slide}, {last}, {slide}) window_start
         ) {table}{rest}",
        &query[..start]
    ))
}

/// Numbers with a fraction are compared to 12 digits, and without trailing zeros.
fn canonical(mut row: Row) -> Row {
    for text in row.iter_mut().flatten() {
        if let Some(number) = text.parse::<f64>().ok().filter(|_| text.contains(['.', 'e'])) {
            *text = (format!("{number:.11e}").parse::<f64>().unwrap() + 0.0).to_string();
        }
    }
    row
}

fn difference(found: Vec<Row>, expected: Vec<Row>) -> Option<String> {
    let mut surplus = std::collections::BTreeMap::<Row, i64>::new();
    for (rows, sign) in [(found, 1), (expected, -1)] {
        rows.into_iter().for_each(|row| *surplus.entry(canonical(row)).or_default() += sign);
    }
    let describe = |(row, count): (&Row, &i64)| {
        let values: Vec<_> = row.iter().map(|value| value.as_deref().unwrap_or("NULL")).collect();
        let fault = if *count > 0 { "extra" } else { "missing" };
        format!("{} {fault} ({})", count.abs(), values.join(", "))
    };
    let wrong: Vec<_> =
        surplus.iter().filter(|(_, count)| **count != 0).take(4).map(describe).collect();
    (!wrong.is_empty()).then(|| wrong.join("; "))
}
