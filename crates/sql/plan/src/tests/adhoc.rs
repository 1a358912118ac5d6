use std::sync::Arc;

use datafusion::{
    execution::{context::SessionContext, runtime_env::RuntimeEnv},
    sql::parser::Statement,
};
use noetl_core::Result;
use noetl_types::{ColumnWriter, Type};

use crate::{correct_plan, parse, rewrite_statement, with_functions};

const TABLES: &str = "WITH l(k, v) AS (VALUES (1, 10), (1, 10), (1, 10), (2, 20), (NULL, 30)),
                           r(k, w) AS (VALUES (1, 5), (3, 6), (3, 7), (NULL, 8))";

/// The rows in order, with `;` between them.
async fn run(query: &str) -> Result<String> {
    let state = with_functions(noetl_expr::session_state(Arc::new(RuntimeEnv::default()))).build();
    let context = SessionContext::new_with_state(state);
    let mut statement = parse(&format!("{TABLES} {query}"))?.remove(0);
    rewrite_statement(&mut statement)?;
    let state = context.state();
    let plan = state.statement_to_plan(Statement::Statement(Box::new(statement))).await;
    let plan = correct_plan(plan.map_err(noetl_expr::error)?, &state)?;
    let frame = context.execute_logical_plan(plan).await.map_err(noetl_expr::error)?;
    let mut rows = Vec::new();
    for batch in frame.collect().await.map_err(noetl_expr::error)? {
        for row in 0..batch.num_rows() {
            let mut values = Vec::new();
            for column in batch.columns() {
                let column = noetl_types::cast(column, &Type::from_arrow(column.data_type())?)?;
                let writer = ColumnWriter::new(column.as_ref())?;
                values.push(writer.string(row).unwrap_or_else(|| "-".to_owned()));
            }
            rows.push(values.join(" "));
        }
    }
    Ok(rows.join("; "))
}

#[tokio::test]
async fn ad_hoc_queries_mean_what_they_do_in_postgres() {
    for (query, rows) in [
        ("SELECT k FROM l EXCEPT ALL SELECT k FROM r ORDER BY 1", "1; 1; 2"),
        ("SELECT k FROM l INTERSECT ALL SELECT k FROM r ORDER BY 1", "1; -"),
        ("SELECT v FROM l WHERE k NOT IN (SELECT k FROM r)", ""),
        ("SELECT v FROM l WHERE k NOT IN (SELECT k FROM r WHERE w < 8)", "20"),
        (
            "SELECT DISTINCT v, k IN (SELECT k FROM r WHERE w < 8) FROM l ORDER BY 1",
            "10 t; 20 f; 30 -",
        ),
        ("SELECT v FROM l WHERE (k, 5) NOT IN (SELECT k, w FROM r)", "20"),
        (
            "SELECT w, (SELECT count(*) FROM l WHERE l.k = r.k) FROM r ORDER BY 1",
            "5 3; 6 0; 7 0; 8 0",
        ),
        (
            "SELECT w, (SELECT count(*) FROM l WHERE l.k < r.k) FROM r ORDER BY 1",
            "5 0; 6 4; 7 4; 8 0",
        ),
        (
            "SELECT DISTINCT v, (SELECT w FROM r WHERE r.k = l.k) FROM l ORDER BY 1",
            "10 5; 20 -; 30 -",
        ),
        (
            "SELECT w FROM r WHERE w = 8 OR EXISTS (SELECT 1 FROM l WHERE l.k = r.k) ORDER BY 1",
            "5; 8",
        ),
        ("SELECT k, l.k FROM l FULL JOIN r USING (k) WHERE w = 6", "3 -"),
        ("SELECT 1 FROM l HAVING true", "1"),
        ("SELECT 1 FROM l WHERE v < 0 GROUP BY () HAVING true", "1"),
        ("SELECT 1 FROM l HAVING NULL", ""),
        ("SELECT count(*) FROM l HAVING random() < 0", ""),
        ("SELECT * FROM (SELECT count(*) AS n FROM l) AS s WHERE n < 9 AND n > NULL", ""),
        ("SELECT count(*) FROM l GROUP BY ROLLUP (k) HAVING count(*) >= 0 AND NULL", ""),
        ("SELECT 'abc'::char, 'abc'::character, 'abc'::varchar", "a a abc"),
        ("SELECT k, sum(w) AS w FROM r GROUP BY k ORDER BY sum(w) DESC LIMIT 1", "3 13"),
        ("SELECT -w AS w FROM r ORDER BY r.w % 4, w", "-8; -5; -6; -7"),
        (
            "SELECT * FROM r ORDER BY (SELECT count(*) FROM l WHERE l.k < r.k) DESC, w LIMIT 1",
            "3 6",
        ),
        ("SELECT DISTINCT ON (1) k, w FROM r WHERE k > 0 ORDER BY 1, 2 DESC", "1 5; 3 7"),
        (
            "SELECT k, w, count(*) FROM r WHERE w = 5 GROUP BY ROLLUP ((1, w)) ORDER BY 1",
            "1 5 1; - - 1",
        ),
        ("SELECT 1 FROM r GROUP BY ()", "1"),
        ("SELECT lag(w, nullif(1, 1), 0) OVER () FROM r WHERE k IN (SELECT 3)", "-; -"),
        ("SELECT rank() OVER (p ORDER BY w) FROM r WINDOW p AS (PARTITION BY k) ORDER BY w", "1; 1; 2; 1"),
        ("SELECT DISTINCT k + 1 FROM l JOIN r USING (k) WHERE k > 0", "2"),
        ("SELECT k, l.k FROM l RIGHT JOIN r USING (k) WHERE k > 1 ORDER BY k + w", "3 -; 3 -"),
        ("SELECT DISTINCT k FROM l FULL JOIN r USING (k) FULL JOIN r s USING (k) ORDER BY k", "1; 2; 3; -"),
        ("SELECT DISTINCT ON (k) k, w FROM l JOIN r USING (k) ORDER BY k, w", "1 5"),
        (
            "SELECT n FROM r, LATERAL (SELECT (SELECT count(*) FROM (SELECT * FROM l WHERE l.k = r.k) m)
             AS n) x WHERE w = 5",
            "3",
        ),
        ("SELECT DISTINCT ON (k) w FROM r ORDER BY k, w, k", "5; 6; 8"),
        ("SELECT DISTINCT ON (k) k FROM r ORDER BY k", "1; 3; -"),
        ("SELECT EXISTS (SELECT 1 FROM r), EXISTS (SELECT 1 FROM r WHERE w > 9) AS b", "t f"),
        ("SELECT ARRAY(SELECT w FROM r ORDER BY k DESC, w)", "{8,6,7,5}"),
        ("SELECT ARRAY(SELECT w FROM r ORDER BY w % 2, w DESC LIMIT 3)", "{8,6,7}"),
        ("SELECT ARRAY(SELECT w FROM r WHERE w > 9)", "{}"),
        ("SELECT generate_series(1, 3)", "1; 2; 3"),
        ("SELECT x, n FROM unnest(ARRAY['a', 'b']) WITH ORDINALITY t(x, n)", "a 1; b 2"),
        (
            "SELECT h.window_end FROM (WITH t(at) AS (VALUES (TIMESTAMP '2025-01-01 10:20:00'))
             SELECT * FROM HOP(t, at, INTERVAL '1 hour', INTERVAL '2 hours')) h ORDER BY 1",
            "2025-01-01 11:00:00; 2025-01-01 12:00:00",
        ),
    ] {
        assert_eq!(run(query).await.as_deref(), Ok(rows), "{query}");
    }
}

#[tokio::test]
async fn a_second_row_from_a_scalar_subquery_is_an_error() {
    let error = run("SELECT (SELECT v FROM l WHERE l.k = r.k) FROM r").await.unwrap_err();
    assert_eq!(error.sqlstate(), Some("21000"), "{error}");
}
