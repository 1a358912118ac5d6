//! `noetl test`.

use noetl_testkit::{Noetl, in_repository};

use super::playbook;

#[test]
fn a_playbooks_tests_need_none_of_its_services() {
    let pft = in_repository("examples/pft/playbook.yaml");
    let report = Noetl::new().cli(&["test", pft.to_str().unwrap()]);
    assert!(report.starts_with("ok      a patient counts once"), "{report}");
}

#[test]
fn a_failing_test_shows_the_difference() {
    let noetl = playbook(
        "workflow:
  - {step: t, kind: table, schema: {g: text, n: 'numeric(6,2)'}}
  - {step: v, kind: mv, upstream: t, query: 'SELECT g, sum(n) AS total FROM t GROUP BY g'}
tests:
  - {name: wrong, given: {t: [{g: a, n: 1.5}, {g: b, n: 2}]}, expect: {v: [{g: a, total: 1.5}, {g: b, total: 3}]}}
  - {name: empty, expect: {v: []}}",
        None,
    );
    let run = noetl.try_cli(&["test", "p.yaml"]);
    let report = "FAILED  wrong (p.yaml:5)\n  v (g, total)\n  + found    (\"b\", 2.00)\n  \
                  - expected (\"b\", 3.00)\nok      empty\n";
    assert_eq!((run.code, run.stdout.as_str()), (1, report), "{}", run.stderr);
}
