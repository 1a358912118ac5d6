use noetl_core::ErrorKind;

use super::try_plan;
use crate::relations_in;

#[track_caller]
fn assert_refused(sql: &str, cause: &str) {
    let Err(error) = try_plan(sql) else { panic!("accepted: {sql:.200}") };
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    assert!(error.message().contains(cause), "{sql:.200}: {error}");
}

#[test]
fn what_cannot_be_maintained_is_named() {
    for (sql, cause) in [
        ("SELECT random() FROM shops", "random"),
        ("SELECT id, now() FROM shops", "now()"),
        ("SELECT id FROM sales WHERE sold > now() OR units > 1", "now()"),
        ("SELECT median(id) FROM shops", "median"),
        ("SELECT id FROM shops TABLESAMPLE BERNOULLI (10)", "TABLESAMPLE"),
        ("SELECT id FROM shops LIMIT (SELECT 1)", "LIMIT"),
        ("SELECT lag(id, zone) OVER (ORDER BY id) FROM shops", "offset of lag"),
        ("SELECT * FROM HOP(views, at, INTERVAL '1 day', INTERVAL '1 month')", "HOP"),
        ("SELECT * FROM generate_series(1, 1000000000000)", "at most"),
        ("SELECT id FROM shops, generate_series(0, 1, 1e-20) n WHERE n > id", "at most"),
        ("SELECT generate_series(sold, 'infinity', INTERVAL '1 day') FROM sales", "no end"),
        ("SELECT * FROM generate_series(DATE '2020-01-01', '9999-01-01', '1 s')", "at most"),
        ("SELECT unnest(range(1, 2000000000))", "at most"),
        ("SELECT unnest(array_repeat(1, 2000000000))", "at most"),
        ("SELECT id, repeat('abc', 2000000000) FROM shops", "too large"),
        ("SELECT id, zone AS id FROM shops", "`id` appears twice"),
        ("SELECT id FROM nowhere", "nowhere"),
        ("SELECT id FROM shops WHERE id = $1", "parameters"),
        ("SELECT 1; SELECT 2", "one SELECT"),
        ("DELETE FROM shops", "one SELECT"),
        ("SELECT id FROM shops WHERE", "syntax"),
    ] {
        assert_refused(sql, cause);
    }
}

#[test]
fn queries_past_the_limits_are_refused() {
    let doubling: String = (0..40)
        .map(|n| format!(", t{} AS (SELECT * FROM t{n} UNION SELECT * FROM t{n})", n + 1))
        .collect();
    for sql in [
        format!("SELECT {}1{}", "(".repeat(100_000), ")".repeat(100_000)),
        format!("SELECT 1{}", " + 1".repeat(100_000)),
        format!("SELECT {}true", "NOT ".repeat(100_000)),
        format!("SELECT 1, 2{}", " UNION SELECT 1, 2".repeat(10_000)),
        format!("SELECT {}1{}", "CASE WHEN true THEN ".repeat(1000), " END".repeat(1000)),
        format!("SELECT '{}'", "x".repeat(2 << 20)),
        format!("WITH t0 AS (SELECT id FROM shops){doubling} SELECT * FROM t40"),
        "SELECT * FROM endless".to_owned(),
    ] {
        assert_refused(&sql, "too complex");
    }
}

#[test]
fn a_deeply_nested_mistake_is_not_retried_at_every_level() {
    for function in ["floor(", "abs(", "position(", "substring("] {
        assert!(try_plan(&format!("SELECT {}1 +{}", function.repeat(45), ")".repeat(45))).is_err());
    }
}

#[test]
fn queries_near_the_limits_are_planned() {
    let items: Vec<_> = (0..2000).map(|n| n.to_string()).collect();
    for sql in [
        format!("SELECT {}id{} FROM shops", "abs(".repeat(35), ")".repeat(35)),
        format!("SELECT id FROM shops WHERE id = 0{}", " OR id = zone".repeat(240)),
        format!("SELECT id FROM shops WHERE id IN ({})", items.join(", ")),
        format!("SELECT * FROM {}shops{}", "(SELECT * FROM ".repeat(45), ") t".repeat(45)),
    ] {
        try_plan(&sql).unwrap_or_else(|error| panic!("{sql:.80}: {error}"));
    }
}

#[test]
fn relations_leave_out_ctes_and_see_into_time_windows() {
    let sql = "WITH a AS (SELECT * FROM TUMBLE(p.\"Raw\", at, INTERVAL '1 day'))
               SELECT * FROM a, unnest(ARRAY[1]) u WHERE EXISTS (SELECT 1 FROM Other)";
    let mut relations = relations_in(sql).unwrap();
    relations.sort();
    assert_eq!(relations, [(None, "other".to_owned()), (Some("p".to_owned()), "Raw".to_owned())]);
}
