use serde_json::{Value, json};

use super::*;

fn with_row<T>(row: Value, render: impl FnOnce(Scope<'_>) -> T) -> T {
    let workload = json!({"api": "http://h:1/v 1", "n": -2});
    render(Scope { workload: &workload, row: row.as_object(), cursor: Some(&Value::Null) })
}

#[test]
fn row_values_stay_text_in_urls_and_paths() {
    with_row(json!({"id": "a/b?c=é*", "up": ".."}), |scope| {
        for template in ["{{ row.id }}", "{{ row.id | urlencode }}", "{% set x = row.id %}{{ x }}"]
        {
            let url = scope.url(&format!("{{{{- workload.api ~ '/' }}}}{template}")).unwrap();
            assert_eq!(url, "http://h:1/v 1/a%2Fb%3Fc%3D%C3%A9%2A");
        }
        assert_eq!(scope.url("{{ row.id | safe }}").unwrap(), "a/b?c=é*");
        assert!(scope.url("http://h/a/{{ row.up }}").is_err());
        assert_eq!(scope.glob("*/{{ row.id }}").unwrap(), "*/a/b[?]c=é[*]");
    });
}

#[test]
fn values_stay_literals_in_sql() {
    with_row(json!({"s": "o'k\\\"", "ids": [1, "a"], "no": [], "nul": "\0"}), |scope| {
        for (template, expected) in [
            ("a = {{ row.s }}", r#"a = 'o''k\"'"#),
            ("a LIKE '%{{ row.s }}%'", r#"a LIKE '%o''k\"%'"#),
            ("E'\\'{{ row.s }}'", r#"E'\'o''k\\"'"#),
            ("\"{{ row.s }}\", {{ row.s | identifier }}", r#""o'k\""", "o'k\""""#),
            ("1-{{ workload.n }}, {{ cursor }}", "1- (-2), NULL"),
            (
                "-- it's {{ row.s }}\n/* ' /* */ */ $$'$$ IN ({{ row.ids }})",
                "-- it's \n/* ' /* */ */ $$'$$ IN (1, 'a')",
            ),
            ("({{ row.s | tojson }})", r#"('"o''k\\\""')"#),
        ] {
            assert_eq!(scope.sql(template).unwrap(), expected);
        }
        assert!(scope.sql("DO $x$ {{ row.s }} $x$").is_err());
        assert!(scope.sql("{{ row.nul }}").is_err());
        assert_eq!(scope.sql("a IN ({{ row.no }})").unwrap(), "a IN (NULL)");
        assert!(scope.sql("a not\n IN( {{ row.no }})").is_err());
    });
}

#[test]
fn whole_expressions_keep_their_type_and_undefined_names_fail() {
    with_row(json!({"id": 7}), |scope| {
        let body = json!({"id": "{{ row.id }}", "tags": ["#{{ row.id }}"], "at": "{{ cursor }}"});
        assert_eq!(scope.value(&body).unwrap(), json!({"id": 7, "tags": ["#7"], "at": null}));
        let error = scope.text("{{ row.idd }}").unwrap_err();
        assert!(
            error.message().ends_with("`row.idd` is not defined; did you mean `id`?"),
            "{error}"
        );
        assert!(scope.value(&json!("{{ row.idd }}")).is_err());
        assert!(scope.url("{{ workload.nope }}").is_err());
    });
}

/// Each way to make minijinja recurse, with this many links.
fn chains(links: usize) -> Vec<String> {
    let repeat = |link: &str| link.repeat(links);
    let expressions = [
        format!("1{}", repeat(" + 1")),
        format!("'a'{}", repeat(" ~ 'b'")),
        format!("true{}", repeat(" and true")),
        format!("{}true", repeat("not ")),
        format!("{}1", repeat("- ")),
        format!("{}2", repeat("1 if false else ")),
        format!("'a'{}", repeat(" | trim")),
        format!("'a'{}", repeat("[0]")),
        format!("1{}", repeat(" is defined")),
        format!("(1{0}){0}", " * 1".repeat(links / 2)),
    ];
    let blocks = [
        format!("{{% if false %}}{}{{% else %}}a{{% endif %}}", repeat("{% elif false %}")),
        format!("{{% set a = 1 %}}{}{{{{ a | length }}}}", repeat("{% set a = [a] %}")),
        format!("{{% filter trim{} %}}a{{% endfilter %}}", repeat(" | trim")),
    ];
    expressions.map(|code| format!("{{{{ {code} }}}}")).into_iter().chain(blocks).collect()
}

/// Runs on a stack that is much smaller than that of any of NoETL's threads.
fn on_a_small_stack(test: fn(Scope<'_>)) {
    let thread = std::thread::Builder::new().stack_size(256 << 10);
    thread.spawn(move || with_row(json!({}), test)).unwrap().join().unwrap();
}

#[test]
fn chains_up_to_the_limit_render() {
    on_a_small_stack(|scope| {
        for template in chains(995) {
            names(&template).unwrap();
            assert!(!scope.url(&template).unwrap().is_empty());
            scope.value(&template.into()).unwrap();
        }
        let wide = format!("{{{{ [{}] | length }}}}", "-1, ".repeat(5000));
        assert_eq!(scope.text(&wide).unwrap(), "5000");
        assert_eq!(scope.text(&"{{ workload.n }}".repeat(5000)).unwrap().len(), 10_000);
        let commented = format!("{{# {{{{ {}1 }}}} #}}{{{{ 1 }}}}", "- ".repeat(50_000));
        assert_eq!(scope.url(&commented).unwrap(), "1");
    });
}

#[test]
fn longer_chains_and_deep_nesting_are_refused() {
    on_a_small_stack(|scope| {
        let more = ["{{ workload", "{% for a in a %}", "{{ ", "{% set "];
        let more = more.iter().zip([".a", "{% for a in a %}", "[", "("]);
        let more = more.map(|(start, link)| format!("{start}{} }}}}", link.repeat(20_000)));
        for template in chains(1002).into_iter().chain(chains(20_000)).chain(more) {
            let refusal = names(&template).unwrap_err().to_string();
            assert!(
                refusal.contains("more than 1000") || refusal.contains("recursion"),
                "{refusal}"
            );
            assert!(scope.url(&template).is_err() && scope.value(&template.into()).is_err());
        }
        let cycle = scope.text("{% set a = namespace() %}{% set a.b = a %}{{ a }}").unwrap_err();
        assert!(cycle.message().contains("nested deeper than the limit"), "{cycle}");
    });
}
