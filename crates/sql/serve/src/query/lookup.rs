//! `SELECT columns FROM relation WHERE key = constant`, answered without planning. Whatever is not
//! plainly of that shape is left to DataFusion, errors included.

use arrow::array::ArrayRef;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, GroupByExpr, LimitClause, Query, Select, SelectItem, SetExpr,
    TableFactor, WildcardAdditionalOptions,
};
use noetl_core::Result;
use noetl_types::{ColumnBuilder, Type};

use super::{Output, Rows, Scope};
use crate::{
    catalog::Stored,
    sql::{Name, Parameter, constant, folded},
    system,
};

pub(crate) async fn lookup(
    scope: &Scope<'_>,
    query: &Query,
    parameters: &[Parameter],
) -> Result<Option<Rows>> {
    let Some(Lookup { stored, key, projection, columns }) = Lookup::of(scope, query, parameters)
    else {
        return Ok(None);
    };
    let batches = match stored.reader(&scope.committed)? {
        Some(reader) => vec![scope.limit.run(reader.get(&key, &projection)).await?.into()],
        None => Vec::new(),
    };
    Ok(Some(Rows::ready(columns, batches)))
}

pub(super) struct Lookup<'a> {
    pub stored: &'a Stored,
    key: Vec<ArrayRef>,
    projection: Vec<usize>,
    columns: Vec<Output>,
}

impl<'a> Lookup<'a> {
    pub(super) fn of(scope: &'a Scope, query: &Query, parameters: &[Parameter]) -> Option<Self> {
        let select = plain_select(query, parameters)?;
        let [from] = &select.from[..] else { return None };
        let TableFactor::Table {
            name,
            alias,
            args: None,
            version: None,
            sample: None,
            with_ordinality: false,
            ..
        } = &from.relation
        else {
            return None;
        };
        let name = Name::of(name).ok().filter(|name| !system::claims(name))?;
        let stored = scope.catalog.get(&name, &scope.variables.search_path).ok()?;
        if !from.joins.is_empty() || alias.as_ref().is_some_and(|a| !a.columns.is_empty()) {
            return None;
        }
        let qualifier = alias.as_ref().map_or(name.relation, |alias| folded(&alias.name));
        let columns = Columns { stored, qualifier };

        let mut key = vec![None; stored.primary_key()?.len()];
        columns.read_key(select.selection.as_ref()?, parameters, &mut key)?;
        let (projection, outputs) = columns.outputs(&select.projection)?;
        let key = key.into_iter().collect::<Option<_>>()?;
        Some(Self { stored, key, projection, columns: outputs })
    }
}

/// The query's one `SELECT`, if no clause but `WHERE` can change what one row gives.
fn plain_select<'q>(query: &'q Query, parameters: &[Parameter]) -> Option<&'q Select> {
    let SetExpr::Select(select) = &*query.body else { return None };
    let keeps_a_row = match &query.limit_clause {
        None => true,
        Some(LimitClause::LimitOffset { limit: Some(limit), offset: None, limit_by }) => {
            let limit = constant(limit, &Type::Int8, parameters)??;
            limit_by.is_empty() && limit.parse::<i64>().is_ok_and(|limit| limit > 0)
        }
        Some(_) => false,
    };
    let plain = keeps_a_row
        && query.with.is_none()
        && query.order_by.is_none()
        && query.fetch.is_none()
        && query.locks.is_empty()
        && select.distinct.is_none()
        && select.top.is_none()
        && select.into.is_none()
        && select.having.is_none()
        && select.qualify.is_none()
        && select.prewhere.is_none()
        && select.lateral_views.is_empty()
        && matches!(&select.group_by, GroupByExpr::Expressions(by, _) if by.is_empty());
    plain.then_some(select)
}

struct Columns<'a> {
    stored: &'a Stored,
    qualifier: String,
}

impl Columns<'_> {
    fn find(&self, expr: &Expr) -> Option<usize> {
        let name = match expr {
            Expr::Identifier(name) => name,
            Expr::CompoundIdentifier(parts) => match &parts[..] {
                [qualifier, name] if folded(qualifier) == self.qualifier => name,
                _ => return None,
            },
            _ => return None,
        };
        self.stored.find_column(&folded(name))
    }

    /// Fills `key` from a condition that sets each of its columns once, and says nothing else.
    fn read_key(
        &self,
        condition: &Expr,
        parameters: &[Parameter],
        key: &mut [Option<ArrayRef>],
    ) -> Option<()> {
        match condition {
            Expr::Nested(inner) => self.read_key(inner, parameters, key),
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                self.read_key(left, parameters, key)?;
                self.read_key(right, parameters, key)
            }
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
                let (column, value) = (self.find(left).map(|column| (column, right)))
                    .or_else(|| self.find(right).map(|column| (column, left)))?;
                let position = self.stored.key.iter().position(|&k| k == column)?;
                // Reading a constant as one of these could round it onto another key.
                let sql_type = Some(&self.stored.types[column])
                    .filter(|t| !t.is_decimal() && !t.is_float() && t.element().is_none())?;
                let mut builder = ColumnBuilder::new(sql_type, 1);
                builder.push_text(&constant(value, sql_type, parameters)??).ok()?;
                key[position].replace(builder.finish()).is_none().then_some(())
            }
            _ => None,
        }
    }

    fn outputs(&self, items: &[SelectItem]) -> Option<(Vec<usize>, Vec<Output>)> {
        let mut picked = Vec::with_capacity(self.stored.visible.len());
        for item in items {
            match item {
                SelectItem::UnnamedExpr(expr) => picked.push((self.find(expr)?, None)),
                SelectItem::ExprWithAlias { expr, alias } => {
                    picked.push((self.find(expr)?, Some(folded(alias))));
                }
                SelectItem::Wildcard(options)
                    if *options == WildcardAdditionalOptions::default() =>
                {
                    picked.extend(self.stored.visible.iter().map(|&column| (column, None)));
                }
                _ => return None,
            }
        }
        let output = |(column, alias): (usize, Option<String>)| {
            let name = alias.unwrap_or_else(|| self.stored.columns[column].name.clone());
            (column, Output { name, sql_type: self.stored.types[column].clone() })
        };
        Some(picked.into_iter().map(output).unzip())
    }
}
