//! MySQL and MariaDB as sources. A server is slow to make, so each goes through every case in turn.

use noetl_testkit::{Flavor, Mysql, Noetl};

const RUN: &[&str] = &["run", "p.yaml"];
const FRESH: &[&str] = &["run", "p.yaml", "--fresh"];

/// A column's type, a value, and that value in NoETL.
const VALUES: &[(&str, &str, &str)] = &[
    ("tinyint unsigned", "255", "255"),
    ("tinyint", "-128", "-128"),
    ("smallint unsigned", "65535", "65535"),
    ("mediumint", "-8388607", "-8388607"),
    ("mediumint unsigned", "16777215", "16777215"),
    ("int unsigned", "4294967295", "4294967295"),
    ("bigint", "-9223372036854775808", "-9223372036854775808"),
    ("bigint unsigned", "18446744073709551615", "18446744073709551615"),
    ("decimal(12,3)", "-0.050", "-0.050"),
    (
        "decimal(50,10)",
        "1000000000000000000000000000000000000001.5",
        "1000000000000000000000000000000000000001.5",
    ),
    ("float", "1.2345678", "1.2345678"),
    ("double", "0.30000000000000004", "0.30000000000000004"),
    ("bit(1)", "1", "t"),
    ("bit(10)", "b'1000000001'", "513"),
    ("bit(64)", "0xFFFFFFFFFFFFFFFF", "18446744073709551615"),
    ("year", "0", "0"),
    ("year", "2155", "2155"),
    ("date", "'1000-01-01'", "1000-01-01"),
    ("date", "'0000-00-00'", ""),
    ("datetime(6)", "'9999-12-31 23:59:59.999999'", "9999-12-31 23:59:59.999999"),
    ("datetime", "'0000-00-00 00:00:00'", ""),
    ("timestamp(3) NULL", "'2024-02-29 05:45:00.25'", "2024-02-29 00:00:00.25+00"),
    ("timestamp NULL", "0", ""),
    ("time", "'-838:59:59'", "-838:59:59"),
    ("time(1)", "'-00:00:00.5'", "-00:00:00.5"),
    ("time(4)", "'-25:01:02.0304'", "-25:01:02.0304"),
    ("time(6)", "'100:00:00.000001'", "100:00:00.000001"),
    ("char(100)", "'🦀 a  '", "🦀 a"),
    ("varchar(9) CHARSET latin1", "'é€'", "é€"),
    ("text CHARSET sjis", "'日本'", "日本"),
    ("varchar(300) CHARSET utf16", "'é🦀'", "é🦀"),
    ("binary(4)", "0x0100", r"\x01000000"),
    ("mediumblob", "0x00ff", r"\x00ff"),
    (r"enum('a','it''s é\\')", "2", r"it's é\"),
    ("enum('a')", "'invalid'", r#""""#),
    ("set('a','b','c','d','e','f','g','h','i')", "'i,a'", r#""a,i""#),
    (
        "json",
        "json_array(1.50, 18446744073709551615, -7, null, json_object())",
        r#""[1.50, 18446744073709551615, -7, null, {}]""#,
    ),
    ("int AS (id * 0 + 3) STORED", "DEFAULT", "3"),
    ("int", "NULL", ""),
];
const MARIADB_VALUES: &[(&str, &str, &str)] = &[
    ("uuid", "'123e4567-e89b-12d3-a456-426655440000'", "123e4567-e89b-12d3-a456-426655440000"),
    ("inet6", "'2001:db8::'", "2001:db8::"),
];

/// A folder whose playbook `p` captures a table as `kept`.
fn capturing(server: &Mysql, table: &str) -> Noetl {
    let mut noetl = Noetl::new().with(server.env());
    let playbook = format!(
        "- {{step: changes, kind: source, tool: {{kind: mysql, table: {table}, cdc: true}}}}
- {{step: kept, kind: table, upstream: changes}}"
    );
    noetl.set("NOETL_BARRIER_INTERVAL_MS", 50).write("p.yaml", playbook);
    noetl
}

#[track_caller]
fn assert_fails(noetl: &Noetl, cause: &str) {
    let error = noetl.fails(1, RUN);
    assert!(error.contains(cause), "{error}");
}

#[track_caller]
fn assert_run_gives_the_rows_of(noetl: &Noetl, server: &Mysql, table: &str, after: &str) {
    noetl.cli(RUN);
    let rows = server.sql(&format!("SELECT id, v FROM {table} ORDER BY 1, 2")).replace('|', ",");
    assert_eq!(
        noetl.sql("SELECT id, v FROM p.kept ORDER BY 1, 2").join("\n"),
        rows,
        "after {after}"
    );
}

fn a_value_is_the_same_in_a_copy_in_the_log_and_in_a_query(server: &Mysql, flavor: Flavor) {
    let values = [VALUES, if flavor == Flavor::Mariadb { MARIADB_VALUES } else { &[] }].concat();
    let list =
        |part: &dyn Fn(usize) -> String| (0..values.len()).map(part).collect::<Vec<_>>().join(",");
    let columns = list(&|at| format!("c{at} {}", values[at].0));
    let insert = |id: u32| {
        format!(
            "SET sql_mode = ''; INSERT INTO things VALUES ({id}, DEFAULT, {})",
            list(&|at| values[at].1.into())
        )
    };
    server.sql(&format!(
        "CREATE TABLE things (id int PRIMARY KEY, made int AS (id + 1), {columns}); {}",
        insert(1)
    ));
    let noetl = capturing(server, "things");
    let query = r#"
- {step: read, kind: source, tool: {kind: mysql, query: "SELECT * FROM things WHERE {{ \"a\\\\'\" }} <> 'a'"}}
- {step: queried, kind: table, upstream: read, primary_key: [id]}"#;
    noetl.write("p.yaml", noetl.read("p.yaml") + query);
    noetl.cli(RUN);
    server.sql(&format!("{}; UPDATE things SET id = 3 WHERE id = 2", insert(2)));
    assert!(!noetl.try_cli(RUN).stderr.contains("copied again"));
    let (names, row) = (list(&|at| format!("c{at}")), list(&|at| values[at].2.into()));
    for table in ["kept", "queried"] {
        assert_eq!(
            noetl.sql(&format!("SELECT {names} FROM p.{table}")),
            [row.clone(), row.clone()],
            "{table}"
        );
    }
}

fn changes_that_log_no_rows_are_repaired_and_others_cause_no_copy(server: &Mysql) {
    server.sql("CREATE TABLE t (id int PRIMARY KEY, v varchar(9)); INSERT INTO t VALUES (1, 'a'), (2, 'b')");
    let noetl = capturing(server, "shop.t");
    noetl.cli(RUN);
    server.sql(
        "ALTER TABLE t ADD more int DEFAULT 1, ADD INDEX (v); CREATE TABLE u SELECT * FROM t; TRUNCATE u;
         XA START 'no'; DELETE FROM t; XA END 'no'; XA PREPARE 'no'; XA ROLLBACK 'no'; FLUSH BINARY LOGS;
         BEGIN; UPDATE t SET v = 'A' WHERE id = 1; SAVEPOINT s; DELETE FROM t; ROLLBACK TO s; COMMIT",
    );
    let log = noetl.try_cli(RUN).stderr;
    assert!(log.contains("new column `more`") && !log.contains("copied again"), "{log}");
    for change in [
        "SELECT 1",
        "SET binlog_format = STATEMENT; UPDATE t SET v = concat(v, 's')",
        "SET binlog_row_image = MINIMAL; UPDATE t SET id = id + 10",
        "XA START 'x'; INSERT INTO t (id, v) VALUES (3, 'x'); XA END 'x'; XA PREPARE 'x'; XA COMMIT 'x'",
        "CREATE TABLE _t_new (v varchar(9), id int PRIMARY KEY); INSERT INTO _t_new SELECT upper(v), id FROM t;
         RENAME TABLE t TO _t_old, _t_new TO t; DELETE FROM t WHERE id = 3",
        "TRUNCATE t; INSERT INTO t VALUES ('z', 4)",
    ] {
        server.sql(change);
        assert_run_gives_the_rows_of(&noetl, server, "t", change);
    }
    server.sql("DROP TABLE t");
    assert_fails(&noetl, "does not exist");
}

fn a_large_table_is_copied_in_ranges(server: &Mysql) {
    let double = "INSERT INTO large SELECT concat(id, 'a#'), v FROM large;";
    let double: String =
        ('a'..='n').map(|letter| double.replace("a#", &letter.to_string())).collect();
    server.sql(&format!(
        "CREATE TABLE large (id varchar(40) PRIMARY KEY, v text); INSERT INTO large VALUES ('É', repeat('x', 600));
         {double} ANALYZE TABLE large"
    ));
    let noetl = capturing(server, "large");
    noetl.cli(RUN);
    assert_eq!(noetl.sql("SELECT count(*) FROM p.kept"), ["16384"]);
}

fn cascades_are_captured_or_refused(server: &Mysql, flavor: Flavor) {
    server.sql(
        "CREATE TABLE parent (id int PRIMARY KEY); INSERT INTO parent VALUES (1), (2);
         CREATE TABLE child (id int PRIMARY KEY, v int, FOREIGN KEY (v) REFERENCES parent (id) ON DELETE CASCADE);
         INSERT INTO child VALUES (1, 1), (2, 2); CREATE TABLE old (id int PRIMARY KEY) ENGINE = MyISAM",
    );
    assert_fails(&capturing(server, "old"), "not an ordinary InnoDB table");
    let noetl = capturing(server, "child");
    if flavor == Flavor::Mariadb {
        return assert_fails(&noetl, "CASCADE");
    }
    noetl.cli(RUN);
    server.sql("DELETE FROM parent WHERE id = 1");
    assert_run_gives_the_rows_of(&noetl, server, "child", "a cascade");
}

fn the_statements_of_doctor_are_enough_and_a_purged_log_stops_the_capture(server: &Mysql) {
    server.sql(
        "CREATE TABLE bag (id int, v int); INSERT INTO bag VALUES (1, 1), (1, 1); SET GLOBAL binlog_row_image = MINIMAL;
         CREATE USER reader@'127.0.0.1' IDENTIFIED BY 'p@ss'; GRANT SELECT ON parent TO reader@'127.0.0.1'",
    );
    let mut noetl = capturing(server, "bag");
    noetl.set("NOETL_CREDENTIAL_MYSQL", server.url().replace("root", "reader:p%40ss"));
    for _ in 0..2 {
        let report = noetl.try_cli(&["doctor", "p.yaml"]).stdout;
        let statements = report.lines().filter(|line| line.ends_with(';') && !line.contains(": "));
        server.sql(&statements.collect::<String>());
    }
    noetl.cli(&["doctor", "p.yaml"]);
    for change in ["SELECT 1", "INSERT INTO bag VALUES (1, 1); UPDATE bag SET v = 2 LIMIT 1"] {
        server.sql(change);
        assert_run_gives_the_rows_of(&noetl, server, "bag", change);
    }
    server.sql("DELETE FROM bag LIMIT 1; FLUSH BINARY LOGS");
    noetl_testkit::wait_until("the purge", || {
        let logs = server.sql("SHOW BINARY LOGS");
        let newest = logs.lines().last().unwrap().split('|').next().unwrap();
        server.sql(&format!("PURGE BINARY LOGS TO '{newest}'; SHOW BINARY LOGS")).lines().count()
            == 1
    });
    assert_fails(&noetl, "has purged binary logs");
    noetl.cli(FRESH);
    assert_run_gives_the_rows_of(&noetl, server, "bag", "--fresh");
}

fn tls_options_are_honoured_or_refused(server: &Mysql, flavor: Flavor) {
    let mut noetl = Noetl::new();
    noetl.write("p.yaml", "- {step: read, kind: source, tool: {kind: mysql, query: SELECT 1 AS id}}\n- {step: kept, kind: table, upstream: read}");
    let [ours, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap());
    noetl.write("other.pem", other.cert.pem());
    let [certificate, key] =
        [("ours.pem", ours.cert.pem()), ("key.pem", ours.signing_key.serialize_pem())]
            .map(|(name, text)| noetl.write(name, text).display().to_string());
    let has_tls = flavor == Flavor::Mysql;
    if has_tls {
        server.sql(&format!("SET GLOBAL ssl_ca = NULL, ssl_cert = '{certificate}', ssl_key = '{key}'; ALTER INSTANCE RELOAD TLS"));
    }
    for (host, options, works) in [
        ("127.0.0.1", "ssl-mode=DISABLED", true),
        ("127.0.0.1", "ssl-mode=REQUIRED", has_tls),
        ("localhost", "ssl-ca=ours.pem", has_tls),
        ("127.0.0.1", "ssl-ca=ours.pem", false),
        ("localhost", "ssl-ca=other.pem", false),
        ("localhost", "ssl-ca=ours.pem&ssl-mode=REQUIRED", false),
        ("localhost", "useSSL=true", false),
    ] {
        let url = format!("{}?{options}", server.url().replace("127.0.0.1", host));
        let finished = noetl.set("NOETL_CREDENTIAL_MYSQL", url).try_cli(RUN);
        assert_eq!(finished.code == 0, works, "{host} {options}: {finished:?}");
    }
}

fn every_case(flavor: Flavor) {
    let server = Mysql::start(flavor);
    a_value_is_the_same_in_a_copy_in_the_log_and_in_a_query(&server, flavor);
    changes_that_log_no_rows_are_repaired_and_others_cause_no_copy(&server);
    a_large_table_is_copied_in_ranges(&server);
    cascades_are_captured_or_refused(&server, flavor);
    the_statements_of_doctor_are_enough_and_a_purged_log_stops_the_capture(&server);
    tls_options_are_honoured_or_refused(&server, flavor);
}

#[test]
fn mysql_is_read_and_captured() {
    noetl_testkit::needs!("mysqld");
    every_case(Flavor::Mysql);
}

#[test]
fn mariadb_is_read_and_captured() {
    every_case(Flavor::Mariadb);
}

#[test]
fn a_capture_goes_on_from_a_new_primary_unless_that_is_behind() {
    noetl_testkit::needs!("mysqld");
    for (flavor, replicate) in [
        (
            Flavor::Mysql,
            "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_USER = 'root', SOURCE_AUTO_POSITION = 1, SOURCE_PORT",
        ),
        (
            Flavor::Mariadb,
            "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_USER = 'root', MASTER_USE_GTID = slave_pos, MASTER_PORT",
        ),
    ] {
        let [old, new] = [flavor; 2].map(Mysql::start);
        let catch_up = |rows: &str| {
            new.sql("START REPLICA");
            noetl_testkit::wait_until("the replica", || {
                new.try_sql("SELECT count(*) FROM t").is_ok_and(|n| n == rows)
            });
            new.sql("STOP REPLICA");
        };
        new.sql(&format!("{replicate} = {}", old.port()));
        old.sql("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1)");
        catch_up("1");
        old.sql("INSERT INTO t VALUES (2, 2)");
        let mut noetl = capturing(&old, "t");
        noetl.cli(RUN);
        noetl.set("NOETL_CREDENTIAL_MYSQL", new.url());
        assert_fails(&noetl, "lacks transactions that were captured");

        old.sql("INSERT INTO t VALUES (3, 3)");
        catch_up("3");
        old.stop();
        new.sql("UPDATE t SET v = 0 WHERE id = 1");
        let log = noetl.try_cli(RUN).stderr;
        assert!(!log.contains("copied again"), "{log}");
        assert_run_gives_the_rows_of(&noetl, &new, "t", "a change of primary");
    }
}
