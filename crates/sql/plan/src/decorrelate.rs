//! Joins a relation with another that refers to its columns, and leaves no such reference.
//!
//! Usually the references are in predicates that can be hoisted into the join's condition. Any
//! other subquery is computed once for each distinct value of the columns that it refers to (its
//! domain), and joined back on those.

use noetl_core::Result;
use noetl_pb::Expr;

use crate::{
    predicate,
    rel::{Columns, Id, Ids, Kind, Op, Rel, aggregate_call},
    scalar::{self, BIGINT},
    unmaintainable,
};

const SINGLE_VALUE: &str = "single_value";

pub(crate) fn join(
    mut left: Rel,
    kind: Kind,
    mut right: Rel,
    on: Vec<Expr>,
    columns: &mut Columns,
) -> Result<Rel> {
    let outer = right.references(&left.outputs());
    if outer.is_empty() {
        return Ok(left.join(kind, right, on));
    }
    if kind == Kind::Inner && right.op.is_row_wise() {
        let below = join(left, kind, right.inputs.remove(0), Vec::new(), columns)?;
        return Ok(below.then(right.op).filter(on));
    }
    if kind == Kind::Inner && is_global_aggregate(&right.op) {
        return Ok(join_aggregate(left, right, &outer, columns)?.filter(on));
    }
    let (right, mut links) = match hoist(right.clone(), &outer, columns) {
        Some(hoisted) => hoisted,
        None => by_domain(&mut left, right, &outer, columns)?,
    };
    links.extend(on);
    Ok(left.join(kind, right, links))
}

/// Adds the value of a scalar subquery: NULL if it has no row, and an error if it has two.
pub(crate) fn join_scalar(
    left: Rel,
    right: Rel,
    value: Id,
    columns: &mut Columns,
) -> Result<(Rel, Id)> {
    if right.is_one_row() {
        return Ok((join(left, Kind::Inner, right, Vec::new(), columns)?, value));
    }
    let outer = right.references(&left.outputs());
    if let Some((flat, links)) = hoist(right.clone(), &outer, columns)
        && flat.is_unique_given(&Ids::new(), &links)
    {
        return Ok((left.join(Kind::Left, flat, links), value));
    }
    let value_type = columns.get(value).r#type.clone();
    let call = aggregate_call(SINGLE_VALUE, value, &value_type, columns);
    let value = call.0;
    let right = right.then(Op::Aggregate { group: Vec::new(), calls: vec![call] });
    Ok((join(left, Kind::Inner, right, Vec::new(), columns)?, value))
}

fn is_global_aggregate(op: &Op) -> bool {
    matches!(op, Op::Aggregate { group, .. } if group.is_empty())
}

/// An aggregate without GROUP BY has a row even where its input has none.
fn join_aggregate(mut left: Rel, right: Rel, outer: &Ids, columns: &mut Columns) -> Result<Rel> {
    // A second row is an error only for the values that are asked about, which the domain holds.
    let may_fail = matches!(&right.op, Op::Aggregate { calls, .. }
        if calls.iter().any(|(_, call)| call.function == SINGLE_VALUE));
    if !may_fail && let Some((grouped, links)) = hoist_by_partition(right.clone(), outer, columns) {
        return Ok(pad_groups(left, grouped, links, columns));
    }
    let (right, links) = by_domain(&mut left, right, outer, columns)?;
    Ok(left.join(Kind::Left, right, links))
}

/// A left join with an aggregate, in which a missing group counts 0 rather than NULL.
fn pad_groups(left: Rel, mut grouped: Rel, links: Vec<Expr>, columns: &mut Columns) -> Rel {
    let mut counts = Vec::new();
    if let Op::Aggregate { calls, .. } = &mut grouped.op {
        for (id, _) in calls.iter_mut().filter(|(_, call)| call.function == "count") {
            let padded = std::mem::replace(id, columns.duplicate(*id));
            counts.push((padded, scalar::coalesce(columns.expr(*id), scalar::literal(0, BIGINT))));
        }
    }
    left.join(Kind::Left, grouped, links).map(counts)
}

/// Splits `rel` into a relation free of `outer`, and predicates to apply to it.
fn hoist(mut rel: Rel, outer: &Ids, columns: &mut Columns) -> Option<(Rel, Vec<Expr>)> {
    if rel.references(outer).is_empty() {
        return Some((rel, Vec::new()));
    }
    if let Op::Filter(predicates) | Op::Join(Kind::Inner, predicates) = &mut rel.op {
        let mut links = Vec::new();
        for input in &mut rel.inputs {
            let (flat, hoisted) = hoist(std::mem::take(input), outer, columns)?;
            *input = flat;
            links.extend(hoisted);
        }
        links.extend(predicates.extract_if(.., |predicate| scalar::touches(predicate, outer)));
        return Some((rel, links));
    }
    if !rel.op.uses().is_disjoint(outer) || is_global_aggregate(&rel.op) {
        return None;
    }
    match &rel.op {
        Op::Aggregate { .. } | Op::TopN { .. } | Op::Window { .. } => {
            return hoist_by_partition(rel, outer, columns);
        }
        Op::Join(kind, _) if *kind != Kind::Full && rel.inputs[1].references(outer).is_empty() => {}
        op if op.is_row_wise() => {}
        _ => return None,
    }
    let (flat, links) = hoist(std::mem::take(&mut rel.inputs[0]), outer, columns)?;
    rel.inputs[0] = flat;
    Some((rel, links))
}

/// An equality passes an operator that works on groups, once it is part of the grouping.
fn hoist_by_partition(
    mut rel: Rel,
    outer: &Ids,
    columns: &mut Columns,
) -> Option<(Rel, Vec<Expr>)> {
    let (mut input, mut links) = hoist(rel.inputs.remove(0), outer, columns)?;
    let inner = input.outputs();
    let partition = rel.op.partition_mut()?;
    for link in &mut links {
        if scalar::columns(link).intersection(&inner).all(|id| partition.contains(id)) {
            continue;
        }
        let equality = predicate::equality(link, &inner)?;
        let key = input.bind(equality.inner.clone(), "key", columns);
        if !partition.contains(&key) {
            partition.push(key);
        }
        *link = scalar::compare(equality.operator, columns.expr(key), equality.outer.clone());
    }
    Some((input.then(rel.op), links))
}

/// Computes `right` for every value of `outer` in `left`, and gives the condition to join it on.
fn by_domain(
    left: &mut Rel,
    right: Rel,
    outer: &Ids,
    columns: &mut Columns,
) -> Result<(Rel, Vec<Expr>)> {
    let group: Vec<_> = outer.iter().copied().collect();
    left.break_ties();
    let values = origin(left, outer).clone();
    let values = values.then(Op::Aggregate { group: group.clone(), calls: Vec::new() });
    let mut domain = Domain { values, outer, columns };
    let (right, ids) = domain.push(right)?;
    Ok((right, domain.links(&group, &ids)))
}

/// Looks past the operators that only add columns, such as those of earlier subqueries.
fn origin<'a>(rel: &'a Rel, ids: &Ids) -> &'a Rel {
    let only_adds = match &rel.op {
        Op::Map(_) | Op::Window { .. } | Op::Join(Kind::Left | Kind::Mark(_), _) => true,
        Op::Join(Kind::Inner, on) => on.is_empty() && rel.inputs[1].is_one_row(),
        _ => false,
    };
    if only_adds && ids.is_subset(&rel.inputs[0].outputs()) {
        return origin(&rel.inputs[0], ids);
    }
    rel
}

struct Domain<'a> {
    /// The distinct values of `outer`.
    values: Rel,
    outer: &'a Ids,
    columns: &'a mut Columns,
}

impl Domain<'_> {
    fn copy(&mut self) -> Result<(Rel, Vec<Id>)> {
        let (copy, renamed) = self.values.copy(self.columns)?;
        Ok((copy, self.outer.iter().map(|id| renamed[id]).collect()))
    }

    fn links(&self, left: &[Id], right: &[Id]) -> Vec<Expr> {
        let link = |(&a, &b)| {
            scalar::compare("is_not_distinct", self.columns.expr(a), self.columns.expr(b))
        };
        left.iter().zip(right).map(link).collect()
    }

    fn is_used_by(&self, rel: &Rel) -> bool {
        !rel.references(self.outer).is_empty()
    }

    /// Makes `op` read the outer values from the columns `ids`.
    fn redirect(&self, op: &mut Op, ids: &[Id]) {
        op.edit_uses(&mut |id| {
            if let Some(position) = self.outer.iter().position(|outer| outer == id) {
                *id = ids[position];
            }
        });
    }

    /// The rows of `rel` for every value of the domain, and the columns that hold that value.
    fn push(&mut self, mut rel: Rel) -> Result<(Rel, Vec<Id>)> {
        if !self.is_used_by(&rel) {
            let (values, ids) = self.copy()?;
            return Ok((values.join(Kind::Inner, rel, Vec::new()), ids));
        }
        match &mut rel.op {
            Op::Join(kind, _) => {
                let kind = *kind;
                self.push_join(kind, rel)
            }
            Op::Temporal(_) => {
                Err(unmaintainable("an ASOF or lookup join that refers to an outer query"))
            }
            Op::Union { columns, sources } => {
                for (input, source) in rel.inputs.iter_mut().zip(sources) {
                    let (pushed, ids) = self.push(std::mem::take(input))?;
                    *input = pushed;
                    source.extend(ids);
                }
                let ids: Vec<_> = self.outer.iter().map(|id| self.columns.duplicate(*id)).collect();
                columns.extend(&ids);
                Ok((rel, ids))
            }
            op => {
                let (input, ids) = self.push(rel.inputs.remove(0))?;
                let is_global = is_global_aggregate(op);
                self.redirect(op, &ids);
                op.partition_mut().into_iter().for_each(|partition| partition.extend(&ids));
                let rel = input.then(rel.op);
                if !is_global {
                    return Ok((rel, ids));
                }
                let (values, all) = self.copy()?;
                let links = self.links(&all, &ids);
                Ok((pad_groups(values, rel, links, self.columns), all))
            }
        }
    }

    fn push_join(&mut self, kind: Kind, mut rel: Rel) -> Result<(Rel, Vec<Id>)> {
        let only = match (self.is_used_by(&rel.inputs[0]), self.is_used_by(&rel.inputs[1])) {
            (_, false) if kind != Kind::Full => Some(0),
            (false, true) if kind == Kind::Inner => Some(1),
            _ => None,
        };
        if let Some(side) = only {
            let (pushed, ids) = self.push(std::mem::take(&mut rel.inputs[side]))?;
            rel.inputs[side] = pushed;
            self.redirect(&mut rel.op, &ids);
            return Ok((rel, ids));
        }
        let (right, right_ids) = self.push(rel.inputs.remove(1))?;
        let (left, left_ids) = self.push(rel.inputs.remove(0))?;
        rel.inputs = vec![left, right];
        self.redirect(&mut rel.op, &left_ids);
        if let Op::Join(_, on) = &mut rel.op {
            on.extend(self.links(&left_ids, &right_ids));
        }
        if kind != Kind::Full {
            return Ok((rel, left_ids));
        }
        let merge = |(&a, &b)| {
            let either = scalar::coalesce(self.columns.expr(a), self.columns.expr(b));
            rel.bind(either, "key", self.columns)
        };
        let ids = left_ids.iter().zip(&right_ids).map(merge).collect();
        Ok((rel, ids))
    }
}
