//! Parquet from and for DuckDB and pyarrow.

use std::{fs, process::Command};

use noetl_testkit::{Noetl, program};

use super::{RUN, assert_has, playbook, rows};

const READ: &str = "
- {step: file, kind: source, tool: {kind: file, path: 'in*.parquet'}}
- {step: t, kind: table, upstream: file}
";

fn output_of(noetl: &Noetl, command: &mut Command) -> String {
    let output = command.current_dir(noetl.dir()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
}

pub(super) fn duckdb(noetl: &Noetl, sql: &str) -> String {
    output_of(noetl, Command::new(program("duckdb")).args(["-list", "-noheader", "-c", sql]))
}

fn pyarrow(noetl: &Noetl, script: &str) -> String {
    let imports = "import pyarrow as pa, pyarrow.parquet as pq\nfrom decimal import Decimal\n";
    let mut python = Command::new(program("gcp-storage-emulator").with_file_name("python3"));
    output_of(noetl, python.args(["-c", &format!("{imports}{script}")]))
}

/// Column `cN` of the one row must have the type and the value that case N expects.
fn assert_reads(noetl: &Noetl, cases: &[(&str, &str)]) {
    noetl.cli(&RUN);
    let types = noetl.sql(
        "SELECT data_type FROM information_schema.columns WHERE table_name = 't' ORDER BY ordinal_position",
    );
    let values: Vec<_> = (0..cases.len()).map(|n| format!("c{n}::text AS c{n}")).collect();
    let query = format!("SELECT {} FROM p.t", values.join(", "));
    let printed: serde_json::Value =
        serde_json::from_str(&noetl.cli(&["sql", &query, "--format", "json"])).unwrap();
    let value = |n: usize| printed[format!("c{n}")].as_str().unwrap_or("NULL");
    let found: Vec<_> = types.iter().zip(0..).map(|(ty, n)| format!("{ty} {}", value(n))).collect();
    let wrong: Vec<_> = cases.iter().zip(&found).filter(|(case, own)| **own != case.1).collect();
    assert!(wrong.is_empty() && found.len() == cases.len(), "{wrong:#?}");
}

#[test]
fn each_of_duckdbs_types_has_its_value() {
    noetl_testkit::needs!("duckdb");
    let cases = [
        ("255::utinyint", "smallint 255"),
        ("18446744073709551615::ubigint", "numeric 18446744073709551615"),
        ("-1.25::decimal(38,2)", "numeric -1.25"),
        ("interval '14 months 3 days 4.5 seconds'", "interval 1 year 2 mons 3 days 00:00:04.5"),
        ("'infinity'::date", "date infinity"),
        ("'-infinity'::date", "date -infinity"),
        ("'-infinity'::timestamp", "timestamp without time zone -infinity"),
        ("'infinity'::timestamp_ns", "timestamp without time zone infinity"),
        (
            "'2024-01-01 10:00:00+02'::timestamptz",
            "timestamp with time zone 2024-01-01 08:00:00+00",
        ),
        ("'24:00'::time", "time without time zone 24:00:00"),
        ("'b'::enum('a', 'b')", "text b"),
        ("'{\"k\":1}'::json", "jsonb {\"k\": 1}"),
        ("repeat('a', 32)::uuid", "uuid aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"),
        ("'\\xFF'::blob", "bytea \\xff"),
        ("[1, NULL]", "ARRAY {1,NULL}"),
        ("[[1], []]", "jsonb [[1], []]"),
        (
            "{'on': date '2024-01-02', 'span': interval 2 day}",
            r#"jsonb {"on": "2024-01-02", "span": "2 days"}"#,
        ),
        ("map {'k': 1}", "jsonb {\"k\": 1}"),
    ];
    let items: Vec<_> =
        cases.iter().zip(0..).map(|(own, n)| format!("{} AS c{n}", own.0)).collect();
    let noetl = playbook(READ, None);
    duckdb(
        &noetl,
        &format!("COPY (SELECT {}) TO 'in.parquet' (COMPRESSION brotli)", items.join(", ")),
    );
    assert_reads(&noetl, &cases);
}

#[test]
fn each_of_arrows_types_has_its_value() {
    let cases = [
        ("[1.5], pa.float16()", "real 1.5"),
        ("[b'sixteen bytes ..'], pa.binary(16)", "bytea \\x7369787465656e206279746573202e2e"),
        (
            "[Decimal('1e39')], pa.decimal256(50, 2)",
            "numeric 1000000000000000000000000000000000000000",
        ),
        ("['a'], pa.dictionary(pa.int8(), pa.string())", "text a"),
        ("['a'], pa.large_string()", "text a"),
        ("[[1, 2]], pa.list_(pa.int8(), 2)", "ARRAY {1,2}"),
        ("[1500], pa.time32('ms')", "time without time zone 00:00:01.5"),
        ("[86400000], pa.date64()", "date 1970-01-02"),
        ("[253402214400], pa.timestamp('s')", "timestamp without time zone 9999-12-31 00:00:00"),
    ];
    let columns: Vec<_> =
        cases.iter().zip(0..).map(|(own, n)| format!("'c{n}': pa.array({})", own.0)).collect();
    for options in ["", "flavor='spark'", "version='1.0', use_compliant_nested_type=False"] {
        let (noetl, table) = (playbook(READ, None), columns.join(", "));
        pyarrow(&noetl, &format!("pq.write_table(pa.table({{{table}}}), 'in.parquet', {options})"));
        assert_reads(&noetl, &cases);
    }
}

#[test]
fn a_page_that_fails_its_checksum_is_an_error() {
    let noetl = playbook(READ, None);
    let options = "compression='none', use_dictionary=False, write_statistics=False, write_page_checksum=True";
    pyarrow(
        &noetl,
        &format!("pq.write_table(pa.table({{'s': ['right']}}), 'in.parquet', {options})"),
    );
    let mut file = fs::read(noetl.dir().join("in.parquet")).unwrap();
    let at = file.windows(5).position(|own| own == b"right").unwrap();
    file[at] = b'f';
    noetl.write("in.parquet", file);
    assert_has(&noetl.fails(1, &RUN), "checksum");
}

#[test]
fn a_column_is_null_in_the_files_that_lack_it_unless_all_do() {
    noetl_testkit::needs!("duckdb");
    let noetl = playbook(&READ.replace("file}", "file, schema: {id: int, extra: text}}"), None);
    duckdb(&noetl, "COPY (SELECT 1 AS id) TO 'in1.parquet'");
    assert_has(&noetl.fails(1, &RUN), "no column `extra`");
    duckdb(&noetl, "COPY (SELECT 'x' AS extra, 2 AS id) TO 'in2.parquet'");
    noetl.cli(&RUN);
    assert_eq!(rows(&noetl, "SELECT * FROM p.t ORDER BY 1"), "1, 2,x");
}

#[test]
fn what_is_written_reads_back_exactly_in_other_tools() {
    noetl_testkit::needs!("duckdb");
    let steps = r#"
- {step: file, kind: source, tool: {kind: file, path: in.csv}}
- {step: t, kind: table, upstream: file, schema: {n: numeric, u: uuid, j: jsonb, d: date}}
- {step: out, kind: sink, upstream: t, mode: upsert, tool: {kind: file, path: o.parquet}}
"#;
    let (noetl, uuid) = (playbook(steps, None), "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11");
    let number = "123456789012345678901.00000000000000001";
    noetl.write("in.csv", format!("n,u,j,d\n{number},{uuid},[1],-infinity\n"));
    noetl.cli(&RUN);
    assert_eq!(
        duckdb(&noetl, "SELECT *, typeof(n), typeof(u), typeof(j) FROM 'o.parquet'"),
        format!("{number}|{uuid}|[1]|-infinity|DECIMAL(38,17)|UUID|JSON")
    );
    let script = "t = pq.read_table('o.parquet')\nprint(t['n'][0], t['u'][0].as_py(), t['j'].type)";
    assert_eq!(pyarrow(&noetl, script), format!("{number} {uuid} extension<arrow.json>"));
}
