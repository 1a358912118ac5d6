//! Turns an analysed DataFusion plan into the algebra of `rel`.

mod aggregate;
mod expression;
mod join;
pub(crate) mod order;
pub(crate) mod temporal;
mod window;

use std::{collections::HashMap, sync::Arc};

use datafusion::{
    arrow::datatypes::{DataType, Field},
    common::{DFSchema, DFSchemaRef, tree_node::TreeNodeRecursion},
    logical_expr::{self as df, Distinct, LogicalPlan},
};
use noetl_core::{Error, Result};
use noetl_pb::{Expr, SortKey, TopN};
use noetl_types::Type;

use crate::{
    adhoc::{self, Opaque},
    analyze::Source,
    rel::{Columns, Id, Op, Rel, distinct},
    scalar::{self, BOOLEAN},
    syntax::output_name,
    unmaintainable,
};

pub(crate) struct Query {
    pub(crate) rel: Rel,
    pub(crate) outputs: Vec<Id>,
    pub(crate) names: Vec<String>,
    pub(crate) order: Vec<SortKey>,
    pub(crate) columns: Columns,
    /// What the scans of a view read.
    pub(crate) sources: Vec<Source>,
    /// For an ad-hoc query: the parts that go back to DataFusion as they came.
    pub(crate) opaque: Option<Opaque>,
}

pub(crate) fn query(plan: &LogicalPlan, opaque: Option<Opaque>) -> Result<Query> {
    let mut importer =
        Importer { opaque, repeated: repeated_tie_breakers(plan), ..Importer::default() };
    let Imported { rel, fields, mut order } = importer.plan(plan)?;
    if importer.opaque.is_none() {
        // A view's rows have no order.
        order.clear();
    }
    let names = plan.schema().fields().iter().map(|field| field.name().clone()).collect();
    let Importer { columns, sources, opaque, .. } = importer;
    Ok(Query { rel, outputs: fields.ids, names, order, columns, sources, opaque })
}

#[derive(Default)]
struct Importer {
    columns: Columns,
    sources: Vec<Source>,
    opaque: Option<Opaque>,
    /// The enclosing queries, innermost last.
    outer: Vec<FieldIds>,
    /// For a column that USING merged with another: the value from its own side.
    unmerged: HashMap<Id, Id>,
    /// The columns that are another column plus a constant, as `window_end` is.
    shifted: HashMap<Id, Expr>,
    repeated: Vec<LogicalPlan>,
}

/// The operators that choose among tied rows and appear twice, as those of a CTE do.
fn repeated_tie_breakers(plan: &LogicalPlan) -> Vec<LogicalPlan> {
    let (mut seen, mut repeated) = (Vec::new(), Vec::new());
    let _ = plan.apply_with_subqueries(|node| {
        use LogicalPlan as Plan;
        if matches!(node, Plan::Limit(_) | Plan::Window(_) | Plan::Distinct(Distinct::On(_))) {
            if seen.contains(node) { &mut repeated } else { &mut seen }.push(node.clone());
        }
        Ok(TreeNodeRecursion::Continue)
    });
    repeated
}

/// The id behind each field of a DataFusion schema.
#[derive(Clone)]
struct FieldIds {
    schema: DFSchemaRef,
    ids: Vec<Id>,
}

struct Imported {
    rel: Rel,
    fields: FieldIds,
    /// The order that an ORDER BY, here or in a subquery, has given the rows.
    order: Vec<SortKey>,
}

impl Imported {
    fn new(rel: Rel, schema: &DFSchemaRef, ids: Vec<Id>) -> Self {
        Self { rel, fields: FieldIds { schema: Arc::clone(schema), ids }, order: Vec::new() }
    }

    fn then(self, op: Op) -> Self {
        Self { rel: self.rel.then(op), ..self }
    }

    fn with_ids(mut self, ids: Vec<Id>) -> Self {
        self.fields.ids = ids;
        self
    }
}

impl Importer {
    fn plan(&mut self, plan: &LogicalPlan) -> Result<Imported> {
        self.columns.check_size()?;
        if let Some(opaque) = &mut self.opaque
            && !order::is_sorted(plan)
            && !adhoc::needs_import(plan)
        {
            let (source, key) = opaque.leaf(plan);
            return self.scan(plan, source, 0.., key);
        }
        let mut imported = match plan {
            LogicalPlan::TableScan(scan) => self.source(plan, Source::of(scan)?)?,
            LogicalPlan::EmptyRelation(empty) => {
                let none = vec![scalar::literal(false, BOOLEAN)];
                let rel =
                    Rel::default().filter(if empty.produce_one_row { Vec::new() } else { none });
                Imported::new(rel, plan.schema(), Vec::new())
            }
            LogicalPlan::Values(values) => self.values(values)?,
            LogicalPlan::Projection(projection) => {
                let input = self.plan(&projection.input)?;
                self.project(input, &projection.expr, plan.schema())?
            }
            LogicalPlan::Filter(filter) => {
                let mut input = self.plan(&filter.input)?;
                self.filter(&filter.predicate, &mut input)?;
                input
            }
            LogicalPlan::SubqueryAlias(alias) => self.plan(&alias.input)?,
            LogicalPlan::Subquery(subquery) => self.plan(&subquery.subquery)?,
            LogicalPlan::Sort(sort) => {
                let mut input = self.plan(&sort.input)?;
                input.order = self.sort_keys(&sort.expr, &mut input)?;
                first_rows(input, 0, sort.fetch.map(|fetch| fetch as u64))
            }
            LogicalPlan::Limit(limit) => {
                let offset = row_count(limit.skip.as_deref(), "OFFSET")?.unwrap_or(0);
                let count = row_count(limit.fetch.as_deref(), "LIMIT")?;
                first_rows(self.plan(&limit.input)?, offset, count)
            }
            LogicalPlan::Distinct(Distinct::All(input)) => {
                let Imported { rel, fields, .. } = self.plan(input)?;
                let group = distinct(fields.ids.clone());
                let rel = rel.then(Op::Aggregate { group, calls: Vec::new() });
                Imported::new(rel, plan.schema(), fields.ids)
            }
            LogicalPlan::Distinct(Distinct::On(on)) => self.distinct_on(on)?,
            LogicalPlan::Union(union) => self.union(union)?,
            LogicalPlan::Unnest(unnest) => self.unnest(unnest)?,
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate)?,
            LogicalPlan::Window(window) => self.window(window)?,
            LogicalPlan::Join(join) => self.join(join)?,
            LogicalPlan::RecursiveQuery(query) if self.opaque.is_none() => {
                let fields = Arc::clone(plan.schema().inner());
                self.source(plan, Source::of_recursion(&query.name, fields, Some(query.clone())))?
            }
            LogicalPlan::RecursiveQuery(_) => {
                let message =
                    "a WITH RECURSIVE can refer to an outer query only by `=` in its first WHERE";
                return Err(Error::invalid(message).with_sqlstate("0A000"));
            }
            other => return Err(unmaintainable(format!("`{}`", other.display()))),
        };
        if self.repeated.contains(plan) {
            imported.rel.break_ties();
        }
        imported.fields.schema = Arc::clone(plan.schema());
        Ok(imported)
    }

    fn type_name(&self, data_type: &DataType) -> Result<String> {
        match Type::from_arrow(data_type) {
            Ok(sql_type) => Ok(sql_type.to_string()),
            Err(_) if self.opaque.is_some() => Ok(data_type.to_string()),
            Err(_) => Err(unmaintainable(format!("a value of type {data_type}"))),
        }
    }

    fn new_column(&mut self, field: &Field) -> Result<Id> {
        let type_name = self.type_name(field.data_type())?;
        Ok(self.columns.add(output_name(field.name()), &type_name))
    }

    fn new_columns(&mut self, schema: &DFSchemaRef) -> Result<Vec<Id>> {
        schema.fields().iter().map(|field| self.new_column(field)).collect()
    }

    /// DataFusion casts for itself in the plans that it gets back.
    fn retype(&self, expr: Expr, type_name: &str) -> Expr {
        if self.opaque.is_some() { expr } else { scalar::cast(expr, type_name) }
    }

    fn unify(&self, left: Expr, right: Expr) -> (Expr, Expr) {
        if self.opaque.is_some() { (left, right) } else { scalar::unify(left, right) }
    }

    fn source(&mut self, plan: &LogicalPlan, source: Source) -> Result<Imported> {
        let known = self.sources.iter().position(|known| known.is(&source));
        let index = known.unwrap_or(self.sources.len());
        self.sources.extend(known.is_none().then(|| source.clone()));
        self.scan(plan, index, source.visible.into_iter(), source.key)
    }

    fn scan(
        &mut self,
        plan: &LogicalPlan,
        source: usize,
        positions: impl Iterator<Item = u32>,
        key: Option<Vec<u32>>,
    ) -> Result<Imported> {
        let ids = self.new_columns(plan.schema())?;
        let columns = ids.iter().copied().zip(positions).collect();
        Ok(Imported::new(Rel::leaf(Op::Scan { source, columns, key }), plan.schema(), ids))
    }

    fn project(
        &mut self,
        mut input: Imported,
        exprs: &[df::Expr],
        to: &DFSchemaRef,
    ) -> Result<Imported> {
        let mut ids = Vec::new();
        for (expr, field) in exprs.iter().zip(to.fields()) {
            if let Some(start) = self.hop(expr, &mut input)? {
                ids.push(start);
                continue;
            }
            let value = self.scalar(expr, &mut input)?;
            let id = input.rel.bind(value.clone(), output_name(field.name()), &mut self.columns);
            if let Some(("+", [base, length])) = scalar::as_call(&value)
                && scalar::as_column(base).is_some_and(|base| input.fields.ids.contains(&base))
                && scalar::as_micros(length).is_some()
            {
                self.shifted.insert(id, value);
            }
            ids.push(id);
        }
        Ok(input.with_ids(ids))
    }

    fn values(&mut self, values: &df::Values) -> Result<Imported> {
        let columns = self.new_columns(&values.schema)?;
        let no_fields = DFSchemaRef::new(DFSchema::empty());
        let (mut rows, mut computed) = (Vec::new(), Vec::new());
        for row in &values.values {
            let mut at = Imported::new(Rel::default(), &no_fields, Vec::new());
            let mut exprs = Vec::new();
            for (expr, &id) in row.iter().zip(&columns) {
                let value = self.scalar(expr, &mut at)?;
                exprs.push(scalar::fold(self.retype(value, &self.columns.get(id).r#type)));
            }
            if self.opaque.is_none() && exprs.iter().all(|expr| scalar::columns(expr).is_empty()) {
                rows.push(exprs);
            } else {
                computed.push((at.rel, exprs));
            }
        }
        let constant = Rel::leaf(Op::Values { columns: columns.clone(), rows: rows.clone() });
        if computed.is_empty() {
            return Ok(Imported::new(constant, &values.schema, columns));
        }
        if !rows.is_empty() {
            computed.push((constant, columns.iter().map(|&id| self.columns.expr(id)).collect()));
        }
        let ids = self.new_columns(&values.schema)?;
        Ok(Imported::new(self.concatenate(computed, &ids), &values.schema, ids))
    }

    fn union(&mut self, union: &df::Union) -> Result<Imported> {
        let (mut branches, mut orders) = (Vec::new(), Vec::new());
        for input in &union.inputs {
            let Imported { rel, fields, order } = self.plan(input)?;
            branches.push((rel, fields.ids.iter().map(|&id| self.columns.expr(id)).collect()));
            orders.push(order);
        }
        let ids = self.new_columns(&union.schema)?;
        let order = self.order_branches(&mut branches, &orders);
        let all: Vec<_> = ids.iter().copied().chain(order.iter().map(|key| key.column)).collect();
        Ok(Imported {
            order,
            ..Imported::new(self.concatenate(branches, &all), &union.schema, ids)
        })
    }

    /// UNION ALL of expressions over each branch, as the columns `ids`.
    fn concatenate(&mut self, branches: Vec<(Rel, Vec<Expr>)>, ids: &[Id]) -> Rel {
        let (mut inputs, mut sources) = (Vec::new(), Vec::new());
        for (mut rel, exprs) in branches {
            let bind = |(expr, &id)| {
                let column = self.columns.get(id).clone();
                rel.bind(self.retype(expr, &column.r#type), &column.name, &mut self.columns)
            };
            sources.push(exprs.into_iter().zip(ids).map(bind).collect());
            inputs.push(rel);
        }
        Rel { op: Op::Union { columns: ids.to_vec(), sources }, inputs }
    }

    fn distinct_on(&mut self, on: &df::DistinctOn) -> Result<Imported> {
        let mut input = self.plan(&on.input)?;
        let partition = distinct(self.bind_all(&on.on_expr, &mut input)?);
        let own = self.sort_keys(on.sort_expr.as_deref().unwrap_or_default(), &mut input)?;
        input.order = order::distinct_keys(own.into_iter().chain(input.order));
        let mut order = input.order.clone();
        order.retain(|key| !partition.contains(&key.column));
        let top = TopN { partition, order, limit: Some(1), ..TopN::default() };
        self.project(input.then(Op::TopN { top, rank: None }), &on.select_expr, &on.schema)
    }

    fn unnest(&mut self, unnest: &df::Unnest) -> Result<Imported> {
        let is_nested = unnest.list_type_columns.iter().any(|(_, list)| list.depth != 1);
        if is_nested || !unnest.struct_type_columns.is_empty() {
            return Err(unmaintainable("unnest of anything but a one-dimensional array"));
        }
        let mut input = self.plan(&unnest.input)?;
        if self.is_hop(unnest) {
            return Ok(input);
        }
        let (mut ids, mut pairs) = (Vec::new(), Vec::new());
        for (field, &from) in unnest.schema.fields().iter().zip(&unnest.dependency_indices) {
            let mut id = input.fields.ids[from];
            if unnest.list_type_columns.iter().any(|(list, _)| *list == from) {
                let element = self.columns.add("unnest", &self.type_name(field.data_type())?);
                pairs.push((element, std::mem::replace(&mut id, element)));
            }
            ids.push(id);
        }
        if !input.order.is_empty() {
            self.order_elements(&mut pairs, &mut input);
        }
        Ok(input.then(Op::Unnest(pairs)).with_ids(ids))
    }
}

fn first_rows(input: Imported, offset: u64, limit: Option<u64>) -> Imported {
    let top = TopN { order: input.order.clone(), offset, limit, ..TopN::default() };
    match limit {
        None if offset == 0 => input,
        Some(0) => input.then(Op::Filter(vec![scalar::literal(false, BOOLEAN)])),
        _ => input.then(Op::TopN { top, rank: None }),
    }
}

fn row_count(expr: Option<&df::Expr>, clause: &str) -> Result<Option<u64>> {
    let Some(expr) = expr else { return Ok(None) };
    let count = expression::constant(expr, clause)?;
    let parse = |text: &str| {
        text.parse().map_err(|_| Error::invalid(format!("{clause} must not be negative")))
    };
    scalar::as_literal(&count).flatten().map(parse).transpose()
}
