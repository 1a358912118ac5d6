//! Computes a repeated subexpression once.
//!
//! Only one that every row reaches anyway is taken out, so that nothing new can fail.

use noetl_pb::{Expr, expr::Kind};

use crate::{
    rel::{Columns, Op, Rel},
    scalar::{self, as_call},
};

/// Each costs a pass over the expressions, and may cost a node.
const MAX_PER_OPERATOR: usize = 8;
const MAX_SEARCHED_SIZE: usize = 2000;

pub(super) fn reuse(rel: &mut Rel, columns: &mut Columns) {
    for _ in 0..MAX_PER_OPERATOR {
        if !(take_out(rel, true, columns) || take_out(rel, false, columns)) {
            break;
        }
    }
    rel.inputs.iter_mut().for_each(|input| reuse(input, columns));
}

fn exprs(op: &mut Op) -> Vec<&mut Expr> {
    match op {
        Op::Map(definitions) => definitions.iter_mut().map(|pair| &mut pair.1).collect(),
        Op::Filter(predicates) => predicates.iter_mut().collect(),
        _ => Vec::new(),
    }
}

/// Moves one subexpression into a Map below `rel`, or below the Filter that `rel` reads.
fn take_out(rel: &mut Rel, with_filter: bool, columns: &mut Columns) -> bool {
    let (above, lowest) = match (with_filter, &rel.op, rel.inputs.first().map(|input| &input.op)) {
        (true, Op::Map(_), Some(Op::Filter(_))) => (exprs(&mut rel.op), &mut rel.inputs[0]),
        (false, Op::Map(_) | Op::Filter(_), _) => (Vec::new(), rel),
        _ => return false,
    };
    let is_filter = matches!(lowest.op, Op::Filter(_));
    let mut all = exprs(&mut lowest.op);
    let always_run = if is_filter { all.len().min(1) } else { all.len() };
    all.extend(above);
    if all.iter().map(|expr| scalar::size(expr)).sum::<usize>() > MAX_SEARCHED_SIZE {
        return false;
    }
    let is_repeated = |part: &Expr| all.iter().map(|expr| count(expr, part)).sum::<usize>() > 1;
    let found = all[..always_run].iter().find_map(|expr| find(expr, &is_repeated));
    let Some(part) = found.cloned() else { return false };
    let id = lowest.inputs[0].bind(part.clone(), &scalar::label(&part), columns);
    all.into_iter().for_each(|expr| replace(expr, &part, &columns.expr(id)));
    true
}

/// The outermost wanted part that is worth a column, among those that evaluation cannot skip.
fn find<'a>(expr: &'a Expr, is_wanted: &dyn Fn(&Expr) -> bool) -> Option<&'a Expr> {
    let (function, arguments) = as_call(expr)?;
    let is_cheap = expr.r#type == scalar::BOOLEAN && scalar::depth(expr) <= 3;
    if !is_cheap && !scalar::columns(expr).is_empty() && is_wanted(expr) {
        return Some(expr);
    }
    let is_lazy = matches!(function, "and" | "or" | "case" | "coalesce" | "in");
    arguments.iter().take(if is_lazy { 1 } else { usize::MAX }).find_map(|a| find(a, is_wanted))
}

fn count(expr: &Expr, part: &Expr) -> usize {
    let inside = |(_, arguments): (_, &[Expr])| arguments.iter().map(|a| count(a, part)).sum();
    if expr == part { 1 } else { as_call(expr).map_or(0, inside) }
}

fn replace(expr: &mut Expr, part: &Expr, column: &Expr) {
    if expr == part {
        expr.clone_from(column);
    } else if let Some(Kind::Call(call)) = &mut expr.kind {
        call.arguments.iter_mut().for_each(|argument| replace(argument, part, column));
    }
}
