//! Turns the algebra back into a DataFusion plan, in which a column is named after its id.

use std::sync::Arc;

use datafusion::{
    common::{
        Column, DFSchema, JoinType, Result, ScalarValue, UnnestOptions, internal_err,
        tree_node::{Transformed, TreeNode},
    },
    execution::{FunctionRegistry, SessionState},
    functions_nested::expr_fn::range,
    functions_window::expr_fn::{rank, row_number},
    logical_expr::{
        self as df, ExprFunctionExt, ExprSchemable, LogicalPlan, LogicalPlanBuilder as Plan,
        expr::{AggregateFunction, Case},
        utils::conjunction,
    },
};
use noetl_pb::{AggregateCall, Expr, SortKey, TopN};

use super::{OPAQUE, OPERATORS, Opaque, single_value::single_value};
use crate::{
    analyze::external,
    import::Query,
    rel::{Columns, Id, Kind, Op, Rel},
    scalar,
};

struct Exporter<'a> {
    opaque: Opaque,
    columns: Columns,
    state: &'a SessionState,
}

pub(super) fn export(query: Query, schema: &DFSchema, state: &SessionState) -> Result<LogicalPlan> {
    let opaque = query.opaque.unwrap_or_default();
    let mut plan = Exporter { opaque, columns: query.columns, state }.plan(&query.rel)?;
    if !query.order.is_empty() {
        plan = plan.sort(sorts(&query.order))?;
    }
    let named = query.outputs.iter().zip(schema.iter());
    plan.project(
        named.map(|(&id, (table, f))| column(id).alias_qualified(table.cloned(), f.name())),
    )?
    .build()
}

fn name(id: Id) -> String {
    format!("#{id}")
}

fn column(id: Id) -> df::Expr {
    df::ident(name(id))
}

fn columns(ids: &[Id]) -> Vec<df::Expr> {
    ids.iter().copied().map(column).collect()
}

fn sorts(keys: &[SortKey]) -> Vec<df::SortExpr> {
    keys.iter().map(|key| column(key.column).sort(!key.descending, key.nulls_first)).collect()
}

fn fields(plan: &Plan) -> Vec<df::Expr> {
    plan.schema().columns().into_iter().map(df::Expr::Column).collect()
}

fn extend(plan: Plan, added: impl IntoIterator<Item = (Id, df::Expr)>) -> Result<Plan> {
    let mut all = fields(&plan);
    all.extend(added.into_iter().map(|(id, value)| value.alias(name(id))));
    plan.project(all)
}

fn unnest(plan: Plan, arrays: Vec<(Id, df::Expr)>) -> Result<Plan> {
    let elements = arrays.iter().map(|(id, _)| Column::from_name(name(*id))).collect();
    let options = UnnestOptions::new().with_preserve_nulls(false);
    extend(plan, arrays)?.unnest_columns_with_options(elements, options)
}

impl Exporter<'_> {
    fn plan(&mut self, rel: &Rel) -> Result<Plan> {
        let mut inputs =
            rel.inputs.iter().map(|input| self.plan(input)).collect::<Result<Vec<_>>>()?;
        let input = if inputs.is_empty() { Plan::empty(true) } else { inputs.remove(0) };
        match &rel.op {
            Op::Scan { source, columns, .. } => {
                let plan = Plan::new(self.opaque.plans[*source].clone());
                let fields = fields(&plan);
                plan.project(
                    columns.iter().map(|&(id, at)| fields[at as usize].clone().alias(name(id))),
                )
            }
            Op::Values { columns, .. } if columns.is_empty() => Ok(input),
            Op::Map(definitions) => {
                let added = definitions.iter().map(|(id, value)| Ok((*id, self.expr(value)?)));
                extend(input, added.collect::<Result<Vec<_>>>()?)
            }
            Op::Filter(predicates) => input.filter(self.expr(&scalar::and(predicates.clone()))?),
            Op::Join(kind, on) => {
                let mut right = inputs.remove(0);
                if on.is_empty() && !kind.emits_right() {
                    return self.join_on_existence(input, *kind, right);
                }
                // DataFusion holds the left side of a join that has no key.
                if *kind == Kind::Inner && rel.inputs[1].is_one_row() {
                    return self.join(right, *kind, input.build()?, on);
                }
                // DataFusion takes it that the right side of a mark join has a column.
                if let (Kind::Mark(mark), true) = (kind, right.schema().fields().is_empty()) {
                    right = extend(right, [(self.columns.duplicate(*mark), df::lit(true))])?;
                }
                self.join(input, *kind, right.build()?, on)
            }
            Op::Aggregate { group, calls } => {
                let call = |(id, call): &(Id, AggregateCall)| {
                    Ok(self.aggregate(call, &rel.inputs[0], input.schema())?.alias(name(*id)))
                };
                let calls = calls.iter().map(call).collect::<Result<Vec<_>>>()?;
                input.aggregate(columns(group), calls)
            }
            Op::Union { columns, sources } => {
                let branch = |(input, source): (Plan, &Vec<Id>)| {
                    input.project(
                        source.iter().zip(columns).map(|(&s, &to)| column(s).alias(name(to))),
                    )
                };
                let mut branches = [input].into_iter().chain(inputs).zip(sources).map(branch);
                let first = branches.next().unwrap_or_else(|| internal_err!("an empty union"))?;
                branches.try_fold(first, |all, branch| all.union(branch?.build()?))
            }
            Op::TopN { top, rank } => self.top_n(input, top, *rank),
            Op::Window { partition, order, calls } => {
                let mut functions = Vec::new();
                for (id, window) in calls {
                    let mut function = self.opaque.windows[window.offset as usize].clone();
                    let call = window.call.clone().unwrap_or_default();
                    function.params.args = self.arguments(&call, &rel.inputs[0])?;
                    function.params.filter = call.filter.map(|id| Box::new(column(id)));
                    function.params.partition_by = columns(partition);
                    function.params.order_by = sorts(order);
                    functions.push(df::Expr::from(function).alias(name(*id)));
                }
                input.window(functions)
            }
            Op::Unnest(pairs) => {
                unnest(input, pairs.iter().map(|&(id, array)| (id, column(array))).collect())
            }
            Op::Repeat(count) => {
                let copies = range(df::lit(0i64), column(*count), df::lit(1i64));
                unnest(input, vec![(self.columns.duplicate(*count), copies)])
            }
            other => internal_err!("{other:?} is only for views"),
        }
    }

    fn join(&self, left: Plan, kind: Kind, right: LogicalPlan, on: &[Expr]) -> Result<Plan> {
        let join_type = match kind {
            Kind::Inner if on.is_empty() => return left.cross_join(right),
            Kind::Inner => JoinType::Inner,
            Kind::Left => JoinType::Left,
            Kind::Full => JoinType::Full,
            Kind::Semi => JoinType::LeftSemi,
            Kind::Anti => JoinType::LeftAnti,
            Kind::Mark(_) => JoinType::LeftMark,
        };
        let condition = conjunction(self.exprs(on)?).unwrap_or(df::lit(true));
        let plan = left.join_on(right, join_type, [condition])?;
        let Kind::Mark(mark) = kind else { return Ok(plan) };
        let mut all = fields(&plan);
        let renamed = all.pop().map(|last| last.alias(name(mark)));
        plan.project(all.into_iter().chain(renamed))
    }

    /// With no condition, all that counts is whether `right` has a row.
    fn join_on_existence(&mut self, left: Plan, kind: Kind, right: Plan) -> Result<Plan> {
        let found = self.columns.add("found", scalar::BIGINT);
        let count = self.state.udaf("count")?.call(vec![df::lit(1i64)]).alias(name(found));
        let counted = right.limit(0, Some(1))?.aggregate(Vec::<df::Expr>::new(), [count])?;
        let (both, exists) = (counted.cross_join(left.build()?)?, column(found).gt(df::lit(0i64)));
        match kind {
            Kind::Mark(mark) => extend(both, [(mark, exists)]),
            Kind::Anti => both.filter(!exists),
            _ => both.filter(exists),
        }
    }

    fn top_n(&mut self, input: Plan, top: &TopN, rank_id: Option<Id>) -> Result<Plan> {
        if top.partition.is_empty() && rank_id.is_none() && !top.with_ties {
            let sorted =
                if top.order.is_empty() { input } else { input.sort(sorts(&top.order))? };
            return sorted.limit(top.offset as usize, top.limit.map(|limit| limit as usize));
        }
        let id = rank_id.unwrap_or_else(|| self.columns.add("rank", scalar::BIGINT));
        let function = if top.with_ties { rank() } else { row_number() };
        let function = function.partition_by(columns(&top.partition)).order_by(sorts(&top.order));
        // Neither function reads its frame, and the default one cannot do without an order.
        let function = function.window_frame(df::WindowFrame::new(Some(true)));
        let last = top.offset.saturating_add(top.limit.unwrap_or(u64::MAX));
        let is_kept = column(id).gt(df::lit(top.offset)).and(column(id).lt_eq(df::lit(last)));
        input.window([function.build()?.alias(name(id))])?.filter(is_kept)
    }

    fn aggregate(&self, call: &AggregateCall, input: &Rel, schema: &DFSchema) -> Result<df::Expr> {
        let arguments = self.arguments(call, input)?;
        let function = match call.function.as_str() {
            "single_value" => Arc::new(single_value(arguments[0].get_type(schema)?)),
            name => self.state.udaf(name)?,
        };
        let mut order = call.order.clone();
        order.retain(|key| constant(input, key.column).is_none());
        let (filter, order) = (call.filter.map(|id| Box::new(column(id))), sorts(&order));
        let call =
            AggregateFunction::new_udf(function, arguments, call.distinct, filter, order, None);
        Ok(df::Expr::AggregateFunction(call))
    }

    /// Constants are spelled out, since some functions take nothing else.
    fn arguments(&self, call: &AggregateCall, input: &Rel) -> Result<Vec<df::Expr>> {
        if call.function == "count" && call.arguments.is_empty() {
            return Ok(vec![df::lit(1i64)]);
        }
        let argument =
            |&id: &Id| constant(input, id).map_or(Ok(column(id)), |value| self.expr(value));
        call.arguments.iter().map(argument).collect()
    }

    fn exprs(&self, exprs: &[Expr]) -> Result<Vec<df::Expr>> {
        exprs.iter().map(|expr| self.expr(expr)).collect()
    }

    fn expr(&self, expr: &Expr) -> Result<df::Expr> {
        let Some((function, arguments)) = scalar::as_call(expr) else {
            return scalar::as_column(expr).map_or_else(|| literal(expr), |id| Ok(column(id)));
        };
        let mut arguments = self.exprs(arguments)?;
        if let Some(number) = function.strip_prefix(OPAQUE).and_then(|n| n.parse::<usize>().ok()) {
            let filled = self.opaque.exprs[number].clone().transform_up(|part| {
                let position = part.try_as_col().and_then(|c| c.name.parse::<usize>().ok());
                Ok(position
                    .map_or(Transformed::no(part), |at| Transformed::yes(arguments[at].clone())))
            });
            return Ok(filled?.data);
        }
        let first = arguments.remove(0);
        if let Some((_, op)) = OPERATORS.iter().find(|(name, _)| *name == function) {
            return Ok(arguments.into_iter().fold(first, |a, b| df::binary_expr(a, *op, b)));
        }
        match function {
            "not" => Ok(df::not(first)),
            "is_null" => Ok(first.is_null()),
            "in" => Ok(first.in_list(arguments, false)),
            "-" => Ok(first - arguments.remove(0)),
            "cardinality" | "generate_series" => {
                arguments.insert(0, first);
                Ok(self.state.udf(function)?.call(arguments))
            }
            "coalesce" => {
                df::when(first.clone().is_not_null(), first).otherwise(arguments.remove(0))
            }
            "case" => {
                arguments.insert(0, first);
                let otherwise = arguments.pop().map(Box::new);
                let pair =
                    |pair: &[df::Expr]| (Box::new(pair[0].clone()), Box::new(pair[1].clone()));
                Ok(df::Expr::Case(Case::new(
                    None,
                    arguments.chunks(2).map(pair).collect(),
                    otherwise,
                )))
            }
            _ => internal_err!("`{function}` is only for views"),
        }
    }
}

/// The value of a column that is the same in every row of `rel`.
fn constant(rel: &Rel, id: Id) -> Option<&Expr> {
    let definition = match &rel.op {
        Op::Map(definitions) => definitions.iter().find(|(defined, _)| *defined == id),
        Op::Filter(_) | Op::Window { .. } | Op::Unnest(_) => None,
        _ => return None,
    };
    match definition {
        Some((_, value)) => scalar::columns(value).is_empty().then_some(value),
        None => constant(&rel.inputs[0], id),
    }
}

fn literal(expr: &Expr) -> Result<df::Expr> {
    let text = scalar::as_literal(expr).flatten();
    let value = match expr.r#type.parse() {
        Ok(sql_type) => noetl_types::literal(&sql_type, text).map_err(external)?,
        Err(_) => return Ok(df::lit(ScalarValue::Null)),
    };
    Ok(df::lit(ScalarValue::try_from_array(&value, 0)?))
}
