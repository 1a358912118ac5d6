//! The aggregates and window functions that are defined by others. Each is declared here alone, and
//! is then the same in a view and in an ad-hoc query.

use datafusion::sql::sqlparser::ast::{
    DuplicateTreatment, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments, Ident, OrderByExpr, Select, Statement, Value, WindowSpec, WindowType,
};
use noetl_core::{Error, Result};

use super::{
    names::{last_part, plain_argument},
    template::{call, expr_like},
    walk::{Part, walk},
};

const REGRESSIONS: [&str; 11] = [
    "corr",
    "covar_pop",
    "covar_samp",
    "regr_avgx",
    "regr_avgy",
    "regr_intercept",
    "regr_r2",
    "regr_slope",
    "regr_sxx",
    "regr_sxy",
    "regr_syy",
];

fn arguments(function: &Function) -> Vec<Expr> {
    let FunctionArguments::List(list) = &function.args else { return Vec::new() };
    list.args.iter().filter_map(plain_argument).cloned().collect()
}

fn ascending(expr: &Expr) -> OrderByExpr {
    OrderByExpr { expr: expr.clone(), options: Default::default(), with_fill: None }
}

/// Another aggregate of one value, over the same rows and in the same order as `like`.
fn aggregate(name: &str, value: Expr, like: &Function) -> Function {
    let mut other =
        Function { name: vec![Ident::new(name)].into(), within_group: Vec::new(), ..like.clone() };
    if let FunctionArguments::List(list) = &mut other.args {
        list.args = vec![FunctionArg::Unnamed(FunctionArgExpr::Expr(value))];
    }
    other
}

/// `None` leaves the call, which may have been changed in place.
pub(super) fn respell(function: &mut Function) -> Result<Option<Expr>> {
    let (name, values) = (last_part(&function.name), arguments(function));
    let collected = |value| Expr::Function(aggregate("array_agg", value, function));
    let respelled = match (name.as_str(), &values[..], &function.within_group[..]) {
        ("percentile_cont" | "percentile_disc", [_], [key]) | ("mode", [], [key]) => {
            let is_descending = Expr::value(Value::Boolean(key.options.asc == Some(false)));
            call(
                &format!("{name}_of"),
                &[&[collected(key.expr.clone()), is_descending], &values[..]].concat(),
            )?
        }
        ("percentile_disc" | "mode", ..) => {
            return Err(Error::invalid(format!("{name} needs WITHIN GROUP (ORDER BY one value)"))
                .with_sqlstate("42809"));
        }
        ("jsonb_object_agg" | "json_object_agg", [_, _], []) => {
            call("jsonb_merged", &[collected(call("jsonb_build_object", &values)?)])?
        }
        // DataFusion cannot take a row out of its own two.
        ("bool_or" | "bool_and" | "every", [value], []) if function.over.is_some() => {
            let test = expr_like("CAST(($0) AND true AS int)", std::slice::from_ref(value), None)?;
            let extreme = aggregate(if name == "bool_or" { "max" } else { "min" }, test, function);
            expr_like("($0 = 1)", &[Expr::Function(extreme)], None)?
        }
        _ => {
            adjust(&name, &values, function)?;
            return Ok(None);
        }
    };
    Ok(Some(respelled))
}

fn adjust(name: &str, values: &[Expr], function: &mut Function) -> Result<()> {
    let FunctionArguments::List(list) = &mut function.args else { return Ok(()) };
    let is_distinct = list.duplicate_treatment == Some(DuplicateTreatment::Distinct);
    let is_untyped = |value: &Expr| matches!(value, Expr::Value(literal) if !matches!(literal.value, Value::Number(..)));
    let first = match (name, values) {
        // PostgreSQL finds the distinct values by sorting them.
        ("array_agg" | "string_agg" | "jsonb_agg" | "json_agg", [value, ..])
            if is_distinct && list.clauses.is_empty() =>
        {
            list.clauses.push(FunctionArgumentClause::OrderBy(vec![ascending(value)]));
            return Ok(());
        }
        ("count", [Expr::Tuple(row)]) if is_distinct => call("jsonb_build_array", row)?,
        // The result has the type that holds the default too.
        ("lag" | "lead", [value, _, default]) if !is_untyped(default) => expr_like(
            "CASE WHEN true THEN $0 ELSE $1 END",
            &[value.clone(), default.clone()],
            None,
        )?,
        _ => return Ok(()),
    };
    list.args[0] = FunctionArg::Unnamed(FunctionArgExpr::Expr(first));
    Ok(())
}

/// Call it once named windows are spelled out.
pub(super) fn respell_windows(select: &mut Select) -> Result<()> {
    walk(&mut select.projection, &mut |part| {
        let Part::Expr(expr) = part else { return Ok(()) };
        let Expr::Function(function @ Function { over: Some(WindowType::WindowSpec(window)), .. }) =
            &*expr
        else {
            return Ok(());
        };
        let values = arguments(function);
        let (position, template) = match (last_part(&function.name).as_str(), values.len()) {
            ("ntile", 1) => ("row_number()", "ntile_of($0, $1, $2)"),
            ("percent_rank", 0) => ("rank()", "(CAST($0 - 1 AS float8) / greatest($1 - 1, 1))"),
            ("cume_dist", 0) => ("count(*)", "(CAST($0 AS float8) / $1)"),
            _ => return Ok(()),
        };
        let over = |call: &str, order_by: &[OrderByExpr]| {
            let mut call = expr_like(call, &[], None)?;
            if let Expr::Function(function) = &mut call {
                let window = WindowSpec {
                    order_by: order_by.to_vec(),
                    window_frame: None,
                    ..window.clone()
                };
                function.over = Some(WindowType::WindowSpec(window));
            }
            Ok::<_, Error>(call)
        };
        let parts =
            [vec![over(position, &window.order_by)?, over("count(*)", &[])?], values].concat();
        *expr = expr_like(template, &parts, None)?;
        Ok(())
    })
}

/// For a view, which must be able to take any pair out again. An ad-hoc query keeps running totals.
pub(super) fn respell_regressions(statement: &mut Statement) -> Result<()> {
    walk(statement, &mut |part| {
        let function = match &part {
            Part::Expr(Expr::Function(function)) => Some(function),
            _ => None,
        };
        let respelled = function.map(regression).transpose()?.flatten();
        match (part, respelled) {
            (Part::SelectStart(select), _) => super::rewrite::name_respelled(select),
            (Part::Expr(expr), Some(respelled)) => *expr = respelled,
            _ => {}
        }
        Ok(())
    })
}

fn regression(function: &Function) -> Result<Option<Expr>> {
    let (name, values) = (last_part(&function.name), arguments(function));
    let [y, x] = &values[..] else { return Ok(None) };
    if name == "regr_count" {
        let both = expr_like("CASE WHEN ($0) IS NOT NULL THEN $1 END", &values, None)?;
        return Ok(Some(Expr::Function(aggregate("count", both, function))));
    }
    if !REGRESSIONS.contains(&name.as_str()) {
        return Ok(None);
    }
    let in_pairs = |value: &Expr| {
        let mut collected = aggregate(
            "array_agg",
            expr_like("CAST($0 AS float8)", std::slice::from_ref(value), None)?,
            function,
        );
        if let (FunctionArguments::List(list), None) = (&mut collected.args, &function.over) {
            list.clauses = vec![FunctionArgumentClause::OrderBy(vec![ascending(y), ascending(x)])];
        }
        Ok::<_, Error>(Expr::Function(collected))
    };
    call(
        "regression_of",
        &[Expr::value(Value::SingleQuotedString(name)), in_pairs(y)?, in_pairs(x)?],
    )
    .map(Some)
}
