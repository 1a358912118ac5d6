//! Reasoning about predicates, where a NULL rejects a row just as false does.

use noetl_pb::Expr;

use crate::{
    rel::Ids,
    scalar::{self, BOOLEAN, as_call, as_column, columns},
};

/// Functions that give NULL whenever an argument is NULL.
const STRICT: &[&str] = &[
    "+",
    "-",
    "*",
    "/",
    "%",
    "neg",
    "=",
    "<>",
    "<",
    "<=",
    ">",
    ">=",
    "not",
    "like",
    "ilike",
    "~",
    "~*",
    "->",
    "->>",
    "cast",
    "tumble",
    "abs",
    "lower",
    "upper",
    "length",
    "date_trunc",
];

/// Terms that are all true exactly when `predicate` is.
pub(crate) fn conjuncts(predicate: Expr) -> Vec<Expr> {
    let mut terms = Vec::new();
    for term in scalar::split(truth(predicate, true), "and").into_iter().flat_map(factor) {
        if scalar::as_bool(&term) != Some(true) && !terms.contains(&term) {
            terms.push(term);
        }
    }
    terms
}

/// An expression that is true exactly when `expr` has the value `wanted`.
fn truth(expr: Expr, wanted: bool) -> Expr {
    if scalar::as_literal(&expr).is_some() {
        return scalar::literal(scalar::as_bool(&expr) == Some(wanted), BOOLEAN);
    }
    match as_call(&expr) {
        Some(("not", [inner])) => truth(inner.clone(), !wanted),
        Some((connective @ ("and" | "or"), terms)) => {
            let terms = terms.iter().map(|term| truth(term.clone(), wanted)).collect();
            if (connective == "and") == wanted { scalar::and(terms) } else { scalar::or(terms) }
        }
        _ if wanted => expr,
        _ => scalar::not(expr),
    }
}

fn branches(expr: &Expr) -> Option<Vec<Vec<Expr>>> {
    let ("or", branches) = as_call(expr)? else { return None };
    Some(branches.iter().map(|branch| scalar::split(branch.clone(), "and")).collect())
}

/// Takes out what all branches of an OR have in common, which is often the join key.
fn factor(expr: Expr) -> Vec<Expr> {
    let Some(branches) = branches(&expr) else { return vec![expr] };
    let is_common = |term: &Expr| branches.iter().all(|branch| branch.contains(term));
    let mut terms: Vec<_> = branches[0].iter().filter(|term| is_common(term)).cloned().collect();
    let rest = |branch: &Vec<Expr>| {
        scalar::and(branch.iter().filter(|term| !terms.contains(term)).cloned().collect())
    };
    let rest = scalar::or(branches.iter().map(rest).collect());
    terms.push(rest);
    terms
}

/// What an OR demands of the columns `ids` alone, if each branch demands something.
pub(crate) fn implied(expr: &Expr, ids: &Ids) -> Option<Expr> {
    let demands = branches(expr)?.into_iter().map(|mut terms| {
        terms.retain(|term| scalar::is_within(term, ids));
        (!terms.is_empty()).then(|| scalar::and(terms))
    });
    Some(scalar::or(demands.collect::<Option<_>>()?))
}

/// Whether the predicate cannot be true while all of `ids` are NULL.
pub(crate) fn rejects_nulls(predicate: &Expr, ids: &Ids) -> bool {
    match as_call(predicate) {
        Some(("and", terms)) => terms.iter().any(|term| rejects_nulls(term, ids)),
        Some(("or", terms)) => terms.iter().all(|term| rejects_nulls(term, ids)),
        Some(("is_not_null", [value])) => is_null_with(value, ids),
        _ => is_null_with(predicate, ids),
    }
}

fn is_null_with(expr: &Expr, ids: &Ids) -> bool {
    match as_call(expr) {
        Some(("in", [value, ..])) => is_null_with(value, ids),
        Some((function, arguments)) => {
            STRICT.contains(&function) && arguments.iter().any(|a| is_null_with(a, ids))
        }
        None => as_column(expr).is_some_and(|id| ids.contains(&id)),
    }
}

/// A comparison of something computed from one set of columns with something computed without them.
pub(crate) struct Comparison<'a> {
    pub(crate) inner: &'a Expr,
    pub(crate) operator: &'static str,
    pub(crate) outer: &'a Expr,
}

impl Comparison<'_> {
    pub(crate) fn nulls_equal(&self) -> bool {
        self.operator == "is_not_distinct"
    }
}

pub(crate) fn comparison<'a>(predicate: &'a Expr, inner: &Ids) -> Option<Comparison<'a>> {
    let (operator, [left, right]) = as_call(predicate)? else { return None };
    let (forward, backward) = match operator {
        "is_not_distinct" => ("is_not_distinct", "is_not_distinct"),
        _ => scalar::mirrored(operator).and_then(|back| Some((scalar::mirrored(back)?, back)))?,
    };
    let splits = |inside: &Expr, outside: &Expr| {
        let used = columns(inside);
        !used.is_empty() && used.is_subset(inner) && !scalar::touches(outside, inner)
    };
    match () {
        () if left.r#type != right.r#type => None,
        () if splits(left, right) => {
            Some(Comparison { inner: left, operator: forward, outer: right })
        }
        () if splits(right, left) => {
            Some(Comparison { inner: right, operator: backward, outer: left })
        }
        () => None,
    }
}

pub(crate) fn equality<'a>(predicate: &'a Expr, inner: &Ids) -> Option<Comparison<'a>> {
    comparison(predicate, inner).filter(|found| found.operator == "=" || found.nulls_equal())
}

/// An equality that a join of `left` and `right` can hash on. `inner` is its left side.
pub(crate) fn join_key<'a>(predicate: &'a Expr, left: &Ids, right: &Ids) -> Option<Comparison<'a>> {
    let key = equality(predicate, left)?;
    (scalar::touches(key.outer, right) && scalar::is_within(key.outer, right)).then_some(key)
}

/// The columns of `inner` that the predicates hold to one value, given the other columns.
pub(crate) fn pinned(predicates: &[Expr], inner: &Ids) -> Ids {
    let column = |predicate| {
        let side = equality(predicate, inner)?.inner;
        match as_call(side) {
            Some(("cast", [narrow])) if is_widening(narrow, side) => as_column(narrow),
            _ => as_column(side),
        }
    };
    predicates.iter().filter_map(column).collect()
}

fn is_widening(from: &Expr, to: &Expr) -> bool {
    ["smallint", scalar::INTEGER].contains(&from.r#type.as_str()) && to.r#type == scalar::BIGINT
}
