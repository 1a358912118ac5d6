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
