//! Respells an operator, literal, cast or special form as a call of one of our functions.

use datafusion::sql::sqlparser::ast::*;
use noetl_core::{Error, Result};
use noetl_types::Type;

use super::udf::{CASE, CASE_OF, CAST, NUMBER};
use crate::registry;

/// Other names for a function.
const SYNONYMS: [(&str, &str); 20] = [
    // Stored plans call DataFusion's functions of these five names, which mean something else.
    ("encode", "encode_bytes"),
    ("decode", "decode_text"),
    ("array_replace", "array_replace_each"),
    ("array_dims", "array_bounds"),
    ("array_ndims", "array_dimensions"),
    ("row_to_json", "to_jsonb"),
    ("nvl", "coalesce"),
    ("ifnull", "coalesce"),
    ("current_timestamp", "now"),
    ("transaction_timestamp", "now"),
    ("statement_timestamp", "now"),
    ("uuid_generate_v4", "gen_random_uuid"),
    ("to_json", "to_jsonb"),
    ("array_to_json", "to_jsonb"),
    ("every", "bool_and"),
    ("variance", "var_samp"),
    ("var", "var_samp"),
    ("stddev", "stddev_samp"),
    ("mean", "avg"),
    ("datepart", "date_part"),
];

/// Functions that return rows, each with the function that returns them as an array.
const ROW_FUNCTIONS: [(&str, &str); 6] = [
    ("jsonb_array_elements", "jsonb_elements"),
    ("jsonb_array_elements_text", "jsonb_elements_text"),
    ("jsonb_object_keys", "jsonb_keys"),
    ("jsonb_path_query", "jsonb_path_items"),
    ("regexp_split_to_table", "regexp_split_to_array"),
    ("string_to_table", "string_to_array"),
];

/// For a function that returns rows of one column: the one that returns them as an array.
pub fn array_function(name: &str) -> Option<&'static str> {
    ROW_FUNCTIONS.iter().find(|own| own.0 == name).map(|own| own.1)
}

pub(super) fn plain_argument(argument: &FunctionArg) -> Option<&Expr> {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    }
}

pub(super) fn null() -> Expr {
    Expr::value(Value::Null)
}

fn string(text: impl ToString) -> Expr {
    Expr::value(Value::SingleQuotedString(text.to_string()))
}

fn number(text: impl ToString) -> Expr {
    call(NUMBER, [string(text)])
}

fn name(name: &str) -> ObjectName {
    vec![Ident::with_quote('"', name)].into()
}

fn call(function: &str, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    let args = arguments.into_iter().map(|arg| FunctionArg::Unnamed(FunctionArgExpr::Expr(arg)));
    let list =
        FunctionArgumentList { duplicate_treatment: None, args: args.collect(), clauses: vec![] };
    Expr::Function(Function {
        name: name(function),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(list),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: vec![],
    })
}

fn cast(value: Expr, to: &Type) -> Expr {
    call(CAST, [value, string(to)])
}

fn negate_if(negated: bool, expr: Expr) -> Expr {
    if negated { Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(expr) } } else { expr }
}

fn connect(op: BinaryOperator, left: Expr, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

/// A balanced tree of `OR`, since the planner's time for a chain grows with its length squared.
fn any_of(mut tests: Vec<Expr>) -> Expr {
    if tests.len() <= 1 {
        return tests.pop().unwrap_or_else(|| Expr::value(Value::Boolean(false)));
    }
    let later = tests.split_off(tests.len() / 2);
    connect(BinaryOperator::Or, any_of(tests), any_of(later))
}

fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{what} is not supported")).with_sqlstate("0A000")
}

/// The text of a string, or of a number that was rewritten already.
fn literal_text(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Value(value) => value.value.clone().into_string(),
        Expr::Function(Function { name, args: FunctionArguments::List(list), .. })
            if function_name(name)? == NUMBER =>
        {
            literal_text(plain_argument(list.args.first()?)?)
        }
        _ => None,
    }
}

/// The name without `pg_catalog`, and with `jsonb` for `json`.
pub(super) fn function_name(name: &ObjectName) -> Option<String> {
    let fold = |part: &ObjectNamePart| {
        let ident = part.as_ident()?;
        Some(if ident.quote_style.is_some() {
            ident.value.clone()
        } else {
            ident.value.to_lowercase()
        })
    };
    let name = match name.0.as_slice() {
        [name] => fold(name)?,
        [schema, name] if fold(schema)? == "pg_catalog" => fold(name)?,
        _ => return None,
    };
    Some(name.strip_prefix("json_").map_or(name.clone(), |rest| format!("jsonb_{rest}")))
}

/// `FROM jsonb_array_elements(x) AS e` becomes `FROM unnest(…) AS e (e)`.
pub(super) fn unnest_row_function(table: &mut TableFactor) {
    let (TableFactor::Table {
        name,
        alias,
        args: Some(TableFunctionArgs { args, .. }),
        with_ordinality,
        ..
    }
    | TableFactor::Function { name, alias, args, with_ordinality, .. }) = table
    else {
        return;
    };
    let name = function_name(name);
    let Some((name, as_array)) = ROW_FUNCTIONS.iter().find(|f| Some(f.0) == name.as_deref()) else {
        return;
    };
    let unnamed = TableAlias { explicit: true, name: Ident::new(*name), columns: vec![], at: None };
    let named = alias.is_some();
    let mut alias = alias.take().unwrap_or(unnamed);
    if alias.columns.is_empty() {
        let column = if !named && name.contains("elements") {
            Ident::new("value")
        } else {
            alias.name.clone()
        };
        alias.columns.push(TableAliasColumnDef { name: column, data_type: None });
    }
    *table = TableFactor::UNNEST {
        alias: Some(alias),
        array_exprs: vec![call(as_array, args.iter().filter_map(plain_argument).cloned())],
        with_offset: false,
        with_offset_alias: None,
        with_ordinality: *with_ordinality,
    };
}

pub(super) fn rewrite(expr: Expr) -> Result<Expr> {
    let is_subquery = |expr: &Expr| matches!(expr, Expr::Subquery(_));
    Ok(match expr {
        Expr::Value(ValueWithSpan { value: Value::Number(text, _), .. }) => {
            number(text.replace('_', ""))
        }
        Expr::Value(ValueWithSpan {
            value: Value::UnicodeStringLiteral(text) | Value::NationalStringLiteral(text),
            ..
        }) => string(text),
        Expr::TypedString(typed) => cast_to(Expr::Value(typed.value), typed.data_type),
        Expr::Cast {
            kind: CastKind::Cast | CastKind::DoubleColon,
            expr,
            data_type,
            array: false,
            format: None,
        } => cast_to(*expr, data_type),
        Expr::Interval(interval) => {
            let text = literal_text(&interval.value)
                .ok_or_else(|| unsupported("INTERVAL of an expression"))?;
            let unit = interval.last_field.or(interval.leading_field);
            match unit {
                Some(unit) if text.trim().parse::<f64>().is_ok() => {
                    cast(string(format!("{text} {unit}")), &Type::Interval)
                }
                // What is finer than the last field is cut off.
                Some(unit) if unit != DateTimeField::Second => {
                    call("date_trunc", [string(unit), cast(string(text), &Type::Interval)])
                }
                _ => cast(string(text), &Type::Interval),
            }
        }
        Expr::Array(array) => call("make_array", array.elem),
        Expr::UnaryOp { op, expr } => match (op, literal_text(&expr)) {
            (UnaryOperator::Minus, Some(text)) if matches!(*expr, Expr::Function(_)) => {
                number(text.strip_prefix('-').map_or(format!("-{text}"), str::to_owned))
            }
            (UnaryOperator::Minus, _) => call("neg", [*expr]),
            (UnaryOperator::BitwiseNot, _) => call("bit_not", [*expr]),
            (UnaryOperator::PGAbs, _) => call("abs", [*expr]),
            (UnaryOperator::PGSquareRoot, _) => call("sqrt", [*expr]),
            (op, _) => Expr::UnaryOp { op, expr },
        },
        Expr::BinaryOp { left, op: op @ (BinaryOperator::And | BinaryOperator::Or), right } => {
            Expr::BinaryOp { left, op, right }
        }
        Expr::BinaryOp { left, op, right } => {
            let (name, negated) = operator_name(&op);
            negate_if(negated, operator(&name, *left, *right)?)
        }
        Expr::IsDistinctFrom(left, right) => operator("is_distinct", *left, *right)?,
        Expr::IsNotDistinctFrom(left, right) => operator("is_not_distinct", *left, *right)?,
        Expr::AnyOp { left, compare_op, right, .. } if !is_subquery(&right) => {
            quantified(&compare_op, true, *left, *right)
        }
        Expr::AllOp { left, compare_op, right } if !is_subquery(&right) => {
            quantified(&compare_op, false, *left, *right)
        }
        Expr::InList { expr, list, negated } if matches!(*expr, Expr::Tuple(_)) => {
            let tests = list.into_iter().map(|row| operator("=", (*expr).clone(), row));
            negate_if(negated, any_of(tests.collect::<Result<_>>()?))
        }
        Expr::Like { negated, any, expr, pattern, escape_char } => {
            like("like", negated, any, *expr, *pattern, escape_char)
        }
        Expr::ILike { negated, any, expr, pattern, escape_char } => {
            like("ilike", negated, any, *expr, *pattern, escape_char)
        }
        Expr::SimilarTo { negated, expr, pattern, escape_char } => {
            let escape = escape_char.map_or(string('\\'), Expr::Value);
            negate_if(negated, call("~", [*expr, call("similar_to_escape", [*pattern, escape])]))
        }
        Expr::Case { operand, conditions, else_result, .. } => {
            let name = if operand.is_some() { CASE_OF } else { CASE };
            let branches = conditions.into_iter().flat_map(|when| [when.condition, when.result]);
            let otherwise = else_result.map_or(null(), |otherwise| *otherwise);
            call(
                name,
                operand.map(|operand| *operand).into_iter().chain(branches).chain([otherwise]),
            )
        }
        Expr::AtTimeZone { timestamp, time_zone } => call("timezone", [*time_zone, *timestamp]),
        Expr::Extract { field, expr, .. } => {
            call("extract", [string(field.to_string().trim_matches('\'').to_lowercase()), *expr])
        }
        Expr::Position { expr, r#in } => call("strpos", [*r#in, *expr]),
        Expr::Substring { expr, substring_from, substring_for, shorthand, .. } => {
            let from = substring_from.map_or(number(1), |from| *from);
            let name = if shorthand { "substr" } else { "substring" };
            call(name, [*expr, from].into_iter().chain(substring_for.map(|count| *count)))
        }
        Expr::Collate { expr, collation } => {
            let name = collation
                .0
                .last()
                .and_then(ObjectNamePart::as_ident)
                .map(|name| name.value.as_str());
            if !matches!(name, Some("C" | "POSIX" | "default" | "ucs_basic")) {
                return Err(unsupported(format!("the collation {collation}")));
            }
            *expr
        }
        Expr::CompoundFieldAccess { root, access_chain } => subscripts(*root, access_chain)?,
        Expr::Function(function) => rewrite_function(function)?,
        other => other,
    })
}

/// A type that we do not know stays, for a type planner to resolve or refuse.
fn cast_to(value: Expr, data_type: DataType) -> Expr {
    let written = data_type.to_string().replace('"', "");
    let name = if written.eq_ignore_ascii_case("jsonpath") { "text" } else { &written };
    let Ok(ty) = name.parse::<Type>() else {
        let expr = Box::new(value);
        return Expr::Cast { kind: CastKind::Cast, expr, data_type, array: false, format: None };
    };
    let is_time = matches!(ty, Type::Date | Type::Timestamp | Type::TimestampTz);
    let relative = Some(&value)
        .filter(|_| is_time)
        .and_then(literal_text)
        .and_then(|text| relative_time(&text));
    let value = cast(relative.unwrap_or(value), &ty);
    match data_type {
        DataType::Varchar(Some(CharacterLength::IntegerLength { length, .. }))
        | DataType::CharacterVarying(Some(CharacterLength::IntegerLength { length, .. }))
        | DataType::Char(Some(CharacterLength::IntegerLength { length, .. }))
        | DataType::Character(Some(CharacterLength::IntegerLength { length, .. })) => {
            call("left", [value, number(length)])
        }
        DataType::Char(None) | DataType::Character(None) => call("left", [value, number(1)]),
        DataType::Timestamp(Some(digits @ ..6), _) | DataType::Time(Some(digits @ ..6), _) => {
            call("round_seconds", [value, number(digits)])
        }
        _ => value,
    }
}

/// The value of a literal such as `'today'`.
fn relative_time(text: &str) -> Option<Expr> {
    let days = match text.trim().to_ascii_lowercase().as_str() {
        "now" => return Some(call("now", [])),
        "yesterday" => -1,
        "today" => 0,
        "tomorrow" => 1,
        _ => return None,
    };
    Some(call("+", [cast(call("now", []), &Type::Date), number(days)]))
}

/// The operator's function, and whether to negate it.
fn operator_name(operator: &BinaryOperator) -> (String, bool) {
    let symbol = match operator {
        BinaryOperator::PGCustomBinaryOperator(path) => path.last().cloned().unwrap_or_default(),
        other => other.to_string(),
    };
    match symbol.strip_prefix('!').unwrap_or(&symbol) {
        "=" if symbol == "!=" => ("<>".to_owned(), false),
        "~~" => ("like".to_owned(), symbol.starts_with('!')),
        "~~*" => ("ilike".to_owned(), symbol.starts_with('!')),
        name => (name.to_owned(), symbol.starts_with('!')),
    }
}

fn operator(name: &str, left: Expr, right: Expr) -> Result<Expr> {
    match (left, right) {
        (Expr::Tuple(left), Expr::Tuple(right)) if left.len() == right.len() => {
            let pairs = left.into_iter().zip(right).rev();
            let compared = pairs.fold(None, |rest, (a, b)| Some(compare_rows(name, [a, b], rest)));
            compared.ok_or_else(|| unsupported("an empty row"))
        }
        (left, right) if registry::contains(name) => Ok(call(name, [left, right])),
        _ => Err(unsupported(format!("the operator {name}"))),
    }
}

/// Compares two rows, given their first values and the comparison of the rest.
fn compare_rows(name: &str, first: [Expr; 2], rest: Option<Expr>) -> Expr {
    match (name, rest) {
        (_, None) => call(name, first),
        ("=" | "is_not_distinct", Some(rest)) => {
            connect(BinaryOperator::And, call(name, first), rest)
        }
        ("<>" | "is_distinct", Some(rest)) => connect(BinaryOperator::Or, call(name, first), rest),
        (_, Some(rest)) => {
            let tied = connect(BinaryOperator::And, call("=", first.clone()), rest);
            connect(BinaryOperator::Or, call(name.trim_end_matches('='), first), tied)
        }
    }
}

fn quantified(operator: &BinaryOperator, any: bool, value: Expr, array: Expr) -> Expr {
    let (name, negated) = operator_name(operator);
    let quantifier = if any != negated { "any" } else { "all" };
    negate_if(negated, call(&format!("{name} {quantifier}"), [value, array]))
}

fn like(
    name: &str,
    negated: bool,
    any: bool,
    text: Expr,
    pattern: Expr,
    escape: Option<ValueWithSpan>,
) -> Expr {
    let name = match (any, negated) {
        (false, _) => name.to_owned(),
        (true, false) => format!("{name} any"),
        (true, true) => format!("{name} all"),
    };
    let pattern = match escape {
        Some(escape) => call("like_escape", [pattern, Expr::Value(escape)]),
        None => pattern,
    };
    negate_if(negated, call(&name, [text, pattern]))
}

fn subscripts(root: Expr, chain: Vec<AccessExpr>) -> Result<Expr> {
    chain.into_iter().try_fold(root, |value, access| {
        Ok(match (value, access) {
            (Expr::Identifier(table), AccessExpr::Dot(Expr::Identifier(column))) => {
                Expr::CompoundIdentifier(vec![table, column])
            }
            (Expr::CompoundIdentifier(path), AccessExpr::Dot(Expr::Identifier(column))) => {
                Expr::CompoundIdentifier([path, vec![column]].concat())
            }
            (value, AccessExpr::Subscript(Subscript::Index { index })) => {
                call("subscript", [value, index])
            }
            (
                value,
                AccessExpr::Subscript(Subscript::Slice { lower_bound, upper_bound, stride: None }),
            ) => call(
                "slice",
                [value, lower_bound.unwrap_or(number(1)), upper_bound.unwrap_or(number(i32::MAX))],
            ),
            (root, access) => {
                Expr::CompoundFieldAccess { root: Box::new(root), access_chain: vec![access] }
            }
        })
    })
}

fn rewrite_function(mut function: Function) -> Result<Expr> {
    let Some(written) = function_name(&function.name) else { return Ok(Expr::Function(function)) };
    let arguments = match &function.args {
        FunctionArguments::List(list) => list.args.as_slice(),
        _ => &[],
    };
    let plain = || arguments.iter().filter_map(plain_argument).cloned();
    let now_as = |ty| cast(call("now", []), &ty);
    Ok(match (written.as_str(), arguments.len()) {
        ("current_date", 0) => now_as(Type::Date),
        ("localtimestamp", _) => now_as(Type::Timestamp),
        ("localtime" | "current_time", _) => now_as(Type::Time),
        ("current_timestamp", _) => call("now", []),
        ("date", 1) => call(CAST, plain().chain([string(Type::Date)])),
        ("age", 1) => call("age", [now_as(Type::Date)].into_iter().chain(plain())),
        ("make_interval", ..=7) => call("make_interval", interval_arguments(arguments)?),
        ("jsonb_each" | "jsonb_each_text" | "jsonb_to_record" | "jsonb_to_recordset", _) => {
            return Err(unsupported(format!("{written} outside FROM")));
        }
        ("jsonb_agg", 1) => {
            function.name = name("array_agg");
            call("to_jsonb", [Expr::Function(function)])
        }
        _ => {
            if let Some(as_array) = array_function(&written) {
                return Ok(call("unnest", [call(as_array, plain())]));
            }
            let synonym = SYNONYMS.iter().find(|synonym| synonym.0 == written);
            if let Some(ours) =
                synonym.map(|s| s.1).or(registry::contains(&written).then_some(&written))
            {
                function.name = name(ours);
            } else if function.name.0.len() > 1 {
                function.name.0.remove(0);
            }
            Expr::Function(function)
        }
    })
}

fn interval_arguments(arguments: &[FunctionArg]) -> Result<[Expr; 7]> {
    const NAMES: [&str; 7] = ["years", "months", "weeks", "days", "hours", "mins", "secs"];
    let mut all = NAMES.map(|_| number(0));
    for (position, argument) in arguments.iter().enumerate() {
        let place =
            |name: &Ident| NAMES.iter().position(|known| name.value.eq_ignore_ascii_case(known));
        let (position, value) = match argument {
            FunctionArg::Unnamed(value) => (Some(position), value),
            FunctionArg::Named { name, arg, .. }
            | FunctionArg::ExprNamed { name: Expr::Identifier(name), arg, .. } => {
                (place(name), arg)
            }
            FunctionArg::ExprNamed { arg, .. } => (None, arg),
        };
        let (Some(position), FunctionArgExpr::Expr(value)) = (position, value) else {
            return Err(unsupported(format!("the argument `{argument}` of make_interval")));
        };
        all[position] = value.clone();
    }
    Ok(all)
}
