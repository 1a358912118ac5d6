//! Runs the sqllogictest files in `logic/`. Their records run on PostgreSQL too, which checks the
//! expected rows, unless they are marked `skipif postgres`.

use std::fs;

use noetl_testkit::{Noetl, Postgres, in_repository};
use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};

use super::client::Client;

struct Database {
    name: &'static str,
    client: Client,
}

impl DB for Database {
    type Error = sqlx::Error;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, sqlx::Error> {
        let rows = match self.name {
            "postgres" => self.client.try_run(&sql.replace("MATERIALIZED VIEW", "VIEW"))?,
            _ => self.client.try_run("FLUSH").and_then(|_| self.client.try_run(sql))?,
        };
        if !sql.starts_with("SELECT") {
            return Ok(DBOutput::StatementComplete(0));
        }
        let cell = |value: Option<String>| value.unwrap_or_else(|| "NULL".to_owned());
        let rows = rows.into_iter().map(|row| row.into_iter().map(cell).collect()).collect();
        Ok(DBOutput::Rows { types: Vec::new(), rows })
    }

    fn engine_name(&self) -> &str {
        self.name
    }
}

fn run_files(name: &'static str, url: &str) {
    let folder = in_repository("crates/dev/e2e/tests/e2e/views/logic");
    let mut files: Vec<_> =
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    files.sort();
    assert!(!files.is_empty());
    let mut runner = Runner::new(|| async { Ok(Database { name, client: Client::connect(url) }) });
    let failures = files.iter().filter_map(|file| runner.run_file(file).err());
    let failures: Vec<_> = failures.map(|error| error.display(false).to_string()).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn the_logic_files_pass() {
    let home = Noetl::new();
    run_files("noetl", &home.serve().url());
}

#[test]
fn the_logic_files_expect_what_postgres_gives() {
    run_files("postgres", &Postgres::start().url());
}
