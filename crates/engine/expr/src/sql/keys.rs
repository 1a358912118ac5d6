//! Makes DataFusion sort, group and join values as PostgreSQL compares them.
//!
//! DataFusion goes by a value's fields or bits: to it `1 day` is more than `100 hours`, and `-0` is
//! not `0`. So just before a plan runs, each such key is replaced by the bytes that a view would
//! store it under. Where the value itself is wanted too, as by `max`, it is packed behind its key.

use std::sync::Arc;

use datafusion::{
    common::{
        DFSchema, DFSchemaRef, Result,
        tree_node::{Transformed, TreeNode},
    },
    functions_aggregate::expr_fn::min,
    logical_expr::{
        Aggregate, Expr, ExprSchemable, LogicalPlan, Projection, SortExpr, Window,
        WindowFrameUnits, utils::grouping_set_to_exprlist, when,
    },
};
use noetl_types::Type;

use super::{frames::has_offset, key_bytes::Conversion};

pub(super) fn with_comparable_keys(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let rewritten = match &node {
        LogicalPlan::Sort(sort) => {
            let mut sort = sort.clone();
            Keys::of(&sort.input.clone()).sort_by(&mut sort.expr);
            Some(LogicalPlan::Sort(sort))
        }
        LogicalPlan::Join(join) => {
            let mut keyed = join.clone();
            for (left, right) in &mut keyed.on {
                Keys::of(&join.left).match_by(left);
                Keys::of(&join.right).match_by(right);
            }
            Some(LogicalPlan::Join(keyed))
        }
        LogicalPlan::Aggregate(aggregate) => keyed_aggregate(aggregate)?,
        LogicalPlan::Window(window) => keyed_window(window)?,
        _ => None,
    };
    Ok(rewritten.map_or(Transformed::no(node), Transformed::yes))
}

/// The keys of one operator, over the columns of its input.
struct Keys<'a> {
    input: &'a DFSchema,
    /// Left as they are, since a RANGE frame adds its offsets to them.
    measured: Vec<Expr>,
}

impl<'a> Keys<'a> {
    fn of(input: &'a LogicalPlan) -> Self {
        Self { input: input.schema(), measured: Vec::new() }
    }

    /// The type of a value that DataFusion would sort wrongly.
    fn missorted(&self, value: &Expr) -> Option<Type> {
        let data_type = value.get_type(self.input).ok()?;
        let ty = Type::from_arrow(&data_type).ok().filter(|ty| ty.arrow() == data_type)?;
        let differs = ty.is_float() || matches!(ty, Type::Interval | Type::Jsonb | Type::Array(_));
        (differs && !self.measured.contains(value)).then_some(ty)
    }

    /// The type of a value whose equals DataFusion would miss. `jsonb` values are equal if their text is.
    fn mismatched(&self, value: &Expr) -> Option<Type> {
        self.missorted(value).filter(|ty| *ty != Type::Jsonb)
    }

    fn sort_by(&self, order: &mut [SortExpr]) {
        for key in order {
            if self.missorted(&key.expr).is_some() {
                key.expr = Conversion::Key.call(key.expr.clone());
            }
        }
    }

    fn match_by(&self, value: &mut Expr) {
        if self.mismatched(value).is_some() {
            *value = Conversion::Key.call(value.clone());
        }
    }

    /// Rewrites an aggregate call, and returns what turns its result back into the original's.
    fn call(
        &self,
        function: &str,
        distinct: bool,
        arguments: &mut [Expr],
        order: &mut [SortExpr],
    ) -> Option<Conversion> {
        let restore = match (function, &*arguments) {
            ("min" | "max", [value]) => {
                self.mismatched(value).map(|ty| Conversion::Unpack { ty, nullable: true })
            }
            ("array_agg", [value]) if distinct => {
                self.missorted(value).map(Conversion::UnpackDistinct)
            }
            ("count", _) if distinct => {
                arguments.iter_mut().for_each(|value| self.match_by(value));
                None
            }
            _ => None,
        };
        if restore.is_some() {
            let packed = Conversion::Pack.call(arguments[0].clone());
            for key in order.iter_mut().filter(|key| key.expr == arguments[0]) {
                key.expr = packed.clone();
            }
            arguments[0] = packed;
        }
        if !distinct {
            self.sort_by(order);
        }
        restore
    }
}

fn keyed_aggregate(aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
    let keys = Keys::of(&aggregate.input);
    let keyed = |mut value: Expr| {
        keys.match_by(&mut value);
        Ok(Transformed::yes(value))
    };
    let group = aggregate.group_expr.iter().cloned().map(|value| match value {
        Expr::GroupingSet(_) => Ok(value.map_children(keyed)?.data),
        _ => Ok(keyed(value)?.data),
    });
    let group = group.collect::<Result<Vec<_>>>()?;

    let (mut calls, mut restores) = (Vec::new(), Vec::new());
    for call in &aggregate.aggr_expr {
        let mut call = call.clone().unalias_nested().data;
        let Expr::AggregateFunction(function) = &mut call else { return Ok(None) };
        let (name, params) = (function.func.name(), &mut function.params);
        restores.push(keys.call(name, params.distinct, &mut params.args, &mut params.order_by));
        calls.push(call);
    }
    if group == aggregate.group_expr && are_unchanged(&calls, &aggregate.aggr_expr) {
        return Ok(None);
    }

    // Each group shows one of the equal values that it was made of.
    let values = grouping_set_to_exprlist(&aggregate.group_expr)?;
    let shown = values.iter().enumerate().filter_map(|(at, v)| Some((at, keys.mismatched(v)?)));
    let shown: Vec<_> = shown.collect();
    calls.extend(shown.iter().map(|(at, _)| min(Conversion::Pack.call(values[*at].clone()))));
    let keyed = Aggregate::try_new(Arc::clone(&aggregate.input), group, numbered(calls))?;

    let mut outputs = columns(&keyed.schema);
    let samples = outputs.split_off(aggregate.schema.fields().len());
    for ((at, ty), mut sample) in shown.into_iter().zip(samples) {
        if matches!(aggregate.group_expr[..], [Expr::GroupingSet(_)]) {
            // A set that leaves the key out shows NULL.
            sample = when(outputs[at].clone().is_not_null(), sample).end()?;
        }
        let nullable = aggregate.schema.field(at).is_nullable();
        outputs[at] = Conversion::Unpack { ty, nullable }.call(sample);
    }
    restored(LogicalPlan::Aggregate(keyed), outputs, restores, &aggregate.schema)
}

fn keyed_window(window: &Window) -> Result<Option<LogicalPlan>> {
    let mut keys = Keys::of(&window.input);
    let mut functions = Vec::new();
    for call in &window.window_expr {
        let Expr::WindowFunction(function) = call.clone().unalias_nested().data else {
            return Ok(None);
        };
        let frame = &function.params.window_frame;
        if frame.units == WindowFrameUnits::Range && has_offset(frame) {
            keys.measured.extend(function.params.order_by.iter().map(|key| key.expr.clone()));
        }
        functions.push(function);
    }
    let (mut calls, mut restores) = (Vec::new(), Vec::new());
    for mut function in functions {
        let (name, params) = (function.fun.name(), &mut function.params);
        params.partition_by.iter_mut().for_each(|value| keys.match_by(value));
        keys.sort_by(&mut params.order_by);
        restores.push(keys.call(name, params.distinct, &mut params.args, &mut []));
        calls.push(Expr::WindowFunction(function));
    }
    if are_unchanged(&calls, &window.window_expr) {
        return Ok(None);
    }
    let keyed = Window::try_new(numbered(calls), Arc::clone(&window.input))?;
    let outputs = columns(&keyed.schema);
    restored(LogicalPlan::Window(keyed), outputs, restores, &window.schema)
}

fn are_unchanged(calls: &[Expr], originals: &[Expr]) -> bool {
    calls.iter().zip(originals).all(|(call, old)| *call == old.clone().unalias_nested().data)
}

/// Names the calls apart, from each other and from any column.
fn numbered(calls: Vec<Expr>) -> Vec<Expr> {
    calls.into_iter().enumerate().map(|(at, call)| call.alias(format!("\0call {at}"))).collect()
}

fn columns(schema: &DFSchema) -> Vec<Expr> {
    schema.columns().into_iter().map(Expr::Column).collect()
}

/// Gives a rewritten operator its original columns. `restores` are for the last of `outputs`.
fn restored(
    plan: LogicalPlan,
    mut outputs: Vec<Expr>,
    restores: Vec<Option<Conversion>>,
    original: &DFSchemaRef,
) -> Result<Option<LogicalPlan>> {
    for (output, restore) in outputs.iter_mut().rev().zip(restores.into_iter().rev()) {
        if let Some(restore) = restore {
            *output = restore.call(output.clone());
        }
    }
    let named = outputs.into_iter().zip(original.iter());
    let named = named.map(|(output, (table, f))| output.alias_qualified(table.cloned(), f.name()));
    let projection =
        Projection::try_new_with_schema(named.collect(), Arc::new(plan), Arc::clone(original));
    Ok(Some(LogicalPlan::Projection(projection?)))
}
