//! Random transactions, DDL and crashes on both sides of a capture. Every version of a view must be
//! some committed state of the source, and the target must end equal to it.

use std::{collections::HashSet, thread, time::Duration};

use noetl_testkit::{Flavor, Mysql, Noetl, Postgres};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

const ROUNDS: usize = 24;
const TABLES: &str =
    "CREATE TABLE a (id int PRIMARY KEY, n int); CREATE TABLE b (id int PRIMARY KEY, n int);
    CREATE TABLE bag (n int); INSERT INTO a VALUES (1, 1); INSERT INTO bag VALUES (1), (1);";
/// One row that tells the states of the three tables apart.
const DIGEST: &str = "SELECT count(*) AS size, coalesce(sum(x), 0) AS x, coalesce(sum(y), 0) AS y \
    FROM (SELECT id * n AS x, 0 AS y FROM a UNION ALL SELECT 0, id * n FROM b UNION ALL SELECT n, -n FROM bag) parts";
const VERSIONS: &str = "SELECT size, x::bigint, y::bigint FROM versions WHERE _op = 'insert'";

enum Upstream {
    Postgres(Postgres),
    Mysql(Mysql),
}

impl Upstream {
    fn sql(&self, sql: &str) -> String {
        match self {
            Self::Postgres(server) => server.psql(sql),
            Self::Mysql(server) => server.sql(sql),
        }
    }

    /// Each statement commits by itself.
    fn ddl(&self, round: usize, random: &mut StdRng) -> Vec<String> {
        let common = [
            format!("ALTER TABLE a ADD c{round} int DEFAULT {round}"),
            "TRUNCATE bag".into(),
            "TRUNCATE b".into(),
        ];
        let own = match self {
            Self::Postgres(_) => [
                "ALTER TABLE a ALTER n TYPE bigint USING n + 1".into(),
                format!(
                    "ALTER TABLE b ADD c{round} text DEFAULT 'x'; ALTER TABLE b RENAME c{round} TO d{round}"
                ),
                "VACUUM FULL a; ALTER TABLE bag ALTER n TYPE int USING n + 1".into(),
            ],
            Self::Mysql(_) => [
                "ALTER TABLE a MODIFY n bigint".into(),
                format!(
                    "ALTER TABLE b ADD c{round} int DEFAULT 7 FIRST; ALTER TABLE b RENAME COLUMN c{round} TO d{round}"
                ),
                "CREATE TABLE _b LIKE b; INSERT INTO _b SELECT * FROM b WHERE id % 5 > 0; \
                 RENAME TABLE b TO _old, _b TO b; DROP TABLE _old"
                    .into(),
            ],
        };
        [common, own].concat().choose(random).unwrap().split("; ").map(str::to_owned).collect()
    }
}

fn transaction(random: &mut StdRng, last_id: &mut u32) -> String {
    let mut statements = String::new();
    for _ in 0..random.random_range(2..6) {
        let (table, n) = (["a", "b"].choose(random).unwrap(), random.random_range(0..7));
        *last_id += 1;
        statements += &match random.random_range(0..9) {
            0..3 => format!("INSERT INTO {table} (id, n) VALUES ({last_id}, {n});"),
            3 => format!(
                "UPDATE a SET n = n - 1 WHERE id % 7 = {n}; UPDATE b SET n = n + 1 WHERE id % 7 = {n};"
            ),
            4 => format!("UPDATE {table} SET id = -id WHERE id % 7 = {n};"),
            5 => format!("DELETE FROM {table} WHERE id % 23 = {n};"),
            6 => format!("INSERT INTO bag VALUES ({n}), ({n});"),
            7 => format!("UPDATE bag SET n = n + 1 WHERE n = {n};"),
            _ => format!("DELETE FROM bag WHERE n = {n};"),
        };
    }
    format!("BEGIN; {statements} {}", if random.random_ratio(1, 8) { "ROLLBACK" } else { "COMMIT" })
}

fn campaign(upstream: &Upstream, seed: u64) {
    let seed = std::env::var("NOETL_TEST_SEED").map_or(seed, |seed| seed.parse().unwrap());
    let (mut random, target) = (StdRng::seed_from_u64(seed), Postgres::start());
    upstream.sql(TABLES);
    let url = match upstream {
        Upstream::Postgres(server) => {
            server.psql("ALTER TABLE bag REPLICA IDENTITY FULL");
            server.url()
        }
        Upstream::Mysql(server) => server.url(),
    };
    let mut noetl = Noetl::new().with(target.env());
    noetl.set("NOETL_CREDENTIAL_SHOP", url).set("NOETL_BARRIER_INTERVAL_MS", 20);
    noetl.cli(&["init", "--from", "shop", "--to", "postgres"]);
    let view = format!(
        "  - {{step: digest, kind: mv, upstream: [a, b, bag], query: '{DIGEST}'}}
  - {{step: log, kind: sink, upstream: digest, mode: append, tool: {{kind: postgres, table: versions}}}}"
    );
    noetl.write("playbook.yaml", noetl.read("playbook.yaml") + &view);

    let follow = || noetl.start("noetl", &["run", "playbook.yaml", "--follow"]);
    let (mut states, mut last_id) = (HashSet::from([upstream.sql(DIGEST)]), 1);
    let mut commit = |statements: Vec<String>| {
        let script: String = statements.iter().map(|sql| format!("{sql}; {DIGEST};")).collect();
        states.extend(upstream.sql(&script).lines().map(str::to_owned));
    };
    let mut run = follow();
    for round in 0..ROUNDS {
        commit((0..10).map(|_| transaction(&mut random, &mut last_id)).collect());
        match (random.random_range(0..12), upstream) {
            (0..4, _) => commit(upstream.ddl(round, &mut random)),
            (4..6, _) => {
                run.wait_until("proof that it runs", || true);
                drop(run);
                run = follow();
            }
            (6, Upstream::Postgres(server)) => server.restart(),
            (6, Upstream::Mysql(server)) => server.restart(),
            (7, _) => target.restart(),
            _ => {}
        }
        thread::sleep(Duration::from_millis(random.random_range(0..400)));
        if round % 4 == 3 {
            let now = upstream.sql(DIGEST);
            run.wait_until(&format!("round {round} of seed {seed}"), || {
                target.try_psql(VERSIONS).is_ok_and(|all| all.lines().any(|version| version == now))
            });
        }
    }
    let queries = ["a ORDER BY id", "b ORDER BY id", "bag ORDER BY n"]
        .map(|rest| format!("SELECT * FROM {rest};"));
    // A column that is added in the middle comes last in a target.
    let unordered = |rows: String| -> Vec<Vec<String>> {
        let mut rows: Vec<Vec<_>> =
            rows.lines().map(|row| row.split('|').map(str::to_owned).collect()).collect();
        rows.iter_mut().for_each(|row| row.sort());
        rows
    };
    let expected = unordered(upstream.sql(&queries.concat()));
    run.wait_until(&format!("the target to equal the source (seed {seed})"), || {
        target.try_psql(&queries.concat()).is_ok_and(|rows| unordered(rows) == expected)
    });
    let versions = target.psql(VERSIONS);
    let torn: Vec<_> = versions.lines().filter(|version| !states.contains(*version)).collect();
    assert!(torn.is_empty(), "seed {seed}: {torn:?} of {versions}");
}

#[test]
fn from_debians_postgresql() {
    campaign(&Upstream::Postgres(Postgres::start()), 1);
}

#[test]
fn from_postgresql_18() {
    noetl_testkit::needs!("postgres18");
    campaign(&Upstream::Postgres(Postgres::start_version("18")), 2);
}

#[test]
fn from_mysql() {
    noetl_testkit::needs!("mysqld");
    campaign(&Upstream::Mysql(Mysql::start(Flavor::Mysql)), 3);
}

#[test]
fn from_mariadb() {
    campaign(&Upstream::Mysql(Mysql::start(Flavor::Mariadb)), 4);
}
