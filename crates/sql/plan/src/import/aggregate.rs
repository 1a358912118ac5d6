//! Imports GROUP BY, with its calls and grouping sets.

use datafusion::logical_expr::{
    self as df, GroupingSet,
    expr::{AggregateFunctionParams, NullTreatment},
    utils::grouping_set_to_exprlist,
};
use noetl_core::{Error, Result};
use noetl_expr::AggregateKind;
use noetl_pb::{AggregateCall, Expr};
use noetl_types::Type;

use super::{Imported, Importer, order::aggregate_inherits_order};
use crate::{
    rel::{Id, Op, Rel, distinct},
    scalar::{self, BOOLEAN, INTEGER},
    syntax::output_name,
    unmaintainable,
};

pub(super) fn aggregate_name(name: &str) -> Result<&str> {
    match name {
        "var" | "variance" => Ok("var_samp"),
        "stddev" => Ok("stddev_samp"),
        "every" => Ok("bool_and"),
        _ if AggregateKind::named(name).is_some() => Ok(name),
        _ => Err(unmaintainable(format!("the aggregate `{name}`"))),
    }
}

impl Importer {
    pub(super) fn aggregate(&mut self, aggregate: &df::Aggregate) -> Result<Imported> {
        let mut at = self.plan(&aggregate.input)?;
        let group_exprs = grouping_set_to_exprlist(&aggregate.group_expr);
        let group_exprs: Vec<_> =
            group_exprs.map_err(noetl_expr::error)?.into_iter().cloned().collect();
        let keys = self.bind_all(&group_exprs, &mut at)?;

        let fields = aggregate.schema.fields();
        let call_fields = &fields[fields.len() - aggregate.aggr_expr.len()..];
        let (mut calls, mut groupings, mut results) = (Vec::new(), Vec::new(), Vec::new());
        for (expr, field) in aggregate.aggr_expr.iter().zip(call_fields) {
            let df::Expr::AggregateFunction(function) = expr.clone().unalias_nested().data else {
                return Err(unmaintainable(format!("`{}`", output_name(field.name()))));
            };
            let name = function.func.name();
            let result_type = self.type_name(field.data_type())?;
            if name == "grouping" {
                let id = self.columns.add(name, &result_type);
                groupings.push((id, self.bind_all(&function.params.args, &mut at)?));
                results.push(id);
                continue;
            }
            let name = if self.opaque.is_some() { name } else { aggregate_name(name)? };
            let mut call = self.call(name, &function.params, result_type, &mut at)?;
            if aggregate_inherits_order(&function) {
                call.order.clone_from(&at.order);
            }
            let is_outer = |a: &df::Expr| a.contains_outer() && !a.any_column_refs();
            if !function.params.args.is_empty() && function.params.args.iter().all(is_outer) {
                return Err(unmaintainable(
                    "an aggregate of an outer query's columns in a subquery",
                ));
            }
            let id = self.columns.add(name, &call.result_type);
            results.push(id);
            calls.push((id, call));
        }

        let (mut rel, mut ids, sets) = match aggregate.group_expr.as_slice() {
            [df::Expr::GroupingSet(GroupingSet::GroupingSets(sets))] => {
                let key = |expr| group_exprs.iter().position(|e| e == expr).map(|at| keys[at]);
                let sets: Vec<_> =
                    sets.iter().map(|s| s.iter().filter_map(key).collect()).collect();
                let (rel, ids) = self.grouping_sets(at.rel, &keys, &sets, calls)?;
                (rel, ids, sets)
            }
            _ => {
                let (rel, ids) = self.group_by(at.rel, &keys, calls);
                (rel, ids, vec![keys.clone()])
            }
        };
        for (id, arguments) in groupings {
            if arguments.len() > 31 || arguments.iter().any(|argument| !keys.contains(argument)) {
                return Err(Error::invalid("GROUPING takes up to 31 of the grouping expressions"));
            }
            let set = ids.last().map(|&set| self.columns.expr(set));
            let bits = grouping_bits(&arguments, &sets, set, &self.columns.get(id).r#type);
            rel = rel.map(vec![(id, bits)]);
        }
        ids.extend(results);
        Ok(Imported::new(rel, &aggregate.schema, ids))
    }

    pub(super) fn call(
        &mut self,
        function: &str,
        params: &AggregateFunctionParams,
        result_type: String,
        at: &mut Imported,
    ) -> Result<AggregateCall> {
        if params.null_treatment == Some(NullTreatment::IgnoreNulls) {
            return Err(unmaintainable("IGNORE NULLS"));
        }
        let counts_rows = function == "count"
            && !params.distinct
            && matches!(params.args.as_slice(), [only] if super::expression::constant(only, "")
                .is_ok_and(|value| scalar::as_literal(&value) != Some(None)));
        let arguments = if counts_rows { Vec::new() } else { self.bind_all(&params.args, at)? };
        if function == "count" && arguments.len() > 1 {
            return Err(Error::invalid("count takes one argument"));
        }
        let argument_types: Vec<_> =
            arguments.iter().map(|&id| self.columns.get(id).r#type.clone()).collect();
        let kind = AggregateKind::named(function);
        let result_type = match self.opaque.is_none() && kind.is_some() {
            true => {
                let types = argument_types.iter().map(|name| name.parse());
                noetl_expr::aggregate_type(function, &types.collect::<Result<Vec<Type>>>()?)?
                    .to_string()
            }
            false => result_type,
        };
        let mut filter = None;
        if let Some(predicate) = &params.filter {
            let predicate = self.condition(predicate, at)?;
            filter = Some(at.rel.bind(predicate, "filter", &mut self.columns));
        }
        let is_ordered = self.opaque.is_some() || kind.is_some_and(AggregateKind::is_ordered);
        Ok(AggregateCall {
            function: function.to_owned(),
            arguments,
            argument_types,
            result_type,
            distinct: params.distinct && !kind.is_some_and(AggregateKind::ignores_repeats),
            filter,
            order: if is_ordered { self.sort_keys(&params.order_by, at)? } else { Vec::new() },
        })
    }

    /// A key that follows from another, as `window_end` does, is computed from the groups.
    fn group_by(
        &mut self,
        rel: Rel,
        keys: &[Id],
        calls: Vec<(Id, AggregateCall)>,
    ) -> (Rel, Vec<Id>) {
        let follows = |key: &Id| {
            let value = self.shifted.get(key)?;
            let is_plain_key = |base: &Id| keys.contains(base) && !self.shifted.contains_key(base);
            scalar::columns(value).iter().all(is_plain_key).then(|| value.clone())
        };
        let (mut group, mut derived, mut ids) = (Vec::new(), Vec::new(), keys.to_vec());
        for id in &mut ids {
            match follows(id) {
                Some(value) => {
                    *id = self.columns.duplicate(*id);
                    derived.push((*id, value));
                }
                None => group.push(*id),
            }
        }
        self.shifted.extend(derived.iter().cloned());
        (rel.then(Op::Aggregate { group: distinct(group), calls }).map(derived), ids)
    }

    /// Gives the keys, NULL where a set leaves them out, and then the number of the set. The calls
    /// keep their ids.
    fn grouping_sets(
        &mut self,
        mut input: Rel,
        keys: &[Id],
        sets: &[Vec<Id>],
        calls: Vec<(Id, AggregateCall)>,
    ) -> Result<(Rel, Vec<Id>)> {
        let (empty, keyed): (Vec<_>, Vec<_>) = (0..sets.len()).partition(|&n| sets[n].is_empty());
        input.break_ties();
        let mut branches = Vec::new();
        let mut add_branch = |rel: Rel, group, mut row: Vec<Expr>, this: &mut Self| {
            row.extend(calls.iter().map(|(id, _)| this.columns.expr(*id)));
            let rel = rel.then(Op::Aggregate { group, calls: calls.clone() });
            let (rel, renamed) = rel.copy(&mut this.columns)?;
            row.iter_mut().for_each(|expr| scalar::edit_ids(expr, &mut |id| *id = renamed[id]));
            branches.push((rel, row));
            Ok::<_, Error>(())
        };
        if !keyed.is_empty() {
            // One aggregate serves them all, with each row repeated for each set.
            let mut rel = input.clone();
            let list = keyed.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
            let list = scalar::literal(format!("{{{list}}}"), "integer[]");
            let list = rel.bind(list, "sets", &mut self.columns);
            let set = self.columns.add("grouping_set", INTEGER);
            rel = rel.then(Op::Unnest(vec![(set, list)]));
            let mut group = Vec::new();
            for &key in keys {
                let with_key = keyed.iter().filter(|&&n| sets[n].contains(&key));
                let mut test: Vec<_> = with_key.map(|n| scalar::literal(n, INTEGER)).collect();
                let (column, mut value) = (self.columns.get(key).clone(), self.columns.expr(key));
                if test.len() < keyed.len() {
                    test.insert(0, self.columns.expr(set));
                    let is_kept = scalar::call("in", test, BOOLEAN);
                    value = scalar::choose(is_kept, value, scalar::null(&column.r#type));
                }
                group.push(rel.bind(value, &column.name, &mut self.columns));
            }
            group.push(set);
            let row = group.iter().map(|&id| self.columns.expr(id)).collect();
            add_branch(rel, distinct(group), row, self)?;
        }
        // The empty set has a row even when the input has none.
        for number in empty {
            let nulls = keys.iter().map(|&key| scalar::null(&self.columns.get(key).r#type));
            let row = nulls.chain([scalar::literal(number, INTEGER)]).collect();
            add_branch(input.clone(), Vec::new(), row, self)?;
        }
        let mut ids: Vec<_> = keys.iter().map(|&key| self.columns.duplicate(key)).collect();
        ids.push(self.columns.add("grouping_set", INTEGER));
        let all: Vec<_> = ids.iter().copied().chain(calls.iter().map(|call| call.0)).collect();
        Ok((self.concatenate(branches, &all), ids))
    }
}

/// `GROUPING(arguments)`: a bit for each argument that the row's set leaves out.
fn grouping_bits(arguments: &[Id], sets: &[Vec<Id>], set: Option<Expr>, type_name: &str) -> Expr {
    let bits = |keys: &Vec<Id>| {
        let mask = arguments.iter().fold(0u32, |mask, a| mask << 1 | u32::from(!keys.contains(a)));
        scalar::literal(mask, type_name)
    };
    let (Some(set), [_, _, ..]) = (set, sets) else { return bits(&sets[0]) };
    let branch = |(number, keys)| {
        [scalar::compare("=", set.clone(), scalar::literal(number, INTEGER)), bits(keys)]
    };
    let branches = sets.iter().enumerate().skip(1).flat_map(branch);
    scalar::call("case", branches.chain([bits(&sets[0])]).collect(), type_name)
}
