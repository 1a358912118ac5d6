//! Every line of `expressions.sql` and `queries.sql` must give the type and values, or the SQLSTATE,
//! that a real PostgreSQL gives. Expressions are run both as a view runs them and as a query does.

use std::{fs, sync::Arc};

use arrow::{
    array::{ArrayRef, RecordBatch},
    compute::concat_batches,
};
use datafusion::{
    datasource::MemTable,
    logical_expr::LogicalPlan,
    prelude::SessionContext,
    sql::{
        parser::Statement,
        sqlparser::{dialect::PostgreSqlDialect, parser::Parser},
    },
};
use noetl_core::{Error, Result};
use noetl_pb::Column;
use noetl_testkit::{Postgres, in_repository};
use noetl_types::{ColumnBuilder, ColumnWriter, Type};

use crate::{Evaluator, error, lower, parameter_types, rewrite_statement, session_state};

/// Each column of the table `t`, with `|` between its values and `~` for NULL.
const COLUMNS: [(&str, &str, &str); 19] = [
    ("id", "int", "1|2|3|4|5"),
    ("b", "bool", "t|f|~|t|f"),
    ("i2", "smallint", "1|-7|~|32767|0"),
    ("i", "int", "7|-3|~|2147483647|0"),
    ("l", "bigint", "3000000000|-5|~|9223372036854775807|0"),
    ("r", "real", "1.5|-0.1|~|1e6|0"),
    ("f", "float8", "2.5|-1e-5|~|1e15|0.1"),
    ("odd", "float8", "NaN|Infinity|~|-Infinity|-0"),
    ("d", "numeric(10,2)", "19.99|-3.05|~|250.00|0.50"),
    ("n", "numeric", "1.23456789|-450000000000000000001|~|0.0005|0"),
    ("s", "text", "Hello, World|ásia|~||a_b%c 12"),
    ("y", "bytea", "\\x00ff|abc|~||\\x5c"),
    ("u", "uuid", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11|00000000000000000000000000000000|~|~|~"),
    (
        "j",
        "jsonb",
        r#"{"b": [1, 2.50, {"c": null}], "a": "x\"y", "n": 450000000000000000001}|[1, "a", [2]]|~|"s"|{}"#,
    ),
    ("day", "date", "2024-02-29|1999-12-31|~|2021-01-03|1969-07-20"),
    ("clock", "time", "12:34:56.5|00:00|~|23:59:59.999999|01:02:03"),
    ("ts", "timestamp", "2024-01-31 10:15:30.25|1969-12-31 23:59:59|~|2023-03-12 02:30|2000-01-01"),
    ("span", "interval", "1 mon 2 days 03:04:05.5|-1 year -36:00|~|24 hours|1 day"),
    ("a", "int[]", "{1,2,3}|{}|~|{7,NULL}|{0}"),
];

/// Answers as `describe` does: the type and the values, or the SQLSTATE.
const ANSWER: &str = r"
    CREATE FUNCTION answer(query text) RETURNS text LANGUAGE plpgsql AS $$
    DECLARE result text;
    BEGIN
        EXECUTE format($q$SELECT min(pg_typeof(v)::text) || ' ' || string_agg(CASE WHEN num_nulls(v) = 1
            THEN '~' ELSE format('%%s', v) END, '|') FROM (%s) q (v)$q$, query) INTO result;
        RETURN replace(coalesce(result, 'no rows'), E'\n', '\n');
    EXCEPTION WHEN OTHERS THEN RETURN 'error ' || SQLSTATE;
    END $$;";

fn cells(values: &str) -> impl Iterator<Item = Option<&str>> {
    values.split('|').map(|value| (value != "~").then_some(value))
}

fn table() -> RecordBatch {
    let column = |(_, ty, values): (&str, &str, &str)| {
        let mut builder = ColumnBuilder::new(&ty.parse().unwrap(), 0);
        for cell in cells(values) {
            match cell {
                Some(text) => builder.push_text(text).unwrap(),
                None => builder.push_null(),
            }
        }
        builder.finish()
    };
    let schema = noetl_types::schema(&COLUMNS.map(|(name, ty, _)| Column::new(name, ty))).unwrap();
    RecordBatch::try_new(schema, COLUMNS.map(column).into()).unwrap()
}

fn literal(text: Option<&str>) -> String {
    text.map_or("NULL".to_owned(), |text| format!("'{}'", text.replace('\'', "''")))
}

fn postgres_answers(queries: &[String]) -> Vec<String> {
    let rows = (0..5).map(|row| {
        let value = |(name, ty, values): (&str, &str, &str)| {
            format!("{}::{ty} AS {name}", literal(cells(values).nth(row).unwrap()))
        };
        format!("SELECT {}", COLUMNS.map(value).join(", "))
    });
    let mut script =
        format!("CREATE TABLE t AS {}; {ANSWER}", rows.collect::<Vec<_>>().join(" UNION ALL "));
    script.extend(queries.iter().map(|query| format!("SELECT answer({});", literal(Some(query)))));
    let answers: Vec<_> = Postgres::start().psql(&script).split('\n').map(str::to_owned).collect();
    assert_eq!(answers.len(), queries.len());
    answers
}

fn context() -> SessionContext {
    let context = SessionContext::new_with_state(session_state(Arc::default()).build());
    let table = table();
    let parts = vec![vec![table.slice(0, 2)], vec![table.slice(2, 3)]];
    context
        .register_table("t", Arc::new(MemTable::try_new(table.schema(), parts).unwrap()))
        .unwrap();
    context
}

async fn plan(context: &SessionContext, sql: &str) -> Result<LogicalPlan> {
    let mut statements =
        Parser::parse_sql(&PostgreSqlDialect {}, sql).map_err(|e| error(e.into()))?;
    let mut statement = statements.remove(0);
    rewrite_statement(&mut statement)?;
    context
        .state()
        .statement_to_plan(Statement::Statement(Box::new(statement)))
        .await
        .map_err(error)
}

async fn as_query(context: &SessionContext, sql: &str) -> Result<ArrayRef> {
    let frame = context.execute_logical_plan(plan(context, sql).await?).await.map_err(error)?;
    let batches = frame.collect().await.map_err(error)?;
    let schema = batches.first().ok_or_else(|| Error::failed("no rows"))?.schema();
    let column = concat_batches(&schema, &batches)?.column(0).clone();
    noetl_types::cast(&column, &Type::from_arrow(column.data_type())?)
}

async fn evaluator(context: &SessionContext, expression: &str) -> Result<Evaluator> {
    let (state, plan) =
        (context.state(), plan(context, &format!("SELECT {expression} FROM t")).await?);
    let plan = state
        .analyzer()
        .execute_and_check(plan, state.config_options(), |_, _| {})
        .map_err(error)?;
    Evaluator::new(&lower(&plan.expressions()[0], plan.inputs()[0].schema())?)
}

fn describe(result: &Result<ArrayRef>) -> String {
    let column = match result {
        Ok(column) => column,
        Err(error) => return format!("error {}", error.sqlstate().unwrap_or_default()),
    };
    let ty = Type::from_oid(Type::from_arrow(column.data_type()).unwrap().oid(), -1).unwrap();
    let writer = ColumnWriter::new(column).unwrap();
    let values: Vec<_> =
        (0..column.len()).map(|row| writer.string(row).unwrap_or("~".into())).collect();
    format!("{ty} {}", values.join("|")).replace('\n', "\\n")
}

/// A line that ends in `-- value` may differ in trailing zeros, which plain `numeric` does not keep.
fn comparable(case: &str, answer: &str) -> String {
    let trim = |value: &str| match value.contains('.') && case.ends_with("-- value") {
        true => value.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => value.to_owned(),
    };
    answer.split('|').map(trim).collect::<Vec<_>>().join("|")
}

fn cases(file: &str) -> Vec<String> {
    let text =
        fs::read_to_string(in_repository(&format!("crates/engine/expr/src/tests/{file}"))).unwrap();
    text.lines()
        .filter(|line| !line.is_empty() && !line.starts_with("--"))
        .map(str::to_owned)
        .collect()
}

fn difference(case: &str, how: &str, got: &Result<ArrayRef>, expected: &str) -> Option<String> {
    let cause = got.as_ref().err().map_or("", Error::message);
    (comparable(case, &describe(got)) != comparable(case, expected))
        .then(|| format!("{case}\n  as {how}: {} {cause}\n  expected: {expected}", describe(got)))
}

#[tokio::test]
async fn expressions_mean_what_they_do_in_postgres() {
    let (cases, context, table) = (cases("expressions.sql"), context(), table());
    let queries: Vec<_> =
        cases.iter().map(|case| format!("SELECT {case}\n AS v FROM t ORDER BY id")).collect();
    let mut differences = Vec::new();
    for ((case, query), expected) in cases.iter().zip(&queries).zip(postgres_answers(&queries)) {
        let in_view = evaluator(&context, &format!("{case}\n"))
            .await
            .and_then(|e| e.evaluate(table.columns(), 5));
        let in_query = as_query(&context, query).await;
        let in_view = difference(case, "a view", &in_view, &expected);
        differences.extend(in_view.or_else(|| difference(case, "a query", &in_query, &expected)));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test]
async fn queries_mean_what_they_do_in_postgres() {
    let (cases, context) = (cases("queries.sql"), context());
    let queries: Vec<_> = cases.iter().map(|case| format!("{case}\n")).collect();
    let mut differences = Vec::new();
    for (case, expected) in cases.iter().zip(postgres_answers(&queries)) {
        differences.extend(difference(case, "a query", &as_query(&context, case).await, &expected));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test]
async fn lenient_evaluation_spoils_only_the_failing_rows() {
    let evaluator = evaluator(&context(), "(i + 1) / i").await.unwrap();
    let mut failures = Vec::new();
    let values = evaluator.evaluate_lenient(table().columns(), 5, &mut |row, error| {
        failures.push((row, error.message().to_owned()));
    });
    assert_eq!(describe(&Ok(values)), "integer 1|0|~|~|~");
    assert_eq!(failures, [(3, "integer out of range".into()), (4, "division by zero".into())]);
}

#[tokio::test]
async fn a_pattern_in_a_released_plan_keeps_its_meaning() {
    use noetl_pb::{Call, Expr, Literal, expr::Kind};
    let typed = |kind| Expr { r#type: "text".into(), kind: Some(kind) };
    for (subject, pattern, then, now) in
        [("https", "http|https", "http", "https"), ("björn", "[[:alpha:]]+", "bj", "björn")]
    {
        let arguments = [subject, pattern]
            .map(|text| typed(Kind::Literal(Literal { text: Some(text.into()) })))
            .into();
        let released =
            Evaluator::new(&typed(Kind::Call(Call { function: "substring".into(), arguments })))
                .unwrap();
        assert_eq!(describe(&released.evaluate(&[], 1)), format!("text {then}"));
        for pattern in [format!("'{pattern}'"), format!("'{pattern}' || left(id::text, 0)")] {
            let sql = format!("substring('{subject}' || left(id::text, 0) FROM {pattern})");
            let planned = evaluator(&context(), &sql).await.unwrap();
            assert_eq!(
                describe(&planned.evaluate(table().columns(), 5)),
                format!("text {}", [now; 5].join("|"))
            );
        }
    }
}

#[tokio::test]
async fn a_view_refuses_what_it_cannot_keep() {
    let context = context();
    let deep = format!("id{}", " + 1 - 1".repeat(25));
    for (expression, named) in
        [("random()", "random()"), ("current_date", "now()"), (&deep, "too deeply")]
    {
        let refusal = evaluator(&context, expression).await.unwrap_err();
        assert!(refusal.message().contains(named), "{refusal}");
    }
    let long_sum = evaluator(&context, &["id"; 100].join(" + ")).await.unwrap();
    assert_eq!(describe(&long_sum.evaluate(table().columns(), 5)), "integer 100|200|300|400|500");
}

#[tokio::test]
async fn parameters_take_the_type_that_they_are_used_as() {
    let sql =
        "SELECT $1, d * $2, $3::uuid FROM t WHERE id = $4 AND ts > $5 AND l = ANY ($6) LIMIT $7";
    let types = parameter_types(&plan(&context(), sql).await.unwrap()).unwrap();
    let names: Vec<_> = types.values().map(Type::to_string).collect();
    let expected = "text, numeric, uuid, integer, timestamp without time zone, bigint[], bigint";
    assert_eq!(names.join(", "), expected);
}

#[tokio::test]
async fn the_optimiser_sees_join_keys_and_plain_comparisons() {
    let context = context();
    let plan =
        plan(&context, "SELECT x.s FROM t x, t y WHERE x.id = y.i AND x.l = 5 AND y.d > 1").await;
    let plan = context.state().optimize(&plan.unwrap()).unwrap().to_string();
    for part in ["Inner Join: x.id = y.i", "l = Int64(5)", "d > Decimal128("] {
        assert!(plan.contains(part), "{plan}");
    }
}

#[tokio::test]
async fn joining_with_a_long_separator_stops_at_the_limit() {
    let expression =
        "array_to_string(generate_series(1, 1000000 * id), repeat('0123456789', 100000))";
    let evaluator = evaluator(&context(), expression).await.unwrap();
    assert_eq!(describe(&evaluator.evaluate(table().slice(0, 1).columns(), 1)), "error 54000");
}
