//! Names result columns as PostgreSQL does. DataFusion wants the names of a select list to differ,
//! so a repeated one gets a suffix, which users never see.

use datafusion::sql::sqlparser::ast::{
    AccessExpr, DataType, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName,
    Select, SelectItem, SetExpr, TrimWhereField,
};

use crate::functions::UNMERGED;

const SUFFIX_MARK: char = '\u{1f}';
const NAMELESS: &str = "?column?";

/// The name to show for a field of a rewritten query.
pub fn output_name(field: &str) -> &str {
    field.split(SUFFIX_MARK).next().unwrap_or(field)
}

pub(super) fn suffixed(name: &str, position: usize) -> String {
    format!("{name}{SUFFIX_MARK}{position}")
}

/// The name that PostgreSQL gives a column that has no alias.
pub fn column_name(expr: &Expr) -> String {
    own_name(expr).unwrap_or_else(|| match expr {
        Expr::Nested(inner) => column_name(inner),
        Expr::Cast { data_type, .. } => type_name(data_type),
        Expr::TypedString(typed) => type_name(&typed.data_type),
        Expr::Interval(_) => "interval".to_owned(),
        Expr::Case { .. } => "case".to_owned(),
        _ => NAMELESS.to_owned(),
    })
}

/// A name that outlasts a cast.
fn own_name(expr: &Expr) -> Option<String> {
    let word = match expr {
        Expr::Identifier(name) => return Some(folded(name)),
        Expr::CompoundIdentifier(names) => return names.last().map(folded),
        Expr::CompoundFieldAccess { access_chain, .. }
            if let Some(AccessExpr::Dot(field)) = access_chain.last() =>
        {
            return own_name(field);
        }
        Expr::Nested(inner)
        | Expr::Cast { expr: inner, .. }
        | Expr::Collate { expr: inner, .. }
        | Expr::CompoundFieldAccess { root: inner, .. } => return own_name(inner),
        Expr::Case { else_result, .. } => return own_name(else_result.as_ref()?),
        Expr::Subquery(query) => return first_name(&query.body),
        Expr::Function(function) => {
            return match (last_part(&function.name), &function.args) {
                (name, FunctionArguments::List(list)) if name == UNMERGED => {
                    own_name(plain_argument(list.args.first()?)?)
                }
                (name, FunctionArguments::List(list)) if name == "unnest" => {
                    let inner = list.args.first().and_then(plain_argument).and_then(own_name);
                    inner.filter(|inner| inner == "generate_series").or(Some(name))
                }
                (name, _) => Some(name),
            };
        }
        Expr::Exists { negated: false, .. } => "exists",
        Expr::Array(_) => "array",
        Expr::Tuple(_) => "row",
        Expr::Extract { .. } => "extract",
        Expr::Substring { shorthand: true, .. } => "substr",
        Expr::Substring { .. } => "substring",
        Expr::Position { .. } => "position",
        Expr::Overlay { .. } => "overlay",
        Expr::Ceil { .. } => "ceil",
        Expr::Floor { .. } => "floor",
        Expr::AtTimeZone { .. } => "timezone",
        Expr::Trim { trim_where: Some(TrimWhereField::Leading), .. } => "ltrim",
        Expr::Trim { trim_where: Some(TrimWhereField::Trailing), .. } => "rtrim",
        Expr::Trim { .. } => "btrim",
        _ => return None,
    };
    Some(word.to_owned())
}

fn first_name(body: &SetExpr) -> Option<String> {
    match body {
        SetExpr::Select(select) => item_name(select.projection.first()?),
        SetExpr::Query(query) => first_name(&query.body),
        SetExpr::SetOperation { left, .. } => first_name(left),
        _ => None,
    }
}

pub(super) fn item_name(item: &SelectItem) -> Option<String> {
    match item {
        SelectItem::UnnamedExpr(expr) => Some(column_name(expr)),
        SelectItem::ExprWithAlias { alias, .. } => Some(folded(alias)),
        _ => None,
    }
}

fn type_name(data_type: &DataType) -> String {
    let spelled = data_type.to_string().to_lowercase();
    let base = spelled.split(['(', '[']).next().unwrap_or_default();
    let name = match base {
        "int" | "integer" => "int4",
        "bigint" => "int8",
        "smallint" => "int2",
        "real" => "float4",
        "float" | "double precision" => "float8",
        "boolean" => "bool",
        "decimal" => "numeric",
        "character varying" => "varchar",
        "char" | "character" => "bpchar",
        "timestamp with time zone" => "timestamptz",
        "timestamp without time zone" => "timestamp",
        "time without time zone" => "time",
        other => other,
    };
    name.to_owned()
}

pub fn plain_argument(argument: &FunctionArg) -> Option<&Expr> {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    }
}

/// An identifier as PostgreSQL reads it: in lower case unless it is quoted.
pub fn folded(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_ascii_lowercase() }
}

pub fn last_part(name: &ObjectName) -> String {
    name.0.last().and_then(|part| part.as_ident()).map(folded).unwrap_or_default()
}

/// Gives each item of a select list its name, and makes the names differ.
pub fn name_columns(select: &mut Select) {
    let has_wildcard = select.projection.iter().any(|item| item_name(item).is_none());
    let mut taken = std::collections::HashSet::new();
    for (position, item) in select.projection.iter_mut().enumerate() {
        let Some(mut name) = item_name(item) else { continue };
        let (expr, is_aliased) = match item {
            SelectItem::UnnamedExpr(expr) => (expr, false),
            SelectItem::ExprWithAlias { expr, .. } => (expr, true),
            _ => continue,
        };
        let is_column = matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_));
        let may_repeat_wildcard = has_wildcard && !is_aliased && matches!(expr, Expr::Cast { .. });
        if !taken.insert(name.clone()) || may_repeat_wildcard {
            name = suffixed(&name, position);
        } else if is_column || is_aliased {
            continue;
        }
        let expr = std::mem::replace(expr, Expr::Tuple(Vec::new()));
        *item = SelectItem::ExprWithAlias { expr, alias: Ident::with_quote('"', name) };
    }
}
