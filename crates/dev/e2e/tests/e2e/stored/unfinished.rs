//! Work that a crash cut short.

use noetl_testkit::wait_until;

use super::{rows, run, unpack};

#[test]
fn an_execution_resumes_in_the_middle_of_its_file() {
    let noetl = unpack("0.1.0-execution.tar.xz");
    let committed: u64 = rows(&noetl, "SELECT sum(c) FROM load.totals").parse().unwrap();
    assert!((1..1_000_000).contains(&committed), "{committed} rows were committed");

    // Counts are committed with the rows, so any row read twice would show.
    assert_eq!(run(&noetl, &["load.yaml"])["raw"], 1_000_000);
    assert_eq!(rows(&noetl, "SELECT count(*) FROM noetl.execution"), "1");
    assert_eq!(rows(&noetl, "SELECT * FROM load.newest"), "0,6 1,7 2,8 3,9");
    assert_eq!(
        noetl.read("report.csv"),
        "k,c,s\n0,250000,1000000\n1,250000,1250000\n2,250000,1000000\n3,250000,1250000\n"
    );
}

#[test]
fn a_partly_filled_view_takes_the_rest_of_its_rows() {
    let noetl = unpack("0.1.0-backfill.tar.xz");
    let server = noetl.serve();
    let sql =
        |query| noetl.try_cli(&["sql", query, "--format", "csv", "--server", &server.address]);
    assert_eq!(sql("DELETE FROM t WHERE id > 1000").code, 0);
    wait_until("the view to fill", || sql("SELECT * FROM slow").stdout == "n,ids\n1000,500500\n");
}
