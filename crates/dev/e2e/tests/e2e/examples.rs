//! The flights and facilities examples, embedded and on separate processes.

use std::fs;

use noetl_testkit::{Noetl, Postgres, in_repository};

fn with_flights() -> Noetl {
    let noetl = Noetl::new();
    for name in ["playbook.yaml", "flights.csv"] {
        noetl.write(name, fs::read(in_repository("examples/flights").join(name)).unwrap());
    }
    noetl
}

/// The example's own query, run by PostgreSQL on a file, as CSV lines.
fn postgres_delays(noetl: &Noetl, command: &str) -> Vec<String> {
    let postgres = Postgres::start();
    postgres.psql(
        "CREATE UNLOGGED TABLE flights (year int, month int, day int, dep_time int, sched_dep_time int,
         dep_delay int, arr_time int, sched_arr_time int, arr_delay int, carrier text, flight int,
         tailnum text, origin text, dest text, air_time int, distance int, hour int, minute int,
         time_hour timestamptz)",
    );
    postgres
        .psql(&format!("\\copy flights FROM PROGRAM '{command}' (FORMAT csv, HEADER, NULL 'NA')"));
    let playbook = noetl.read("playbook.yaml");
    let query = playbook.split("query: |").nth(1).unwrap().split("- step").next().unwrap();
    let rows = postgres.psql(&format!("{query} ORDER BY carrier"));
    rows.lines().map(|row| row.replace('|', ",")).collect()
}

/// PostgreSQL keeps the zeros that end an unconstrained `numeric`.
fn without_trailing_zeros(rows: Vec<String>) -> Vec<String> {
    rows.into_iter().map(|row| row.replace(".0,", ",")).collect()
}

fn report(noetl: &Noetl) -> Vec<String> {
    without_trailing_zeros(
        noetl.read("out/carrier_delays.csv").lines().skip(1).map(str::to_owned).collect(),
    )
}

#[test]
fn a_year_of_flights_gives_postgresqls_answer_and_a_second_run_doubles_nothing() {
    let noetl = with_flights();
    let year = in_repository("crates/dev/e2e/tests/data/flights.csv.gz");
    let expected =
        without_trailing_zeros(postgres_delays(&noetl, &format!("zcat {}", year.display())));
    assert_eq!(expected.len(), 16);

    let set = format!("flights={}", year.display());
    for rows_into_view in [336_776, 0] {
        noetl.cli(&["run", "playbook.yaml", "--set", &set, "--summary", "summary.json"]);
        assert_eq!(report(&noetl), expected);
        let summary: serde_json::Value = serde_json::from_str(&noetl.read("summary.json")).unwrap();
        assert_eq!(summary["status"], "completed");
        assert_eq!(summary["steps"][0]["rows_out"], 336_776);
        assert_eq!(summary["steps"][2]["rows_in"], rows_into_view);
    }
    assert_eq!(noetl.sql("SELECT count(*) FROM flights.flights"), ["336776"]);
}

#[test]
fn separate_processes_give_the_rows_of_an_embedded_run() {
    let print = ["run", "playbook.yaml", "--print", "carrier_delays", "--format", "csv"];
    let embedded = with_flights();
    let printed = embedded.cli(&print);
    assert!(
        printed.starts_with("carrier,flights,cancelled,late,mean_delay,worst_delay\n9E,"),
        "{printed}"
    );

    let clustered = with_flights();
    let server = clustered.cluster(2);
    assert_eq!(clustered.cli(&[&print[..], &["--server", &server.address]].concat()), printed);
    assert_eq!(report(&clustered), report(&embedded));
}

#[test]
fn the_facilities_example_keeps_a_postgres_table_current() {
    let postgres = Postgres::start();
    postgres.psql(&fs::read_to_string(in_repository("examples/facilities/setup.sql")).unwrap());
    let mut noetl = Noetl::new();
    noetl.set("NOETL_CREDENTIAL_PG_K8S", postgres.url());
    let playbook = in_repository("examples/facilities/facilities.yaml");
    let run = || {
        noetl.cli(&["run", playbook.to_str().unwrap()]);
        postgres.psql("SELECT * FROM pft_test_validation_log ORDER BY 1")
    };
    assert_eq!(run(), "1|10\n2|20\n3|30");

    postgres.psql(
        "UPDATE pft_test_patient_work_queue SET status = 'done' WHERE facility_mapping_id = 1",
    );
    postgres.psql("DELETE FROM pft_test_patient_work_queue WHERE facility_mapping_id = 3");
    assert_eq!(run(), "1|100\n2|20");
}
