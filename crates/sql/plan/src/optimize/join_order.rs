//! Orders a nest of inner joins so that each has a key, wherever the predicates allow it.
//!
//! A view outlives the sizes of its inputs, so the order goes by their keys. A join that cannot
//! multiply rows goes first, and otherwise the order is the written one.

use noetl_pb::Expr;

use super::pushdown::{narrow_join, push, take_within};
use crate::{
    predicate,
    rel::{Ids, Kind, Op, Rel},
    scalar::{self, is_within, touches},
};

struct Part {
    rel: Rel,
    ids: Ids,
}

impl Part {
    /// Joins on every predicate that the two parts can answer.
    fn join(&mut self, other: Self, predicates: &mut Vec<Expr>) {
        self.ids.extend(other.ids);
        let on = take_within(predicates, &self.ids);
        self.rel.update(|rel| rel.join(Kind::Inner, other.rel, on));
    }

    fn has_key_to(&self, other: &Self, predicates: &[Expr]) -> bool {
        predicates.iter().any(|p| predicate::join_key(p, &self.ids, &other.ids).is_some())
    }

    /// The predicates that a join of the two parts would take.
    fn shared(&self, other: &Self, predicates: &[Expr]) -> Vec<Expr> {
        let both = &self.ids | &other.ids;
        predicates.iter().filter(|predicate| is_within(predicate, &both)).cloned().collect()
    }

    /// Whether each of its rows meets at most one of the other's, by a key.
    fn looks_up(&self, other: &Self, predicates: &[Expr]) -> bool {
        self.has_key_to(other, predicates)
            && other.rel.is_unique_given(&Ids::new(), &self.shared(other, predicates))
    }

    fn is_scalar(&self) -> bool {
        self.rel.is_unique_on(&Ids::new())
    }
}

pub(super) fn arrange(rel: Rel, mut predicates: Vec<Expr>) -> Rel {
    let mut leaves = Vec::new();
    flatten(rel, &mut leaves, &mut predicates);
    spread_constants(&mut predicates);
    let mut parts: Vec<_> = leaves.into_iter().map(|rel| filtered(rel, &mut predicates)).collect();
    attach_scalars(&mut parts, &mut predicates);
    join_nested_lookups(&mut parts, &mut predicates);

    let mut whole = keyed_group(&mut parts, &mut predicates);
    while !parts.is_empty() {
        let linked = parts.iter().position(|part| !whole.shared(part, &predicates).is_empty());
        parts[..=linked.unwrap_or(0)].rotate_right(1);
        let group = keyed_group(&mut parts, &mut predicates);
        whole.join(group, &mut predicates);
    }
    whole.rel.filter(predicates)
}

fn flatten(mut rel: Rel, leaves: &mut Vec<Rel>, predicates: &mut Vec<Expr>) {
    narrow_join(&mut rel, predicates);
    match rel.op {
        Op::Join(Kind::Inner, own) | Op::Filter(own) => {
            predicates.retain(|predicate| !own.contains(predicate));
            predicates.splice(..0, own);
            rel.inputs.into_iter().for_each(|input| flatten(input, leaves, predicates));
        }
        _ => leaves.push(rel),
    }
}

/// From `a = b AND a < 5` follows `b < 5`, which keeps rows out of the other side's state too.
fn spread_constants(predicates: &mut Vec<Expr>) {
    let equal_columns = |predicate: &Expr| {
        let ("=", [a, b]) = scalar::as_call(predicate)? else { return None };
        let pair = [(scalar::as_column(a)?, b.clone()), (scalar::as_column(b)?, a.clone())];
        (a.r#type == b.r#type).then_some(pair)
    };
    let pairs: Vec<_> = predicates.iter().filter_map(equal_columns).flatten().collect();
    for pair in pairs {
        let compares_with_constant = |predicate: &&Expr| {
            predicate::comparison(predicate, &Ids::from([pair.0])).is_some_and(|found| {
                scalar::as_column(found.inner).is_some()
                    && scalar::as_literal(found.outer).is_some()
            })
        };
        let mirror = |known: &Expr| scalar::substitute(known.clone(), std::slice::from_ref(&pair));
        let mut new: Vec<_> =
            predicates.iter().filter(compares_with_constant).map(mirror).collect();
        new.retain(|predicate| !predicates.contains(predicate));
        predicates.extend(new);
    }
}

fn filtered(rel: Rel, predicates: &mut Vec<Expr>) -> Part {
    let ids = rel.outputs();
    let mut own = take_within(predicates, &ids);
    own.extend(predicates.iter().filter_map(|predicate| predicate::implied(predicate, &ids)));
    Part { rel: push(rel, own), ids }
}

/// A single row that is compared with just one part filters that part before any other join.
fn attach_scalars(parts: &mut Vec<Part>, predicates: &mut Vec<Expr>) {
    for index in (0..parts.len()).rev() {
        if !parts[index].is_scalar() {
            continue;
        }
        let single = parts.remove(index);
        let compared = predicates.iter().filter(|predicate| touches(predicate, &single.ids));
        let others = &compared.flat_map(scalar::columns).collect::<Ids>() - &single.ids;
        match parts.iter_mut().find(|part| !others.is_empty() && others.is_subset(&part.ids)) {
            Some(part) => part.join(single, predicates),
            None => parts.insert(index, single),
        }
    }
    parts.sort_by_cached_key(Part::is_scalar);
}

/// Where orders look up customers and those look up countries, the last two are joined first. The
/// orders are then stored in one join rather than two.
fn join_nested_lookups(parts: &mut Vec<Part>, predicates: &mut Vec<Expr>) {
    loop {
        let all = || 0..parts.len();
        let is_nested = |&(middle, last): &(usize, usize)| {
            let both = &parts[middle].ids | &parts[last].ids;
            let mut on_last = predicates.iter().filter(|p| touches(p, &parts[last].ids));
            let mut others = all().filter(|other| ![middle, last].contains(other));
            middle != last
                && on_last.all(|predicate| is_within(predicate, &both))
                && parts[middle].looks_up(&parts[last], predicates)
                // Of two that are one to one, the first gives the view its key, so it stays first.
                && (middle < last || !parts[last].looks_up(&parts[middle], predicates))
                && others.any(|first| parts[first].looks_up(&parts[middle], predicates))
        };
        let mut pairs = all().flat_map(|middle| all().map(move |last| (middle, last)));
        let Some((middle, last)) = pairs.find(is_nested) else { return };
        let inner = parts.remove(last);
        let at = middle - usize::from(last < middle);
        parts[at].join(inner, predicates);
        // The pair takes the earlier of their places.
        parts[last.min(at)..=at].rotate_right(1);
    }
}

/// Takes the first part and all that keys connect it with.
fn keyed_group(parts: &mut Vec<Part>, predicates: &mut Vec<Expr>) -> Part {
    let mut group = parts.remove(0);
    loop {
        let keyed = (0..parts.len()).filter(|&index| group.has_key_to(&parts[index], predicates));
        match keyed.min_by_key(|&index| !group.looks_up(&parts[index], predicates)) {
            Some(index) => group.join(parts.remove(index), predicates),
            None => return group,
        }
    }
}
