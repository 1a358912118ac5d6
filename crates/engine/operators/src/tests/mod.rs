//! Each operator against its result computed from scratch, through evictions and restarts.

mod aggregate;
mod event_time;
mod fuzz;
mod harness;
mod join;
mod overflow;
mod simple;
mod top_n;
mod window;

use std::{cmp::Ordering, collections::BTreeMap};

use noetl_pb::{AggregateCall, Call, Expr, SortKey, expr::Kind};

/// Input rows are numbers, whatever their columns' types.
type Row = Vec<Option<i64>>;
/// Output rows are PostgreSQL's text, except that timestamps and booleans are numbers.
type TextRow = Vec<Option<String>>;

fn text(row: &[Option<i64>]) -> TextRow {
    row.iter().map(|value| value.map(|value| value.to_string())).collect()
}

fn row(values: &[i64]) -> Row {
    values.iter().copied().map(Some).collect()
}

fn column(index: u32, of: &str) -> Expr {
    Expr { r#type: of.into(), kind: Some(Kind::Column(index)) }
}

fn apply(function: &str, arguments: Vec<Expr>, of: &str) -> Expr {
    Expr {
        r#type: of.into(),
        kind: Some(Kind::Call(Call { function: function.into(), arguments })),
    }
}

fn call(function: &str, arguments: &[(u32, &str)], result: &str) -> AggregateCall {
    AggregateCall {
        function: function.into(),
        arguments: arguments.iter().map(|argument| argument.0).collect(),
        argument_types: arguments.iter().map(|argument| argument.1.into()).collect(),
        result_type: result.into(),
        ..AggregateCall::default()
    }
}

fn grouped(rows: &[Row], columns: &[u32]) -> BTreeMap<Row, Vec<Row>> {
    let mut groups = BTreeMap::<Row, Vec<Row>>::new();
    for row in rows {
        groups.entry(crate::pick(row, columns)).or_default().push(row.clone());
    }
    groups
}

fn compare(order: &[SortKey], a: &Row, b: &Row) -> Ordering {
    let by = |key: &SortKey| match (a[key.column as usize], b[key.column as usize]) {
        (Some(a), Some(b)) => {
            if key.descending {
                b.cmp(&a)
            } else {
                a.cmp(&b)
            }
        }
        (a, b) if key.nulls_first => a.cmp(&b),
        (a, b) => b.cmp(&a),
    };
    order.iter().map(by).fold(Ordering::Equal, Ordering::then)
}

/// By `order`, then by every column.
fn sorted(mut rows: Vec<Row>, order: &[SortKey]) -> Vec<Row> {
    let width = rows.first().map_or(0, Vec::len) as u32;
    let all = (0..width).map(|column| SortKey { column, ..SortKey::default() });
    let order: Vec<SortKey> = order.iter().copied().chain(all).collect();
    rows.sort_by(|a, b| compare(&order, a, b));
    rows
}

/// An aggregate of whole numbers, over rows that are in order.
fn fold(call: &AggregateCall, rows: &[Row]) -> Option<String> {
    let rows =
        rows.iter().filter(|row| call.filter.is_none_or(|column| row[column as usize] == Some(1)));
    let mut all: Row =
        rows.map(|row| call.arguments.first().map_or(Some(0), |c| row[*c as usize])).collect();
    if call.distinct {
        all.sort_by_key(|value| (value.is_none(), *value));
        all.dedup();
    }
    let values = all.iter().flatten().copied();
    let number = match call.function.as_str() {
        "count" => Some(values.count() as i64),
        "sum" => values.reduce(|a, b| a + b),
        "min" | "bool_and" => values.min(),
        "max" | "bool_or" => values.max(),
        "bit_and" => values.reduce(|a, b| a & b),
        "bit_or" => values.reduce(|a, b| a | b),
        "bit_xor" => values.reduce(|a, b| a ^ b),
        "array_agg" => {
            let items: Vec<String> =
                text(&all).into_iter().map(|v| v.unwrap_or("NULL".into())).collect();
            return (!items.is_empty()).then(|| format!("{{{}}}", items.join(",")));
        }
        // Each value is its own separator.
        "string_agg" => return values.map(|v| v.to_string()).reduce(|a, b| format!("{a}{b}{b}")),
        other => panic!("no model of {other}"),
    };
    number.map(|number| number.to_string())
}
