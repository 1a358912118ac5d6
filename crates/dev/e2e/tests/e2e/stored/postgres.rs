//! Captures and sinks, with what the release left in PostgreSQL and in the other targets.

use std::{net::TcpStream, process::Command};

use noetl_testkit::{Noetl, Postgres, Process, free_port, wait_until};

use super::{appended, rows, run, stored_file, unpack};

fn with_postgres(archive: &str) -> (Noetl, Postgres) {
    let postgres = Postgres::from_archive(&stored_file("0.1.0-postgres.tar.xz"));
    (unpack(archive).with(postgres.env()), postgres)
}

/// PostgreSQL's rows in the form that [`rows`] gives.
fn target(postgres: &Postgres, query: &str) -> String {
    let output = postgres.psql(query).replace('|', ",");
    let mut rows: Vec<_> = output.lines().collect();
    rows.sort_unstable();
    rows.join(" ")
}

#[test]
fn a_capture_of_two_tables_goes_on_from_its_slots() {
    noetl_testkit::needs!("postgres15");
    let (noetl, postgres) = with_postgres("0.1.0-capture.tar.xz");
    assert_eq!(rows(&noetl, "SELECT * FROM shop.spent"), "Ada,2550.00 Edsger,7.00 Grace,2500.00");
    // The slots carry nothing of this update, so only a second copy of the table could bring it.
    postgres.psql(
        "SELECT pubname AS name FROM pg_publication_tables WHERE tablename = 'customers' \\gset
         ALTER PUBLICATION :name SET (publish = 'insert');
         UPDATE customers SET name = 'copied again' WHERE id = 1;
         ALTER PUBLICATION :name SET (publish = 'insert, update, delete, truncate');
         INSERT INTO orders VALUES (102, 3, 1)",
    );

    // A server takes up the execution that was following the tables.
    let server = noetl.serve();
    let caught_up = "Ada,2550.00 Edsger,9.00 Grace H,2499.00";
    wait_until("the changes made since", || target(&postgres, "TABLE spent") == caught_up);
    drop(server);
    assert_eq!(postgres.psql("SELECT count(*) FROM starts"), "1", "the plain step ran once");

    postgres
        .psql("BEGIN; DELETE FROM customers WHERE id = 3; DELETE FROM orders WHERE id > 100; END");
    run(&noetl, &["shop.yaml"]);
    assert_eq!(target(&postgres, "TABLE spent"), "Ada,2550.00 Grace H,2499.00");
    let orders = "SELECT * FROM orders";
    assert_eq!(rows(&noetl, orders), target(&postgres, orders));
    assert_eq!(
        target(&postgres, "SELECT _op, count(*) FROM order_log GROUP BY 1"),
        "delete,4 insert,103"
    );

    let counts = "SELECT (SELECT count(*) FROM pg_replication_slots), count(*) FROM pg_publication";
    assert_eq!(postgres.psql(counts), "1|1");
    noetl.sql("DROP SCHEMA shop");
    let left =
        "SELECT slot_name FROM pg_replication_slots UNION SELECT pubname FROM pg_publication";
    assert_eq!(postgres.psql(left), "");
}

#[test]
fn exactly_once_sinks_do_not_repeat_a_batch_that_was_never_acknowledged() {
    noetl_testkit::needs!("postgres15");
    let (noetl, postgres) = with_postgres("0.1.0-sinks.tar.xz");
    let port = free_port();
    let mut command = Command::new("python3");
    command.arg(stored_file("webhook.py")).args([&port.to_string(), "requests.txt"]);
    command.current_dir(noetl.dir());
    let mut webhook = Process::start(command, &noetl.dir().join("webhook.log"));
    webhook.wait_until("the webhook", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    // Writing either batch to the upsert target again would undo this.
    postgres.psql("UPDATE stock_now SET n = -n WHERE id > 2");

    let setting = format!("webhook=http://127.0.0.1:{port}");
    run(&noetl, &["deliver.yaml", "--set", &setting]);
    noetl.sql("INSERT INTO stock VALUES (5, 50)");
    run(&noetl, &["deliver.yaml", "--set", &setting]);

    assert_eq!(target(&postgres, "TABLE stock_now"), "1,11 3,-30 4,-40 5,50");
    assert_eq!(target(&postgres, "TABLE deliver.stock"), "1,11 3,30 4,40 5,50");
    let changes = "1,10,delete 1,10,insert 1,11,insert 2,20,delete 2,20,insert 3,30,insert \
                   4,40,insert 5,50,insert";
    assert_eq!(target(&postgres, "SELECT id, n, _op FROM stock_log"), changes);
    assert_eq!(appended(&noetl.read("stock.csv")), changes);

    // A request may come twice, but then with the same key and the same body.
    let requests = noetl.read("requests.txt");
    let mut requests: Vec<_> = requests.lines().map(|line| line.split_once(' ').unwrap()).collect();
    requests.dedup();
    let mut posted = Vec::new();
    for (_, body) in &requests {
        let list: Vec<serde_json::Value> = serde_json::from_str(body).unwrap();
        let text = |row: &serde_json::Value| format!("{},{},{}", row["id"], row["n"], row["_op"]);
        posted.extend(list.iter().map(|row| text(row).replace('"', "")));
    }
    posted.sort();
    assert_eq!(posted.join(" "), changes);
    requests.sort_unstable();
    assert!(requests.windows(2).all(|pair| pair[0].0 != pair[1].0), "{requests:?}");
}

#[test]
fn a_drain_resumes_in_the_middle_of_a_pass() {
    noetl_testkit::needs!("postgres15");
    let (noetl, postgres) = with_postgres("0.1.0-queue.tar.xz");
    assert_eq!(target(&postgres, "TABLE jobs"), "3 4 5 6");
    run(&noetl, &["drain.yaml"]);
    assert_eq!(rows(&noetl, "SELECT count(*) FROM noetl.execution"), "1");
    assert_eq!(target(&postgres, "TABLE jobs"), "");
    assert_eq!(target(&postgres, "SELECT square FROM jobs_done"), "1 16 25 36 4 9");
}
