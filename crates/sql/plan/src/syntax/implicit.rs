//! Spells out two kinds of name that DataFusion does not follow: a named window that another
//! builds on, and a column of USING without a table.

use std::collections::HashMap;

use datafusion::sql::sqlparser::ast::{
    Expr, Ident, NamedWindowExpr, Select, VisitMut, WindowSpec, WindowType,
};
use noetl_core::{Error, Result};

use super::{
    names::folded,
    using::using_tables,
    walk::{Part, walk},
};

/// The named windows and USING columns of one SELECT.
pub(super) struct ImplicitNames {
    windows: HashMap<String, WindowSpec>,
    tables: HashMap<String, Ident>,
}

impl ImplicitNames {
    pub(super) fn of(select: &Select) -> Result<Self> {
        let mut found = Self { windows: HashMap::new(), tables: using_tables(&select.from) };
        for definition in &select.named_window {
            let window = match &definition.1 {
                NamedWindowExpr::NamedWindow(name) => found.window(name)?.clone(),
                NamedWindowExpr::WindowSpec(window) => found.complete(window)?,
            };
            found.windows.insert(folded(&definition.0), window);
        }
        Ok(found)
    }

    fn window(&self, name: &Ident) -> Result<&WindowSpec> {
        let missing =
            || Error::invalid(format!("window {name} does not exist")).with_sqlstate("42704");
        self.windows.get(&folded(name)).ok_or_else(missing)
    }

    fn complete(&self, window: &WindowSpec) -> Result<WindowSpec> {
        let Some(name) = &window.window_name else { return Ok(window.clone()) };
        let mut whole = self.window(name)?.clone();
        let sorts_twice = !whole.order_by.is_empty() && !window.order_by.is_empty();
        if sorts_twice || !window.partition_by.is_empty() || whole.window_frame.is_some() {
            let message =
                format!("window {name} can only be given the ORDER BY or frame that it lacks");
            return Err(Error::invalid(message).with_sqlstate("42P20"));
        }
        whole.order_by.extend(window.order_by.iter().cloned());
        whole.window_frame.clone_from(&window.window_frame);
        Ok(whole)
    }

    /// Leaves subqueries alone, since they have names of their own.
    pub(super) fn expand(&self, tree: &mut impl VisitMut) -> Result<()> {
        let mut depth = 0;
        walk(tree, &mut |part| {
            match part {
                Part::QueryStart(_) => depth += 1,
                Part::Query(_) => depth -= 1,
                Part::Expr(expr) if depth == 0 => self.expand_one(expr)?,
                _ => {}
            }
            Ok(())
        })
    }

    fn expand_one(&self, expr: &mut Expr) -> Result<()> {
        match expr {
            Expr::Identifier(column) => {
                if let Some(table) = self.tables.get(&folded(column)) {
                    *expr = Expr::CompoundIdentifier(vec![table.clone(), column.clone()]);
                }
            }
            Expr::Function(function) => {
                let mut window = match &function.over {
                    Some(WindowType::NamedWindow(name)) => self.window(name)?.clone(),
                    Some(WindowType::WindowSpec(window)) if window.window_name.is_some() => {
                        self.complete(window)?
                    }
                    _ => return Ok(()),
                };
                let keys = window.order_by.iter_mut().map(|key| &mut key.expr);
                keys.chain(&mut window.partition_by).try_for_each(|key| self.expand(key))?;
                function.over = Some(WindowType::WindowSpec(window));
            }
            _ => {}
        }
        Ok(())
    }
}
