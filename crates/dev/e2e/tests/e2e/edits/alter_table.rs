//! `ALTER TABLE` on the tables that SQL writes.

use noetl_testkit::Noetl;

use crate::serving::Sql;

#[test]
fn columns_are_added_renamed_and_dropped_under_views_and_indexes() {
    let noetl = Noetl::new();
    let mut server = noetl.serve();
    Sql::connect(&server.url()).script(
        "CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL, spare text DEFAULT 's')
         INSERT INTO t (id, n) VALUES (1, 10), (2, 20)
         CREATE MATERIALIZED VIEW total AS SELECT sum(n) AS n FROM t
         CREATE INDEX by_n ON t (n)
         ALTER TABLE t ADD COLUMN state text NOT NULL DEFAULT 'new'
         ALTER TABLE t ADD COLUMN state int !> 42701 state
         ALTER TABLE t ADD COLUMN IF NOT EXISTS state int
         ALTER TABLE t ADD COLUMN must int NOT NULL !> 23502 must
         INSERT INTO t (id, n) VALUES (3, 30)
         ALTER TABLE t RENAME COLUMN n TO amount
         ALTER TABLE t DROP COLUMN amount !> 2BP01 total
         ALTER TABLE t DROP COLUMN nothing !> 42703 nothing
         ALTER TABLE t DROP COLUMN spare
         UPDATE t SET amount = 5, state = 'old' WHERE amount = 10
         SELECT * FROM t ORDER BY id => 1|5|old; 2|20|new; 3|30|new
         SELECT * FROM total => 55
         CREATE TABLE bag (v int)
         INSERT INTO bag VALUES (1), (1)
         ALTER TABLE bag ADD w int DEFAULT 2
         INSERT INTO bag VALUES (3, 4)",
    );
    noetl.restart(&mut server);
    Sql::connect(&server.url()).script(
        "INSERT INTO t (id, amount) VALUES (4, 5)
         INSERT INTO t (id) VALUES (5) !> 23502 amount
         SELECT id, state FROM t WHERE amount = 5 ORDER BY id => 1|old; 4|new
         SELECT * FROM total => 60
         SELECT * FROM bag ORDER BY v => 1|2; 1|2; 3|4",
    );
}

#[test]
fn no_acknowledged_write_is_lost_while_a_table_is_altered() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let (url, mut sql) = (server.url(), Sql::connect(&server.url()));
    sql.run("CREATE TABLE t (id int PRIMARY KEY)");
    let written = std::thread::scope(|scope| {
        let altering = scope.spawn(|| {
            let mut sql = Sql::connect(&url);
            (0..4).for_each(|n| drop(sql.run(&format!("ALTER TABLE t ADD c{n} int DEFAULT 1"))));
        });
        let ids = (0..).take_while(|_| !altering.is_finished());
        ids.filter(|id| sql.try_run(&format!("INSERT INTO t (id) VALUES ({id})")).is_ok()).count()
    });
    assert_eq!(sql.run("SELECT count(*), sum(c0 * c3) FROM t"), format!("{written}|{written}"));
}
