//! Puts the definitions of plain views and SQL functions in place of their names.

use std::collections::HashMap;

use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, LimitClause, ObjectName, Query,
    Select, SelectItem, SetExpr, Statement, TableAlias, TableFactor, Value,
};
use noetl_catalog::{Catalog, Name, by_id, describe, function_name, is_plain_view};
use noetl_core::{Error, Result};
use noetl_pb::{Binding, CatalogObject, Function};

use super::{
    check::VOLATILE,
    names::{folded, last_part, plain_argument},
    rewrite::name_respelled,
    template::{alias, derived, expr_like, query_like, unsupported},
    walk::{Part, walk},
};
use crate::too_complex;

/// A name as it was written: its schema, if any, and the rest.
type Written = (Option<String>, String);

/// Views may name each other, and each use is planned anew.
const MAX_DEFINITIONS: usize = 200;
/// A function copies its argument for each use, so nested calls could double at each level.
const MAX_COPIED_PARTS: usize = 100_000;

/// How a query's own names are looked up.
#[derive(Clone, Copy)]
pub enum Names<'a> {
    SearchPath(&'a [String]),
    Bound(&'a [Binding]),
}

/// A name that was found to mean an object.
pub struct Use<'a> {
    /// The view or function whose definition has the name, unless the query itself has.
    pub reader: Option<&'a CatalogObject>,
    pub name: Name<'a>,
    pub object: &'a CatalogObject,
}

/// `visit` is shown each use, and says whether a materialized view is to be computed as a plain one.
/// A bound name that stays a relation is given the schema [`by_id`].
pub fn expand(
    query: &mut Query,
    catalog: &Catalog,
    names: Names<'_>,
    visit: &mut dyn FnMut(Use<'_>) -> Result<bool>,
) -> Result<()> {
    Expander { catalog, visit, definitions: 0, copied_parts: 0 }
        .query(query, Within { reader: None, names })
}

struct Expander<'a> {
    catalog: &'a Catalog,
    visit: &'a mut dyn FnMut(Use<'_>) -> Result<bool>,
    definitions: usize,
    copied_parts: usize,
}

#[derive(Clone, Copy)]
struct Within<'a> {
    reader: Option<&'a CatalogObject>,
    names: Names<'a>,
}

fn quoted(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

/// The schema, if there is one, and the name.
fn parts<'a>(path: impl DoubleEndedIterator<Item = &'a Ident>) -> Written {
    let mut names = path.rev().map(folded);
    let name = names.next().unwrap_or_default();
    (names.next(), name)
}

fn parts_of(name: &ObjectName) -> Written {
    parts(name.0.iter().filter_map(|part| part.as_ident()))
}

fn select_of(query: &mut Query) -> Option<&mut Select> {
    if let SetExpr::Select(select) = query.body.as_mut() { Some(select) } else { None }
}

impl<'a> Expander<'a> {
    fn find(
        &self,
        within: Within<'_>,
        name: Name<'_>,
        is_function: bool,
    ) -> Result<Option<&'a CatalogObject>> {
        let bindings = match within.names {
            Names::SearchPath(path) if is_function => {
                return Ok(self.catalog.find(name, path, |found| found.function.is_some()));
            }
            Names::SearchPath(path) => return self.catalog.resolve(name, path),
            Names::Bound(bindings) => bindings,
        };
        let is_it = |binding: &&Binding| {
            binding.name == name.relation && binding.schema == name.schema.unwrap_or_default()
        };
        let gone = || {
            Error::invalid(format!("relation \"{name}\", which a view reads, no longer exists"))
                .with_sqlstate("42P01")
        };
        bindings
            .iter()
            .find(is_it)
            .map(|binding| self.catalog.get(binding.object).ok_or_else(gone))
            .transpose()
    }

    /// Finds an object, and says whether its definition takes its place.
    fn meet(
        &mut self,
        within: Within<'_>,
        (schema, name): Written,
        is_function: bool,
    ) -> Result<Option<(&'a CatalogObject, bool)>> {
        let name = if is_function { function_name(&name) } else { name };
        let name = Name { schema: schema.as_deref(), relation: &name };
        let Some(object) = self.find(within, name, is_function)? else { return Ok(None) };
        let is_computed = (self.visit)(Use { reader: within.reader, name, object })?;
        Ok(Some((object, is_computed || is_function || is_plain_view(object))))
    }

    fn query(&mut self, query: &mut Query, within: Within<'_>) -> Result<()> {
        // The names of the CTEs that each enclosing query has defined so far.
        let (mut scopes, mut ctes): (Vec<Vec<String>>, _) = (Vec::new(), HashMap::new());
        walk(query, &mut |part| {
            match part {
                Part::QueryStart(query) => {
                    let own = || query.with.iter().flat_map(|with| &with.cte_tables);
                    ctes.extend(own().map(|cte| (&raw const *cte.query, folded(&cte.alias.name))));
                    let is_recursive = query.with.as_ref().is_some_and(|with| with.recursive);
                    scopes.push(
                        own().filter(|_| is_recursive).map(|cte| folded(&cte.alias.name)).collect(),
                    );
                }
                Part::Query(query) => {
                    scopes.pop();
                    if let Some((scope, name)) =
                        scopes.last_mut().zip(ctes.remove(&std::ptr::from_ref(query)))
                    {
                        scope.push(name);
                    }
                }
                Part::SelectStart(select) => name_respelled(select),
                Part::Select(_) => {}
                Part::Table(table) => {
                    let is_cte = |name: &Written| {
                        name.0.is_none() && scopes.iter().flatten().any(|cte| *cte == name.1)
                    };
                    self.table(table, within, &is_cte)?;
                }
                Part::Expr(expr) => self.expr(expr, within)?,
            }
            Ok(())
        })
    }

    fn table(
        &mut self,
        table: &mut TableFactor,
        within: Within<'_>,
        is_cte: &dyn Fn(&Written) -> bool,
    ) -> Result<()> {
        let (name, given, arguments) = match table {
            TableFactor::Table { name, alias, args, .. } => {
                (name, alias, args.as_mut().map(|call| &mut call.args))
            }
            TableFactor::Function { name, alias, args, .. } => (name, alias, Some(args)),
            _ => return Ok(()),
        };
        let written = parts_of(name);
        let named = given.clone().unwrap_or_else(|| alias(quoted(&written.1), []));
        match arguments {
            Some(arguments) if matches!(written.1.as_str(), "tumble" | "hop" | "session") => {
                self.windowed_table(arguments, within, is_cte)?;
            }
            Some(arguments) => {
                if let Some((function, _)) = self.meet(within, written, true)? {
                    *table = self.function_rows(function, arguments, named)?;
                }
            }
            None if is_cte(&written) => {}
            None => match self.meet(within, written.clone(), false)? {
                Some((view, true)) => *table = derived(self.view_rows(view)?, named, false),
                Some((object, false)) if matches!(within.names, Names::Bound(_)) => {
                    *name = vec![quoted(&by_id(object.id)), quoted(&written.1)].into();
                }
                _ => {}
            },
        }
        Ok(())
    }

    /// `TUMBLE` and its kin name their table in their first argument.
    fn windowed_table(
        &mut self,
        arguments: &mut [FunctionArg],
        within: Within<'_>,
        is_cte: &dyn Fn(&Written) -> bool,
    ) -> Result<()> {
        let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(first))) = arguments.first_mut() else {
            return Ok(());
        };
        let written = match &*first {
            Expr::Identifier(name) => (None, folded(name)),
            Expr::CompoundIdentifier(path) => parts(path.iter()),
            _ => return Ok(()),
        };
        if !is_cte(&written)
            && let Some((object, _)) = self.meet(within, written.clone(), false)?
            && matches!(within.names, Names::Bound(_))
        {
            *first = Expr::CompoundIdentifier(vec![quoted(&by_id(object.id)), quoted(&written.1)]);
        }
        Ok(())
    }

    fn expr(&mut self, expr: &mut Expr, within: Within<'_>) -> Result<()> {
        match expr {
            // A column's schema must be the one that its table is given.
            Expr::CompoundIdentifier(path) if path.len() > 2 => {
                let (schema, relation) = parts(path[..path.len() - 1].iter());
                let qualified = self.find(
                    within,
                    Name { schema: schema.as_deref(), relation: &relation },
                    false,
                )?;
                match (qualified, within.names) {
                    (Some(object), Names::SearchPath(_)) if !is_plain_view(object) => {}
                    (None, Names::SearchPath(_)) => {}
                    (object, _) => {
                        let stored = object.filter(|object| !is_plain_view(object));
                        path.splice(
                            ..path.len() - 2,
                            stored.map(|object| quoted(&by_id(object.id))),
                        );
                    }
                }
            }
            Expr::Function(call) if call.over.is_none() => {
                if let FunctionArguments::List(list) = &call.args
                    && let Some((function, _)) = self.meet(within, parts_of(&call.name), true)?
                {
                    *expr = self.function_value(function, &list.args)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn definition(&mut self, object: &CatalogObject) -> Result<Box<Query>> {
        self.definitions += 1;
        if self.definitions > MAX_DEFINITIONS {
            return Err(too_complex(format!(
                "it uses views and functions more than {MAX_DEFINITIONS} times"
            )));
        }
        noetl_catalog::check_not_failed(object)?;
        let Some(Statement::Query(mut query)) = super::parse(&object.query)?.pop() else {
            return Err(Error::corrupt(format!("the {} has no query", describe(object))));
        };
        let bindings = self.catalog.bindings(object);
        self.query(&mut query, Within { reader: Some(object), names: Names::Bound(&bindings) })?;
        Ok(query)
    }

    /// It has the columns that it was made with, whatever a `*` in it has come to mean.
    fn view_rows(&mut self, view: &CatalogObject) -> Result<Box<Query>> {
        let rows = derived(self.definition(view)?, alias(Ident::new("definition"), []), false);
        let mut query = query_like("SELECT 1 FROM source", &[], Some(&rows))?;
        let columns = view
            .columns
            .iter()
            .map(|column| SelectItem::UnnamedExpr(Expr::Identifier(quoted(&column.name))));
        select_of(&mut query)
            .into_iter()
            .for_each(|select| select.projection = columns.clone().collect());
        Ok(query)
    }

    /// The arguments, each cast to its parameter's type.
    fn arguments(
        &self,
        object: &CatalogObject,
        function: &Function,
        given: &[FunctionArg],
    ) -> Result<Vec<Expr>> {
        let values: Vec<_> = given.iter().filter_map(plain_argument).collect();
        if values.len() != given.len() || values.len() != function.parameters.len() {
            let message = format!(
                "the {} takes {} arguments, by position",
                describe(object),
                function.parameters.len()
            );
            return Err(Error::invalid(message).with_sqlstate("42883"));
        }
        values
            .into_iter()
            .zip(&function.parameters)
            .map(|(value, parameter)| cast(value.clone(), &parameter.r#type))
            .collect()
    }

    fn function_value(&mut self, object: &CatalogObject, given: &[FunctionArg]) -> Result<Expr> {
        let function = object.function.clone().unwrap_or_default();
        if function.result.is_empty() {
            return Err(unsupported(&format!(
                "calling the {}, which returns a table, outside FROM",
                describe(object)
            )));
        }
        let (arguments, mut body) =
            (self.arguments(object, &function, given)?, self.definition(object)?);
        let mut value = match only_expression(&mut body) {
            Some(mut value) => {
                self.substitute(&mut value, &function, &arguments)?;
                value
            }
            None => {
                if body.limit_clause.is_none() && body.fetch.is_none() {
                    let limit = Some(expr_like("1", &[], None)?);
                    body.limit_clause = Some(LimitClause::LimitOffset {
                        limit,
                        offset: None,
                        limit_by: Vec::new(),
                    });
                }
                match self.parameter_row(object, &function, &arguments, &mut body)? {
                    Some(row) => {
                        expr_like("(SELECT $0 FROM source)", &[Expr::Subquery(body)], Some(&row))?
                    }
                    None => Expr::Subquery(body),
                }
            }
        };
        for argument in arguments.into_iter().filter(|_| function.is_strict) {
            value = expr_like("CASE WHEN $0 IS NOT NULL THEN $1 END", &[argument, value], None)?;
        }
        cast(value, &function.result)
    }

    /// Puts the arguments in place of the parameters, in a body that has no other columns.
    fn substitute(
        &mut self,
        body: &mut Expr,
        function: &Function,
        arguments: &[Expr],
    ) -> Result<()> {
        let mut uses = vec![usize::from(function.is_strict); arguments.len()];
        walk(body, &mut |part| {
            let Part::Expr(expr) = part else { return Ok(()) };
            let named =
                |name: &Ident| function.parameters.iter().position(|own| own.name == folded(name));
            let position = match &*expr {
                Expr::Identifier(name) => named(name),
                Expr::CompoundIdentifier(path) => path.last().and_then(named),
                other => placeholder(other),
            };
            let Some(position) = position.filter(|position| *position < arguments.len()) else {
                return Ok(());
            };
            (*expr, uses[position]) = (arguments[position].clone(), uses[position] + 1);
            walk(expr, &mut |part| {
                self.copied_parts += 1;
                match part {
                    _ if self.copied_parts > MAX_COPIED_PARTS => {
                        Err(too_complex("its functions nest"))
                    }
                    Part::Expr(Expr::Function(call))
                        if uses[position] > 1
                            && VOLATILE.contains(&last_part(&call.name).as_str()) =>
                    {
                        Err(unsupported(&format!(
                            "{} as an argument that a function uses twice",
                            call.name
                        )))
                    }
                    _ => Ok(()),
                }
            })
        })
    }

    /// One row of the arguments, under the function's name. As the body's outer query, it yields to
    /// the body's own columns, as parameters do.
    fn parameter_row(
        &self,
        object: &CatalogObject,
        function: &Function,
        arguments: &[Expr],
        body: &mut Query,
    ) -> Result<Option<TableFactor>> {
        let table = quoted(self.catalog.name_of(object).1.trim_end_matches("()"));
        let name = |at: usize| match function.parameters[at].name.as_str() {
            "" => quoted(&format!("${}", at + 1)),
            name => quoted(name),
        };
        walk(body, &mut |part| {
            if let Part::Expr(expr) = part
                && let Some(at) = placeholder(expr).filter(|at| *at < arguments.len())
            {
                *expr = Expr::CompoundIdentifier(vec![table.clone(), name(at)]);
            }
            Ok(())
        })?;
        let mut row = query_like("SELECT 1", &[], None)?;
        let items = arguments
            .iter()
            .enumerate()
            .map(|(at, value)| SelectItem::ExprWithAlias { expr: value.clone(), alias: name(at) });
        select_of(&mut row)
            .into_iter()
            .for_each(|select| select.projection = items.clone().collect());
        Ok((!arguments.is_empty()).then(|| derived(row, alias(table, []), true)))
    }

    fn function_rows(
        &mut self,
        object: &CatalogObject,
        given: &[FunctionArg],
        mut named: TableAlias,
    ) -> Result<TableFactor> {
        let function = object.function.clone().unwrap_or_default();
        if !function.result.is_empty() {
            if named.columns.is_empty() {
                named = alias(named.name.clone(), [named.name]);
            }
            return Ok(derived(
                query_like("SELECT $0 AS c0", &[self.function_value(object, given)?], None)?,
                named,
                true,
            ));
        }
        let (arguments, mut body) =
            (self.arguments(object, &function, given)?, self.definition(object)?);
        let row = self.parameter_row(object, &function, &arguments, &mut body)?;
        let (result, names) =
            (Ident::new("noetl_result"), object.columns.iter().map(|column| quoted(&column.name)));
        let rows = derived(body, alias(result.clone(), names), row.is_some());
        let mut query = query_like("SELECT 1 FROM source, source", &[], Some(&rows))?;
        let mut items = Vec::new();
        for column in &object.columns {
            let value = Expr::CompoundIdentifier(vec![result.clone(), quoted(&column.name)]);
            items.push(SelectItem::ExprWithAlias {
                expr: cast(value, &column.r#type)?,
                alias: quoted(&column.name),
            });
        }
        if let Some(select) = select_of(&mut query) {
            select.projection = items;
            match row {
                Some(row) => select.from[0].relation = row,
                None => select.from.truncate(1),
            }
        }
        Ok(derived(query, named, true))
    }
}

fn cast(value: Expr, sql_type: &str) -> Result<Expr> {
    expr_like(&format!("CAST($0 AS {})", sql_type.parse::<noetl_types::Type>()?), &[value], None)
}

/// 0 for `$1`.
fn placeholder(expr: &Expr) -> Option<usize> {
    let Expr::Value(literal) = expr else { return None };
    let Value::Placeholder(name) = &literal.value else { return None };
    name.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)
}

/// The value of a query that is `SELECT value`, with no table anywhere.
fn only_expression(query: &mut Query) -> Option<Expr> {
    let mut queries = 0;
    let count = &mut |part: Part<'_>| {
        queries += usize::from(matches!(part, Part::Query(_) | Part::Table(_)));
        Ok(())
    };
    walk(query, count).ok()?;
    let is_alone = queries == 1 && query.limit_clause.is_none();
    match &select_of(query).filter(|select| is_alone && select.selection.is_none())?.projection[..]
    {
        [SelectItem::UnnamedExpr(value) | SelectItem::ExprWithAlias { expr: value, .. }] => {
            Some(value.clone())
        }
        _ => None,
    }
}
