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
