//! A worker that is frozen, and stays so.

use noetl_testkit::{Cluster, Noetl, WORKERS, wait_until};
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row, raw_sql};

#[test]
fn a_write_to_a_frozen_owner_ends_when_meta_gives_that_worker_up() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_PARALLELISM", 1);
    let mut cluster = Cluster::start(noetl, None);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let ask = |url: &str, sql: &str| {
        runtime.block_on(async {
            raw_sql(AssertSqlSafe(sql)).fetch_all(&mut PgConnection::connect(url).await?).await
        })
    };
    ask(&cluster.url(WORKERS.start), "CREATE TABLE t (id int PRIMARY KEY)").unwrap();

    // One of the three owns the table, and keeps it until it is frozen.
    let mut errors = Vec::new();
    for (turn, frozen) in WORKERS.enumerate() {
        let url = cluster.url(WORKERS.start + (turn + 1) % WORKERS.len());
        let insert = format!("INSERT INTO t VALUES ({turn})");
        wait_until("a write", || ask(&url, &insert).is_ok());
        cluster.freeze(frozen);
        wait_until("a write", || {
            ask(&url, &insert).map_err(|e| errors.push(e.to_string())).is_ok()
        });
        let counted = ask(&url, "SELECT count(*) FROM t").unwrap();
        assert_eq!(counted[0].get::<i64, _>(0), turn as i64 + 1);
        cluster.revive();
        wait_until("it to join again", || cluster.noetl.status("worker").len() == WORKERS.len());
    }
    let given_up = |error: &String| error.contains("unknown") && error.contains("left the cluster");
    assert!(errors.iter().any(given_up), "{errors:?}");
}
