//! PostgreSQL as a source, a captured table and a sink.

mod capture;
mod connection;
mod database;
mod dropping;
mod plan_changes;
mod sink;
mod source_safety;
mod targets;
mod unpublished;

use noetl_testkit::{Noetl, Postgres, Process};

const RUN: &[&str] = &["run", "p.yaml"];

/// A server of its own, and a playbook `p` that uses it.
struct Setup {
    postgres: Postgres,
    noetl: Noetl,
}

impl Setup {
    fn new(sql: &str, playbook: &str) -> Self {
        let postgres = Postgres::start();
        postgres.psql(sql);
        let mut noetl = Noetl::new().with(postgres.env());
        noetl.set("NOETL_BARRIER_INTERVAL_MS", 50).write("p.yaml", playbook);
        Self { postgres, noetl }
    }

    fn psql(&self, sql: &str) -> String {
        self.postgres.psql(sql)
    }

    fn run(&self) {
        self.noetl.cli(RUN);
    }

    fn change_and_run(&self, sql: &str) {
        self.psql(sql);
        self.run();
    }

    #[track_caller]
    fn assert_run_fails(&self, causes: &[&str]) {
        let error = self.noetl.fails(1, RUN);
        assert!(causes.iter().all(|cause| error.contains(cause)), "{error}");
    }

    fn follow(&self) -> Process {
        self.noetl.start("noetl", &["run", "p.yaml", "--follow"])
    }

    /// How many rows of a table have been read, which rises when it is copied.
    fn scans(&self, table: &str) -> u64 {
        // A session adds to the counts as it ends.
        let others = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'";
        noetl_testkit::wait_until("other sessions to end", || self.psql(others) == "1");
        let read = "SELECT seq_tup_read + coalesce(idx_tup_fetch, 0) FROM pg_stat_user_tables";
        self.psql(&format!("{read} WHERE relid = '{table}'::regclass")).parse().unwrap()
    }

    /// The rows that one relation has more often than the other, or why that cannot be said.
    fn difference(&self, a: &str, b: &str) -> String {
        let [a, b] = [a, b].map(|relation| format!("SELECT r::text FROM {relation} r"));
        let sql = format!(
            "SELECT left(r, 300) FROM (({a} EXCEPT ALL {b}) UNION ALL ({b} EXCEPT ALL {a})) d LIMIT 4"
        );
        self.postgres.try_psql(&sql).unwrap_or_else(|error| error)
    }

    #[track_caller]
    fn assert_same(&self, a: &str, b: &str) {
        assert_eq!(self.difference(a, b), "", "{a} and {b} differ");
    }
}

const EVERY_TYPE: &str = r#"
    CREATE TYPE mood AS ENUM ('calm', 'cross');
    CREATE TABLE things (id int PRIMARY KEY, b bool, i2 smallint, i8 bigint, r real, f float8,
        d numeric(12,3), n numeric, s text, v varchar(9), c char(3), y bytea, u uuid, j jsonb, day date,
        clock time, ts timestamp, tz timestamptz, span interval, ints int[], texts text[],
        prices numeric(6,2)[], m mood, moods mood[], ip inet, zoned timetz, bits varbit, range int4range);
    INSERT INTO things VALUES
        (1, true, -32768, 9223372036854775807, 0.1, 0.30000000000000004, 123456789.100,
         450000000000000000001.000000000000000000000000000001, E'tab\t line\n\r back\\slash \\N "é" 🦀',
         '\.', 'abc', '\x00ff5c', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11',
         '{"wei": 450000000000000000001, "x": [1.50, null, "\\\n"]}', '0044-03-15 BC', '24:00',
         '2024-02-29 23:59:59.999999', '1900-01-01 00:00+05:30', '-1 year 2 days -03:04:05.6',
         '{1,NULL}', '{"a,b","","NULL",NULL,"q\"\\"}', '{1.50}', 'cross', '{calm,cross}', '10.0.0.0/8',
         '12:00+02', '101', '[1,5)'),
        (2, false, 0, 0, 'NaN', '-Infinity', 0, 0, '', '', NULL, '', NULL, 'null', 'infinity', '00:00',
         '-infinity', 'infinity', '0', '{}', '{}', '{}', NULL, NULL, NULL, NULL, '', 'empty');
    INSERT INTO things (id) VALUES (3);
    CREATE TABLE typed (LIKE things);
    ALTER DATABASE postgres SET DateStyle = 'German';
    ALTER DATABASE postgres SET IntervalStyle = 'sql_standard';
    ALTER DATABASE postgres SET TimeZone = 'Asia/Kathmandu';
    ALTER DATABASE postgres SET bytea_output = 'escape';
"#;

#[test]
fn every_common_type_survives_from_either_source_to_a_sink() {
    let setup = Setup::new(
        EVERY_TYPE,
        "
- {step: read, kind: source, tool: {kind: postgres, query: 'SELECT * FROM things; -- all'}}
- {step: changes, kind: source, tool: {kind: postgres, table: things, cdc: true}}
- {step: queried, kind: table, upstream: read, primary_key: [id]}
- {step: captured, kind: table, upstream: changes}
- {step: to_typed, kind: sink, upstream: queried, tool: {kind: postgres, table: typed}}
- {step: to_new, kind: sink, upstream: captured, tool: {kind: postgres, table: made.things}}",
    );
    for change in ["", "UPDATE things SET b = NOT b, id = id + 10 * (id % 2)"] {
        setup.change_and_run(change);
        setup.assert_same("things", "typed");
        setup.assert_same("things", "made.things");
    }
    let types = "SELECT pg_typeof(d), pg_typeof(tz), pg_typeof(ints), pg_typeof(m) FROM made.things LIMIT 1";
    assert_eq!(setup.psql(types), "numeric|timestamp with time zone|integer[]|text");
}

#[test]
fn a_query_source_cannot_write_and_names_a_value_that_does_not_fit() {
    let setup = Setup::new("CREATE TABLE t AS SELECT 1 AS id", "");
    for (query, causes) in [
        ("DELETE FROM t RETURNING id", &["read-only"][..]),
        ("SELECT 1 AS id; COMMIT; DELETE FROM t", &["multiple commands"]),
        ("DELETE FROM t", &["must return rows"]),
        ("SELECT id FROM nothing", &["`read`", "\"nothing\" does not exist"]),
        ("SELECT 1 AS other", &["`id`", "other"]),
        ("SELECT unnest(ARRAY['1', 'x']) AS id", &["row 2, column `id`", "\"x\""]),
    ] {
        let source =
            format!("- {{step: read, kind: source, tool: {{kind: postgres, query: \"{query}\"}}}}");
        let table = "- {step: kept, kind: table, upstream: read, schema: [{id: int}]}";
        setup.noetl.write("p.yaml", format!("{source}\n{table}"));
        let error = setup.noetl.try_cli(RUN);
        assert!(
            error.code > 0 && causes.iter().all(|c| error.stderr.contains(c)),
            "{query}: {error:?}"
        );
    }
    assert_eq!(setup.psql("TABLE t"), "1");
}

#[test]
fn commands_run_around_the_pipeline_and_a_workload_value_stays_text() {
    let setup = Setup::new(
        "",
        r#"
apiVersion: noetl.io/v2
kind: Playbook
metadata: {name: p}
workload: {name: x}
workflow:
  - step: before
    tool: {kind: postgres, command: "CREATE TABLE t (name text); INSERT INTO t VALUES ('{{ workload.name }}')"}
  - {step: read, kind: source, tool: {kind: postgres, query: "SELECT name FROM t WHERE name = {{ workload.name }}"}}
  - {step: names, kind: table, upstream: read, primary_key: [name]}
  - {step: out, kind: sink, upstream: names, tool: {kind: postgres, table: copy}}
  - {step: after, tool: {kind: postgres, command: "INSERT INTO t SELECT upper(name) FROM copy"}}"#,
    );
    setup.noetl.cli(&["run", "p.yaml", "--set", r"name=o'\'); drop table t; --"]);
    assert_eq!(setup.psql("TABLE t"), "o'\\'); drop table t; --\nO'\\'); DROP TABLE T; --");
}
