//! Spells every GROUP BY as a plain list, or as one GROUPING SETS of plain lists.

use datafusion::sql::sqlparser::ast::{Expr, FunctionArguments, GroupByExpr, Select, SelectItem};
use noetl_core::Result;

use super::{
    names::{last_part, plain_argument},
    order::at_position,
    template::expr_like,
};
use crate::too_complex;

/// PostgreSQL's limit.
const MAX_SETS: usize = 4096;

type Sets = Vec<Vec<Expr>>;

pub(super) fn expand_groups(select: &mut Select) -> Result<()> {
    let GroupByExpr::Expressions(elements, _) = &mut select.group_by else { return Ok(()) };
    let is_grouped = !elements.is_empty() || select.having.is_some();
    let is_plain = |element: &Expr| sets_of(element).is_ok_and(|sets| sets == [[element.clone()]]);
    if !elements.iter().all(is_plain) {
        let mut sets = product(elements)?;
        for set in &mut sets {
            *set = plain_set(set, &select.projection);
        }
        *elements = if sets.len() == 1 { sets.remove(0) } else { vec![Expr::GroupingSets(sets)] };
    }
    if is_grouped && elements.is_empty() {
        // `GROUP BY ()`, or HAVING alone, makes one group even if nothing is aggregated.
        select.having = Some(match select.having.take() {
            Some(condition) => expr_like("($0) AND count(*) >= 0", &[condition], None)?,
            None => expr_like("count(*) >= 0", &[], None)?,
        });
    }
    Ok(())
}

fn plain_set(set: &[Expr], items: &[SelectItem]) -> Vec<Expr> {
    let mut plain = Vec::new();
    for expr in set.iter().map(|expr| at_position(expr, items).unwrap_or(expr)) {
        if !plain.contains(expr) {
            plain.push(expr.clone());
        }
    }
    plain
}

fn check_count(sets: usize) -> Result<()> {
    match sets {
        ..=MAX_SETS => Ok(()),
        _ => Err(too_complex(format!("it has more than {MAX_SETS} grouping sets"))),
    }
}

/// Every way to take one set from each element.
fn product(elements: &[Expr]) -> Result<Sets> {
    elements.iter().try_fold(vec![Vec::new()], |so_far: Sets, element| {
        let next = sets_of(element)?;
        check_count(so_far.len() * next.len())?;
        Ok(so_far.iter().flat_map(|a| next.iter().map(|b| [a.as_slice(), b].concat())).collect())
    })
}

fn members(expr: &Expr) -> Vec<Expr> {
    match expr {
        Expr::Tuple(exprs) => exprs.clone(),
        _ => vec![expr.clone()],
    }
}

fn sets_of(element: &Expr) -> Result<Sets> {
    match element {
        Expr::Rollup(units) => {
            check_count(units.len() + 1)?;
            Ok((0..=units.len()).rev().map(|count| units[..count].concat()).collect())
        }
        Expr::Cube(units) => {
            check_count(1 << units.len().min(20))?;
            let subset = |mask: usize| {
                let chosen = units.iter().enumerate().filter(|(bit, _)| mask >> bit & 1 == 1);
                chosen.flat_map(|(_, unit)| unit.clone()).collect()
            };
            Ok((0..1 << units.len()).rev().map(subset).collect())
        }
        Expr::GroupingSets(lists) => lists.iter().try_fold(Sets::new(), |mut sets, list| {
            sets.extend(product(list)?);
            check_count(sets.len()).map(|()| sets)
        }),
        // Inside GROUPING SETS, the parser takes ROLLUP and CUBE for functions.
        Expr::Function(function) => match (last_part(&function.name).as_str(), &function.args) {
            (name @ ("rollup" | "cube"), FunctionArguments::List(list)) => {
                let units = list.args.iter().filter_map(plain_argument).map(members).collect();
                sets_of(&if name == "cube" { Expr::Cube(units) } else { Expr::Rollup(units) })
            }
            _ => Ok(vec![members(element)]),
        },
        _ => Ok(vec![members(element)]),
    }
}
