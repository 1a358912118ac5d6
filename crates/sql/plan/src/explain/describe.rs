//! One line for each node, with expressions written much as in SQL.

use noetl_pb::{
    Aggregate, AggregateCall, Column, Expr, Join, Layout, Node, SortKey, TemporalJoin, TimeBound,
    TopN, aggregate::Phase, expr::Kind, join, node::Op,
};

use crate::scalar;

pub(super) fn describe(node: &Node, inputs: &[&[Column]]) -> String {
    let input = inputs.first().copied().unwrap_or_default();
    let emitted = || list(node.columns.iter().filter(|c| !c.hidden).map(|c| c.name.clone()));
    let Some(op) = &node.op else { return "an unknown operator".to_owned() };
    match op {
        Op::Read(_) => "Read".to_owned(),
        Op::FetchInputs(_) => "Fetch the listed files".to_owned(),
        Op::NumberCopies(_) => "NumberCopies".to_owned(),
        Op::Decode(_) => format!("Decode {}", emitted()),
        Op::ForEach(each) => format!("Read for each {}", names(input, &each.key)),
        Op::Writes(_) => "SQL writes".to_owned(),
        Op::Follow(_) => "Follow another pipeline's change log".to_owned(),
        Op::Log(_) => "Change log".to_owned(),
        Op::Discard(_) => "Discard".to_owned(),
        Op::Watermark(mark) => {
            format!("Watermark {} behind {}", length(mark.delay_micros), name(input, mark.column))
        }
        Op::Table(table) => format!("Table{}", layout(table.layout.as_ref())),
        Op::Materialize(stored) => format!("Materialize{}", layout(stored.layout.as_ref())),
        Op::Stage(_) => "Stage, to pass on only what differs from the stored rows".to_owned(),
        Op::Difference(_) => "Difference from the live rows".to_owned(),
        Op::Backfill(_) => "Backfill from the stored rows".to_owned(),
        Op::Project(project) if project.exprs.is_empty() => "Project no columns".to_owned(),
        Op::Project(project) => {
            let item = |(value, column): (&Expr, &Column)| match expr(value, input) {
                text if text == column.name => text,
                text => format!("{text} AS {}", column.name),
            };
            format!("Project {}", list(project.exprs.iter().zip(&node.columns).map(item)))
        }
        Op::Filter(filter) => {
            format!("Filter {}", list(filter.predicate.iter().map(|p| expr(p, input))))
        }
        Op::Union(_) => "Union all".to_owned(),
        Op::Values(values) => format!("Values, {} rows", values.rows.len()),
        Op::Hop(hop) => format!(
            "Hop {} into windows of {}, every {}",
            name(input, hop.time_column),
            length(hop.size_micros),
            length(hop.slide_micros)
        ),
        Op::Unnest(unnest) => format!("Unnest {}", names(input, &unnest.columns)),
        Op::Repeat(_) => format!("Repeat by {}", list(input.last().map(|c| c.name.clone()))),
        Op::Now(_) => "Now".to_owned(),
        Op::DynamicFilter(filter) => {
            let (column, comparison) = (name(input, filter.column), &filter.comparison);
            format!("Dynamic filter {column} {comparison} the second input's value")
        }
        Op::Aggregate(op) => aggregate(op, input, &node.columns),
        Op::Join(op) => join(op, input, inputs.get(1).copied().unwrap_or_default()),
        Op::TopN(op) => top_n(op, input),
        Op::HoldBack(op) => format!("Hold back until final{}", expiry(op.closed.as_ref(), input)),
        Op::Session(op) => {
            let (time, gap) = (name(input, op.time_column), length(op.gap_micros));
            format!(
                "Sessions of {time} with gaps up to {gap}{}{}",
                over(&op.partition, &[], input),
                expiry(op.expire.as_ref(), input)
            )
        }
        Op::TemporalJoin(op) => {
            temporal_join(op, input, inputs.get(1).copied().unwrap_or_default())
        }
        Op::Window(window) => {
            let calls = window.calls.iter().flat_map(|c| &c.call).map(|c| call(c, input));
            format!("Window {}{}", list(calls), over(&window.partition, &window.order, input))
        }
    }
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// `text` after `word`, or nothing if there is no text.
fn clause(word: &str, text: &str) -> String {
    if text.is_empty() { String::new() } else { format!(" {word} {text}") }
}

fn note(applies: bool, text: &str) -> String {
    if applies { format!("; {text}") } else { String::new() }
}

fn name(columns: &[Column], position: u32) -> String {
    let Some(column) = columns.get(position as usize) else { return format!("${}", position + 1) };
    match columns[..position as usize].iter().filter(|other| other.name == column.name).count() {
        0 => column.name.clone(),
        earlier => format!("{}#{}", column.name, earlier + 1),
    }
}

pub(super) fn names(columns: &[Column], positions: &[u32]) -> String {
    list(positions.iter().map(|&position| name(columns, position)))
}

fn length(micros: i64) -> String {
    format!("{}s", micros as f64 / 1e6)
}

fn layout(layout: Option<&Layout>) -> String {
    match layout {
        Some(layout) if layout.multiset => ", with no key".to_owned(),
        Some(layout) => clause("by", &names(&layout.columns, &layout.key)),
        None => String::new(),
    }
}

fn expiry(bound: Option<&TimeBound>, columns: &[Column]) -> String {
    bound.map_or_else(String::new, |bound| {
        // A window starts less than its size before its rows, so its lag is a microsecond short.
        let lag = bound.lag_micros.saturating_add(1).div_euclid(1000) * 1000;
        let (column, lag) = (name(columns, bound.column), length(lag));
        format!("; frees {column} {lag} behind the watermark")
    })
}

fn temporal_join(op: &TemporalJoin, left: &[Column], right: &[Column]) -> String {
    let term =
        |a: u32, operator: &str, b: u32| format!("{} {operator} {}", name(left, a), name(right, b));
    let keys = op.left_keys.iter().zip(&op.right_keys).map(|(a, b)| term(*a, "=", *b));
    let time = op.as_of.iter().map(|own| term(own.left_time, &own.comparison, own.right_time));
    let (kind, on) =
        (if op.is_outer { "left " } else { "" }, clause("on", &list(keys.chain(time))));
    match &op.as_of {
        Some(as_of) => format!("As-of {kind}join{on}{}", expiry(as_of.expire.as_ref(), left)),
        None => format!("Lookup {kind}join{on}; stores only the second input"),
    }
}

fn order(keys: &[SortKey], columns: &[Column]) -> String {
    let key = |key: &SortKey| {
        let direction = match (key.descending, key.nulls_first) {
            (false, false) => "",
            (false, true) => " NULLS FIRST",
            (true, false) => " DESC NULLS LAST",
            (true, true) => " DESC",
        };
        name(columns, key.column) + direction
    };
    clause("ordered by", &list(keys.iter().map(key)))
}

fn over(partition: &[u32], keys: &[SortKey], columns: &[Column]) -> String {
    clause("per", &names(columns, partition)) + &order(keys, columns)
}

fn call(call: &AggregateCall, input: &[Column]) -> String {
    let arguments = match names(input, &call.arguments) {
        none if none.is_empty() && call.function == "count" => "*".to_owned(),
        arguments => arguments,
    };
    let distinct = if call.distinct { "DISTINCT " } else { "" };
    let filter = clause("where", &names(input, call.filter.as_slice()));
    format!("{}({distinct}{arguments}{}{filter})", call.function, order(&call.order, input))
}

fn aggregate(op: &Aggregate, input: &[Column], output: &[Column]) -> String {
    let calls = list(op.calls.iter().map(|c| match op.phase() {
        Phase::Final => c.function.clone(),
        _ => call(c, input),
    }));
    let title = match op.phase() {
        Phase::Partial => "Pre-aggregate",
        _ if calls.is_empty() => "Distinct",
        _ => "Aggregate",
    };
    format!("{title} {calls}").trim_end().to_owned()
        + &clause("by", &names(input, &op.group))
        + &note(op.append_only && op.phase() != Phase::Partial, "append-only")
        + &expiry(op.expire.as_ref(), output)
}

fn join(op: &Join, left: &[Column], right: &[Column]) -> String {
    let kind = match op.kind() {
        join::Kind::Inner if op.left_keys.is_empty() && op.condition.is_none() => "Cross",
        join::Kind::Inner => "Inner",
        join::Kind::Left => "Left",
        join::Kind::Right => "Right",
        join::Kind::Full => "Full",
        join::Kind::Semi => "Semi",
        join::Kind::Anti => "Anti",
        join::Kind::Mark => "Mark",
    };
    let keys = op.left_keys.iter().zip(&op.right_keys).zip(&op.nulls_equal);
    let keys = list(keys.map(|((&l, &r), &nulls_equal)| {
        let equals = if nulls_equal { "IS NOT DISTINCT FROM" } else { "=" };
        format!("{} {equals} {}", name(left, l), name(right, r))
    }));
    let qualified = |side: &str, own: &[Column], other: &[Column]| -> Vec<Column> {
        let rename = |column: &Column| match other.iter().any(|c| c.name == column.name) {
            true => Column::new(format!("{side}.{}", column.name), &column.r#type),
            false => column.clone(),
        };
        own.iter().map(rename).collect()
    };
    let both = [qualified("left", left, right), qualified("right", right, left)].concat();
    format!("{kind} join")
        + &clause("on", &keys)
        + &clause("where", &list(op.condition.iter().map(|condition| expr(condition, &both))))
        + &note(keys.is_empty(), "no key, so one actor runs it")
        + &note(op.left_append_only && op.right_append_only, "append-only")
        + &expiry(op.left_expire.as_ref(), left).replace("frees", "frees left")
        + &expiry(op.right_expire.as_ref(), right).replace("frees", "frees right")
}

fn top_n(op: &TopN, input: &[Column]) -> String {
    let count = op.limit.map_or("all".to_owned(), |limit| limit.to_string());
    let skipped = if op.offset > 0 { format!(" after {}", op.offset) } else { String::new() };
    format!("Top {count}{skipped}")
        + &over(&op.partition, &op.order, input)
        + &note(op.with_ties, "with ties")
        + &note(op.emit_rank, "numbered")
        + &note(op.append_only, "append-only")
        + &expiry(op.expire.as_ref(), input)
}

/// How an operator that goes between its operands is written.
fn infix(function: &str) -> Option<String> {
    match function {
        "and" | "or" | "like" | "ilike" => Some(function.to_uppercase()),
        "is_distinct" => Some("IS DISTINCT FROM".to_owned()),
        "is_not_distinct" => Some("IS NOT DISTINCT FROM".to_owned()),
        _ => (!function.starts_with(char::is_alphabetic)).then(|| function.to_owned()),
    }
}

fn expr(value: &Expr, columns: &[Column]) -> String {
    let (function, arguments) = match &value.kind {
        Some(Kind::Column(position)) => return name(columns, *position),
        Some(Kind::Call(call)) => (call.function.as_str(), call.arguments.as_slice()),
        _ => return literal(value),
    };
    let is_logic = |function: &str| matches!(function, "and" | "or");
    let operand = |argument: &Expr| match scalar::as_call(argument) {
        Some((inner, _)) if is_logic(inner) || infix(inner).is_some() && !is_logic(function) => {
            format!("({})", expr(argument, columns))
        }
        _ => expr(argument, columns),
    };
    let plain = |arguments: &[Expr]| list(arguments.iter().map(|a| expr(a, columns)));
    match (function, arguments, infix(function)) {
        (_, [_, _, ..], Some(word)) => {
            arguments.iter().map(operand).collect::<Vec<_>>().join(&format!(" {word} "))
        }
        ("cast", [inner], _) => format!("{}::{}", operand(inner), value.r#type),
        ("not", [inner], _) => format!("NOT {}", operand(inner)),
        ("neg", [inner], _) => format!("-{}", operand(inner)),
        ("is_null", [inner], _) => format!("{} IS NULL", operand(inner)),
        ("is_not_null", [inner], _) => format!("{} IS NOT NULL", operand(inner)),
        ("in", [inner, candidates @ ..], _) => {
            format!("{} IN ({})", operand(inner), plain(candidates))
        }
        ("case", [branches @ .., otherwise], _) => {
            let branch =
                |pair: &[Expr]| format!("WHEN {} THEN {} ", plain(&pair[..1]), plain(&pair[1..]));
            let branches: String = branches.chunks(2).map(branch).collect();
            format!("CASE {branches}ELSE {} END", expr(otherwise, columns))
        }
        _ => format!("{function}({})", plain(arguments)),
    }
}

fn literal(value: &Expr) -> String {
    let is_number = value.r#type.parse::<noetl_types::Type>().is_ok_and(|t| t.is_number());
    match (scalar::as_literal(value).flatten(), scalar::as_bool(value)) {
        (None, _) => "NULL".to_owned(),
        (_, Some(truth)) => truth.to_string(),
        (Some(text), _) if is_number => text.to_owned(),
        (Some(text), _) => format!("'{}'", text.replace('\'', "''")),
    }
}
