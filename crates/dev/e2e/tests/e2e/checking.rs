//! What `validate`, `explain` and `run` say about a playbook that is not plainly wrong.

use noetl_testkit::Noetl;

#[test]
fn a_source_that_feeds_nothing_is_pointed_out() {
    let noetl = Noetl::new();
    noetl.write("in.csv", "id\n1\n");
    let playbook = "- {step: queue, kind: source, tool: {kind: file, path: in.csv}}\n\
                    - {step: work, kind: table, schema: [{id: int}]}";
    for (playbook, is_unused) in [
        (playbook.to_owned(), true),
        (playbook.replace("table,", "table, upstream: queue,"), false),
    ] {
        noetl.write("p.yaml", playbook);
        for command in ["validate", "explain", "run"] {
            let finished = noetl.try_cli(&[command, "p.yaml"]);
            let printed = finished.stdout + &finished.stderr;
            assert_eq!(printed.contains("source `queue` feeds nothing"), is_unused, "{printed}");
        }
    }
}

#[test]
fn views_behind_a_capture_with_a_schema_are_checked_and_explained() {
    let noetl = Noetl::new();
    let playbook = "
- step: changes
  kind: source
  tool: {kind: postgres, table: orders, cdc: true}
  schema: [{note: text}, {id: int}, {n: int}]
- {step: orders, kind: table, upstream: changes}
- {step: v, kind: mv, upstream: orders, query: 'SELECT id, note, sum(n) FROM orders GROUP BY id'}
- {step: out, kind: sink, upstream: v, tool: {kind: file, path: out.csv}}
";
    noetl.write("p.yaml", playbook);
    let plan = noetl.cli(&["explain", "p.yaml"]);
    assert!(plan.contains("out:\n  Write all rows to the target"), "{plan}");
    assert!(plan.contains("this plan takes `id`"), "{plan}");
    noetl.write("p.yaml", playbook.replace("sum(n)", "sum(amount)"));
    let error = noetl.fails(2, &["validate", "p.yaml"]);
    assert!(error.contains("p.yaml:7") && error.contains("amount"), "{error}");
}
