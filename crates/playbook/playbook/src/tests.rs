use serde_json::json;

use crate::*;

const PFT: &str = r#"
apiVersion: noetl.io/v2
kind: Playbook
metadata: {name: pft}
workload: {api_url: "http://127.0.0.1:5555"}
workflow:
  - step: setup
    tool: {kind: postgres, command: SELECT 1}
    store: OBJECT
  - step: log
    kind: sink
    upstream: per_patient
    delivery: exactly_once
    tool: {kind: postgres, table: visit_log, pop: "DELETE FROM queue WHERE id = :id"}
  - step: pending
    kind: source
    drain: true
    tool: {kind: postgres, auth: pg_k8s, query: SELECT id FROM queue}
  - {step: work, kind: table, upstream: pending, primary_key: [id]}
  - step: fetch
    kind: source
    for_each: work
    concurrency: 16
    tool:
      kind: http
      url: "{{ workload.api_url }}/patients/{{ row.id }}/visits"
      params: {pageSize: 10}
      rate: 600/min
      timeout: 1.5
      paginate: {kind: page, param: page, while: paging.hasMore}
      retry: {attempts: 7}
  - step: visits
    kind: table
    upstream: fetch
    schema: [{id: int}, {visit_id: int8}, {cost: "decimal(10, 2)"}]
  - step: per_patient
    kind: mv
    upstream: [work, visits]
    query: |
      SELECT 1
  - step: notify
    tool: {kind: http, url: "http://127.0.0.1/done", method: post}
tests:
  - name: one
    given: {pending: [{id: 007}]}
    expect: {per_patient: []}
"#;

/// Two facility pipelines, as bare lists of steps.
const FACILITY_STEPS: [&str; 2] = [
    "
- step: facility_source
  kind: source
  tool:
    kind: postgres
    auth: pg_k8s
    query: |
      SELECT facility_mapping_id FROM pft_test_facilities WHERE active
- step: facility_work_queue
  kind: table
  storage: disk             # or s3, db
  schema:
    - facility_mapping_id: int
    - data_type: text
    - patient_id: int
    - status: text
  primary_key: [facility_mapping_id, data_type, patient_id]
- step: facility_done_agg
  kind: mv
  upstream: facility_work_queue
  query: |
    SELECT facility_mapping_id,
           COUNT(*) FILTER (WHERE status = 'done') AS done_count
    FROM facility_work_queue
    GROUP BY facility_mapping_id
- step: validation_sink
  kind: sink
  upstream: facility_done_agg
  delivery: at_least_once      # or exactly_once
  tool:
    kind: postgres
    auth: pg_k8s
    table: pft_test_validation_log
",
    r#"
- step: facility_source
  kind: source
  tool:
    kind: postgres
    query: "SELECT facility_mapping_id FROM pft_test_facilities WHERE active"
- step: facility_state
  kind: table
  storage: disk
  upstream: facility_source
- step: facility_agg
  kind: mv
  upstream: facility_state
  query: |
    SELECT facility_mapping_id, count_done, count_total
    FROM facility_state
- step: validation_sink
  kind: sink
  upstream: facility_agg
  delivery: at_least_once
  tool:
    kind: postgres
    table: pft_test_validation_log
"#,
];

fn parse(text: &str, file_name: &str) -> (Playbook, Diagnostics) {
    crate::parse(text, file_name, &noetl_connectors::builtin())
}

fn valid(text: &str) -> Playbook {
    let (playbook, diagnostics) = parse(text, "dir/my.flow.yaml");
    diagnostics.into_result().unwrap();
    playbook
}

fn errors(text: &str) -> String {
    parse(text, "p.yaml").1.into_result().unwrap_err().to_string()
}

#[test]
fn a_whole_playbook_is_read_upstream_first() {
    let playbook = valid(PFT);
    let names: Vec<&str> = playbook.steps.iter().map(|step| step.name.as_str()).collect();
    assert_eq!(names, ["pending", "work", "fetch", "visits", "per_patient", "log"]);
    assert_eq!(playbook.before[0].store.tier(), Some("disk"));
    assert_eq!(playbook.retired_store.as_deref(), Some("dir/my.flow.yaml:9"));
    assert_eq!(playbook.after[0].name, "notify");
    assert_eq!(playbook.tests[0].given["pending"][0]["id"], "007");
    assert_eq!(playbook.steps[4].line_of("query"), 40);

    let table = |at: usize| match &playbook.steps[at].kind {
        StepKind::Table(table) => table.clone(),
        other => panic!("{other:?}"),
    };
    assert_eq!((table(1).load, table(3).load), (Load::Upsert, Load::Mirror));
    let types: Vec<String> = table(3).schema.unwrap().into_iter().map(|c| c.r#type).collect();
    assert_eq!(types, ["integer", "bigint", "numeric(10,2)"]);

    let source = playbook.steps[2].source().unwrap().stored();
    let http = &source.tool.options;
    assert_eq!(http["rate"], json!({"requests": 600, "per": {"secs": 60, "nanos": 0}}));
    assert_eq!(http["timeout"], json!({"secs": 1, "nanos": 500_000_000}));
    assert_eq!(http["retry"]["attempts"], 7);
    assert_eq!(source, serde_json::from_str(&json!(source).to_string()).unwrap());
}

#[test]
fn the_facility_steps_are_playbooks_however_they_are_saved() {
    for text in FACILITY_STEPS {
        let playbook = valid(text);
        assert_eq!((playbook.name.as_str(), playbook.steps.len()), ("my_flow", 4));
        assert_eq!(valid(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), playbook);
    }
}

#[test]
fn every_error_is_reported_at_once_with_its_line_and_a_hint() {
    let text = "\
- {step: in, kind: source, tool: {kind: file, pth: a.csv}}
- {step: rows, kind: table, upstream: inn}
- {step: a, kind: mv, upstream: b, query: SELECT 1}
- {step: b, kind: mv, upstream: a, query: SELECT 1}
- {step: rows, kind: table, schema: [{id: integr}]}
- {step: out, kind: sink, upstream: in, tool: {kind: blackhole}}
";
    let report = errors(text);
    for part in [
        "p.yaml has 6 errors",
        "p.yaml:1: unknown key `pth` in `tool`\n  hint: did you mean `path`?",
        "p.yaml:2: `rows` has an unknown upstream, `inn`\n  hint: did you mean `in`?",
        "p.yaml:4: these steps form a cycle: a reads b reads a",
        "p.yaml:5: duplicate step `rows`\n  hint: the first is on line 2",
        "did you mean `integer`?",
        "p.yaml:6: `out` reads `in`, which is a source: a sink's upstream must be a table or an mv",
    ] {
        assert!(report.contains(part), "no {part:?} in\n{report}");
    }
    assert_eq!(parse(text, "p.yaml").0.steps, []);
}

#[test]
fn each_rule_refuses_what_breaks_it() {
    let base = "
- {step: s, kind: source, tool: {kind: file, path: a.csv}}
- {step: q, kind: source, drain: true, tool: {kind: postgres, query: SELECT 1}}
- {step: c, kind: source, tool: {kind: postgres, table: x, cdc: true}}
- {step: t, kind: table, upstream: s}
";
    valid(base);
    let cases = "
        kind: mv, upstream: c, query: SELECT 1 => only a table may read
        kind: table, upstream: q, load: mirror => the source has `drain`
        kind: table => neither `upstream` nor `schema`
        kind: table, upstream: [s, q] => the name of one step
        kind: table, schema: {a: int}, primary_key: b => `b`, which is not in `schema`
        kind: table, schema: {a: int}, watermark: {column: a} => is of type integer
        kind: table, schema: [{a: numeric(10,2)}] => a type with a comma needs quotes
        kind: table, upstream: s, next: [y] => `next` belongs to imperative NoETL
        kind: view, upstream: s => `source`, `table`, `mv`, `sink`
        upstream: s, query: SELECT 1 => has no `kind`
        tool: {kind: python, code: x} => the `python` tool belongs to imperative NoETL
        tool: {kind: http, url: 'http://h'}, loop: {in: x} => `loop` belongs to imperative NoETL
        kind: sink, upstream: t, tool: {kind: postgres, table: x, pop: x} => one draining source
        kind: sink, upstream: t, tool: {kind: file, path: out} => does not tell its format
        kind: sink, upstream: t, delivery: exactly-once, tool: {kind: blackhole} => `exactly_once`?
        kind: sink, upstream: t, mode: upsert, delivery: exactly_once, tool: {kind: s3, bucket: b} => cannot be `exactly_once`
        kind: source, for_each: s, tool: {kind: file, path: a} => `for_each` takes a table
        kind: source, concurrency: 2, tool: {kind: file, path: a} => only to `for_each`
        kind: source, poll: soon, tool: {kind: file, path: a} => a duration above zero
        kind: source, tool: {kind: file, path: '{{ row.a }}'} => `row` needs `for_each`
        kind: source, tool: {kind: file, path: '{{ env.HOME }}'} => templates see no environment
        kind: source, tool: {kind: file, path: '{{ workload.a'} => the template is not valid
        kind: source, tool: {kind: file, path: {{ workload.a }}} => put quotes around a template
        kind: source, tool: {kind: file, path: a, null_values: [NULL]} => put it in quotes
        kind: source, tool: {kind: postgres, table: x} => `table` with `cdc: true`
        kind: source, poll: 1s, tool: {kind: postgres, table: x, cdc: true} => not apply to a CDC
        kind: source, tool: {kind: http, url: 'h/x'} => not an HTTP URL
        kind: source, tool: {kind: http, url: 'http://h', paginate: {kind: cursor}} => no `next`
        kind: source, tool: {kind: s3, bucket: b, delimiter: ';'} => listed and not read";
    for (step, expected) in cases.lines().filter_map(|case| case.trim().split_once(" => ")) {
        let report = errors(&format!("{base}- {{step: x, {step}}}"));
        assert!(report.contains("p.yaml:6: ") && report.contains(expected), "{step}\n{report}");
    }
    let plain =
        "- {step: p, tool: {kind: duckdb, command: x}}\n- {step: u, kind: table, upstream: s}";
    assert!(errors(&format!("{base}{plain}")).contains("in the middle of the pipeline"));
}

#[test]
fn yaml_past_a_limit_is_refused() {
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9));
    let bomb = format!("a0: &a0 [x]\n{}", (1..12).map(level).collect::<String>());
    assert!(errors(&bomb).contains("expands past the limit"));
    assert!(errors(&"- ".repeat(10_000)).contains("nested deeper than the limit"));
    assert!(errors(&"#".repeat(MAX_PLAYBOOK_BYTES + 1)).contains("larger than the limit"));
    assert!(errors("a: &a [*a]").contains("an alias refers to the node that holds it"));
    assert!(errors("").contains("1 to 1000 steps"));
    assert!(errors("workflow: []\nworkflow: []").contains("p.yaml:2: `workflow` is given twice"));
}

#[test]
fn no_prefix_of_a_playbook_panics_and_a_name_needs_no_valid_steps() {
    let valid_prefixes =
        (0..PFT.len()).step_by(7).filter(|end| parse(&PFT[..*end], "p").1.is_empty());
    assert!(valid_prefixes.count() < PFT.len() / 14);
    assert_eq!(parse("metadata: {name: x}\nworkflow: 3", "p.yaml").0.name, "x");
    let reserved = parse(FACILITY_STEPS[0], "public.yaml").1.into_result().unwrap_err();
    assert!(reserved.message().contains("system"));
}

#[test]
fn anchors_merge() {
    let playbook = valid(
        "- {step: a, kind: source, tool: &api {kind: http, url: 'http://h/a', rows: data}}\n\
         - {step: b, kind: source, tool: {<<: *api, url: 'http://h/b'}}",
    );
    let http = &playbook.steps[1].source().unwrap().tool.spec().options;
    assert_eq!((&http["url"], &http["rows"]), (&json!("http://h/b"), &json!("data")));
}

#[test]
fn set_keeps_text_as_text() {
    let mut workload = json!({"zip": "1", "limit": 1});
    let set = [("zip", "20"), ("limit", "20"), ("new", "007"), ("a.b", "true"), ("v", "1.10")];
    apply_set(&mut workload, &set.map(|(k, v)| (k.to_owned(), v.to_owned())).into()).unwrap();
    let expected = json!({"zip": "20", "limit": 20, "new": "007", "a": {"b": true}, "v": "1.10"});
    assert_eq!(workload, expected);

    let (playbook, mut diagnostics) = parse(PFT, "p.yaml");
    playbook.check_workload(&json!({"api_uri": 1}), &mut diagnostics);
    let expected = "p.yaml:26: `workload.api_url` is not defined; did you mean `api_uri`?";
    assert_eq!(diagnostics.into_result().unwrap_err().message(), expected);
}

#[test]
fn the_json_schema_closes_every_mapping_of_keys() {
    let schema = json_schema(&noetl_connectors::builtin());
    let table = &schema["definitions"]["step"]["anyOf"][0]["oneOf"][1]["allOf"][0];
    assert_eq!(table["properties"]["load"]["enum"], json!(["mirror", "upsert"]));
    assert_eq!(table["additionalProperties"], false);
}
