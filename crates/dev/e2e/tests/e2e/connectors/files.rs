//! File sources, with `load` and `on_error`.

use super::{RUN, assert_has, playbook, rows};

const LOAD: &str = "
- {step: file, kind: source, tool: {kind: file, path: in.csv}}
- {step: mirror, kind: table, upstream: file, primary_key: [id]}
- {step: upsert, kind: table, upstream: file, primary_key: [id], load: upsert}
";

#[test]
fn mirror_deletes_what_a_read_lacks_but_not_everything_and_upsert_keeps_it() {
    let noetl = playbook(LOAD, None);
    let tables = || {
        ["mirror", "upsert"]
            .map(|table| rows(&noetl, &format!("SELECT * FROM p.{table} ORDER BY 1")))
    };
    for file in ["id,v\n1,a\n2,b\n", "id,v\n2,c\n3,d\n2,e\n"] {
        noetl.write("in.csv", file);
        noetl.cli(&RUN);
    }
    assert_eq!(tables(), ["2,e 3,d", "1,a 2,e 3,d"]);

    noetl.write("in.csv", "id,v\n");
    assert_has(&noetl.fails(1, &RUN), "allow_empty");
    assert_eq!(tables(), ["2,e 3,d", "1,a 2,e 3,d"]);
    noetl.write("p.yaml", LOAD.replace("[id]}", "[id], allow_empty: true}"));
    noetl.cli(&RUN);
    assert_eq!(tables(), ["", "1,a 2,e 3,d"]);
}

#[test]
fn on_error_continue_sets_a_bad_row_aside_and_deletes_nothing() {
    let steps = "
- {step: file, kind: source, on_error: continue, tool: {kind: file, path: in.csv}}
- {step: t, kind: table, upstream: file, schema: {id: int, n: int}, primary_key: [id]}
";
    let noetl = playbook(steps, None);
    for file in ["id,n\n1,1\n2,2\n", "id,n\n1,one\n3,3\n"] {
        noetl.write("in.csv", file);
        noetl.cli(&RUN);
    }
    assert_eq!(rows(&noetl, "SELECT * FROM p.t ORDER BY 1"), "1,1 2,2 3,3");
    assert_has(&rows(&noetl, "SELECT * FROM noetl.errors"), "in.csv: line 2, column `n`");
}

#[test]
fn a_huge_json_integer_is_ignored_kept_or_refused_as_the_schema_says() {
    let steps = |schema| {
        format!(
            "- {{step: file, kind: source, tool: {{kind: file, path: in.ndjson}}}}\n\
             - {{step: t, kind: table, upstream: file, schema: {{{schema}}}}}"
        )
    };
    let noetl = playbook(&steps("id: int"), None);
    noetl.write("in.ndjson", r#"{"id":1,"wei":450000000000000000001}"#);
    let print = ["run", "p.yaml", "--print", "t", "--format", "csv"];
    assert_eq!(noetl.cli(&print), "id\n1\n");
    noetl.write("p.yaml", steps("wei: numeric"));
    assert_eq!(noetl.cli(&print), "wei\n450000000000000000001\n");
    noetl.write("p.yaml", steps("wei: bigint"));
    assert_has(&noetl.fails(1, &print), "out of range");
}

#[test]
fn text_that_looks_like_numbers_or_dates_is_warned_of_with_the_key_to_set() {
    let noetl = playbook(LOAD, None);
    let numbers: String = (2..20).map(|id| format!("{id};15.01.2024;1.234,50;{id}\n")).collect();
    noetl.write("in.csv", format!("id;placed;amount;n\n1;15.01.2024;2,5;n/k\n{numbers}"));
    let warnings = noetl.try_cli(&RUN).stderr;
    for part in ["`placed` is text", "`date_format`", "`amount` is text", "`decimal", "has \"n/k\""]
    {
        assert_has(&warnings, part);
    }
    let keys = "in.csv, date_format: DD.MM.YYYY, decimal: ',', thousands: '.'";
    noetl.write("p.yaml", LOAD.replace("in.csv", keys));
    noetl.cli(&["run", "p.yaml", "--fresh"]);
    assert_eq!(
        rows(&noetl, "SELECT max(placed) + 1, sum(amount) FROM p.mirror"),
        "2024-01-16,22223.5"
    );
}

#[test]
fn a_key_that_the_sample_lacked_is_warned_of_once() {
    let noetl = playbook(&LOAD.replace("in.csv", "in.ndjson"), None);
    let row = |id, key| format!("{{\"id\": {id}, \"{key}\": \"{}\"}}\n", "x".repeat(999));
    let file: String =
        (0..4000).map(|id| row(id, if id < 1500 { "early" } else { "late" })).collect();
    noetl.write("in.ndjson", file);
    let run = noetl.try_cli(&RUN);
    assert_eq!((run.code, run.stderr.matches("leaves out `late`").count()), (0, 1), "{run:?}");
}
