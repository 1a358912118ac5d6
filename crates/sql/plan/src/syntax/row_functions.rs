//! Functions that return rows, in FROM. Each becomes a lateral query that unnests arrays.

use datafusion::sql::sqlparser::ast::{
    CastKind, DataType, Expr, Ident, Query, SelectItem, SetExpr, TableAlias, TableAliasColumnDef,
    TableFactor, Value,
};
use noetl_core::{Error, Result};
use noetl_expr::array_function;
use noetl_types::Type;

use super::{
    names::{column_name, folded, last_part},
    template::{alias, call, derived, expr_like, query_like, unsupported},
    walk::{Part, walk},
};

/// Its one column is named after its alias.
pub(super) fn unnest(
    function: &str,
    arrays: &[Expr],
    given: Option<TableAlias>,
    numbered: bool,
) -> Result<TableFactor> {
    let alias = given.unwrap_or_else(|| alias(Ident::new(function), []));
    let names = match arrays {
        [_] => vec![alias.name.clone()],
        _ => (1..=arrays.len()).map(|n| Ident::new(format!("unnest_{n}"))).collect(),
    };
    side_by_side(arrays, alias, names, numbered)
}

/// `names` are for the columns that the alias does not name.
fn side_by_side(
    arrays: &[Expr],
    mut alias: TableAlias,
    mut names: Vec<Ident>,
    numbered: bool,
) -> Result<TableFactor> {
    let mut items: Vec<_> = (0..arrays.len()).map(|at| format!("unnest(${at}) AS c{at}")).collect();
    if numbered {
        let lengths: Vec<_> = (0..arrays.len()).map(|at| format!("cardinality(${at})")).collect();
        let last = format!("CAST(greatest({}) AS bigint)", lengths.join(", "));
        items.push(format!("unnest(generate_series(CAST(1 AS bigint), {last})) AS ordinality"));
        names.push(Ident::new("ordinality"));
    }
    let unnamed = names.into_iter().skip(alias.columns.len());
    alias.columns.extend(unnamed.map(|name| TableAliasColumnDef { name, data_type: None }));
    Ok(derived(query_like(&format!("SELECT {}", items.join(", ")), arrays, None)?, alias, true))
}

fn with_jsonb(function: &str) -> String {
    function
        .strip_prefix("json_")
        .map_or_else(|| function.to_owned(), |rest| format!("jsonb_{rest}"))
}

/// `None` for any other function, and for one that the expressions' own respelling takes care of.
pub(super) fn of_json(
    function: &str,
    values: &[Expr],
    given: &mut Option<TableAlias>,
    numbered: bool,
) -> Result<Option<TableFactor>> {
    let name = with_jsonb(function);
    let mut alias = || given.take().unwrap_or_else(|| alias(Ident::new(function), []));
    let rows = match (name.as_str(), array_function(&name)) {
        ("jsonb_each" | "jsonb_each_text", _) => {
            let arrays =
                [call("jsonb_keys", values)?, call(&name.replace("each", "values"), values)?];
            side_by_side(&arrays, alias(), ["key", "value"].map(Ident::new).into(), numbered)
        }
        ("jsonb_to_recordset" | "jsonb_to_record", _) if numbered => Err(unsupported(&format!(
            "{function} WITH ORDINALITY (number jsonb_array_elements instead)"
        ))),
        ("jsonb_to_recordset", _) => records(function, call("jsonb_records", values)?, alias()),
        ("jsonb_to_record", _) => {
            records(function, call("make_array", &[call("jsonb_record", values)?])?, alias())
        }
        (_, Some(as_array)) if numbered => {
            let (alias, array) = (alias(), call(as_array, values)?);
            let column =
                if name.contains("elements") { Ident::new("value") } else { alias.name.clone() };
            side_by_side(&[array], alias, vec![column], numbered)
        }
        _ => return Ok(None),
    };
    rows.map(Some)
}

/// The objects of an array, as the columns that an alias declares.
fn records(function: &str, objects: Expr, mut declared: TableAlias) -> Result<TableFactor> {
    let mut fields = Vec::new();
    for column in &mut declared.columns {
        fields.extend(column.data_type.take().map(|ty| field(&column.name, ty)).transpose()?);
    }
    if fields.is_empty() || fields.len() < declared.columns.len() {
        let message =
            format!("{function} needs its columns with their types, as in AS t(id int, name text)");
        return Err(Error::invalid(message).with_sqlstate("42601"));
    }
    let items: Vec<_> = (0..fields.len()).map(|at| format!("${at} AS c{at}")).collect();
    let rows = format!("(SELECT unnest(${}) AS noetl_record) AS noetl_records", fields.len());
    fields.push(objects);
    Ok(derived(
        query_like(&format!("SELECT {} FROM {rows}", items.join(", ")), &fields, None)?,
        declared,
        true,
    ))
}

fn field(name: &Ident, data_type: DataType) -> Result<Expr> {
    let member = "nullif(noetl_record -> $0, CAST('null' AS jsonb))";
    let template = match data_type.to_string().parse() {
        Ok(Type::Jsonb) => member.to_owned(),
        Ok(Type::Array(element)) if *element == Type::Jsonb => format!("jsonb_elements({member})"),
        Ok(Type::Array(_)) => format!("jsonb_elements_text({member})"),
        _ => "noetl_record ->> $0".to_owned(),
    };
    let expr = Box::new(expr_like(
        &template,
        &[Expr::value(Value::SingleQuotedString(folded(name)))],
        None,
    )?);
    Ok(Expr::Cast { kind: CastKind::Cast, expr, data_type, array: false, format: None })
}

/// The one column of `jsonb_array_elements(…) AS e` is both `e` and `e.value`. This respells the second
/// as the first.
pub(super) fn name_values(query: &mut Query) -> Result<()> {
    let SetExpr::Select(select) = query.body.as_mut() else { return Ok(()) };
    let tables = select
        .from
        .iter()
        .flat_map(|from| from.joins.iter().map(|join| &join.relation).chain([&from.relation]));
    let names: Vec<_> = tables
        .filter_map(|table| match table {
            TableFactor::Table {
                name,
                args: Some(_),
                alias: Some(alias),
                with_ordinality: false,
                ..
            }
            | TableFactor::Function { name, alias: Some(alias), with_ordinality: false, .. } => {
                let is_elements = with_jsonb(&last_part(name)).starts_with("jsonb_array_elements");
                (is_elements && alias.columns.is_empty()).then(|| folded(&alias.name))
            }
            _ => None,
        })
        .collect();
    if names.is_empty() {
        return Ok(());
    }
    let is_value = |path: &[Ident]| matches!(path, [table, column] if names.contains(&folded(table)) && folded(column) == "value");
    for item in &mut select.projection {
        if let SelectItem::UnnamedExpr(expr) = item
            && column_name(expr) == "value"
        {
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::new("value") };
        }
    }
    walk(query, &mut |part| {
        match part {
            Part::Expr(Expr::CompoundIdentifier(path)) if is_value(path) => {
                path[1] = path[0].clone()
            }
            _ => {}
        }
        Ok(())
    })
}
