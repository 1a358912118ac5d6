//! Printing a step's rows after a run, in an order that is the same every time.

use datafusion::sql::sqlparser::ast::{Expr, OrderByKind, Statement, Value};
use noetl_core::{Error, Result};
use noetl_pb::{Column, Layout, ListPipelinesRequest, Step, StepKind};
use noetl_playbook::{Playbook, StepKind as Written};

use crate::{
    engine::Engine,
    output::say,
    rows::Format,
    sql::{self, quoted},
};

const PREVIEW_ROWS: usize = 20;

pub(crate) fn check_printable(playbook: &Playbook, name: &str) -> Result<()> {
    let stored = playbook.steps.iter().filter(|step| match &step.kind {
        Written::Table(_) => true,
        Written::View(view) => view.materialize,
        Written::Source(_) | Written::Sink(_) => false,
    });
    let stored: Vec<_> = stored.map(|step| step.name.as_str()).collect();
    if stored.contains(&name) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "--print takes a table or a stored view, and `{name}` is not one; this playbook has: {}",
        stored.join(", ")
    )))
}

pub(crate) async fn whole(
    engine: &Engine,
    pipeline: &str,
    name: &str,
    format: Format,
) -> Result<()> {
    let steps = stored_steps(engine, pipeline).await?;
    let step = steps.iter().find(|step| step.name == name);
    let step =
        step.ok_or_else(|| Error::not_found(format!("`{pipeline}.{name}` is not stored")))?;
    sql::execute(engine, select(pipeline, step), format).await.map(drop)
}

/// The first rows of the last view, if there is one.
pub(crate) async fn preview(engine: &Engine, pipeline: &str, format: Format) -> Result<()> {
    let steps = stored_steps(engine, pipeline).await?;
    let Some(view) = steps.iter().rfind(|step| step.kind() == StepKind::View) else {
        return Ok(());
    };
    let query = format!("{} LIMIT {PREVIEW_ROWS}", select(pipeline, view));
    if sql::execute(engine, query, format).await? == PREVIEW_ROWS {
        say(format_args!("the first {PREVIEW_ROWS} rows; `--print {}` prints all", view.name));
    }
    Ok(())
}

async fn stored_steps(engine: &Engine, name: &str) -> Result<Vec<Step>> {
    let pipelines = engine.client.list_pipelines(ListPipelinesRequest {}).await?.pipelines;
    let steps = pipelines.into_iter().filter(|p| p.name == name).flat_map(|p| p.steps);
    Ok(steps.filter(|step| step.relation.is_some()).collect())
}

/// Sorted as the view's own query asks, and then by the key, or with no visible key by every column.
fn select(pipeline: &str, step: &Step) -> String {
    let layout = step.relation.as_ref().and_then(|relation| relation.layout.clone());
    let Layout { columns, key, .. } = layout.unwrap_or_default();
    let visible: Vec<_> = columns.iter().filter(|column| !column.hidden).collect();
    let key: Vec<_> = key.iter().filter_map(|index| columns.get(*index as usize)).collect();
    let ties = if key.iter().any(|column| column.hidden) { &visible } else { &key };
    let mut order = written_order(&step.query, &visible).unwrap_or_default();
    let ties = ties.iter().filter(|column| column.r#type != "jsonb").map(|tie| quoted(&tie.name));
    order.extend(ties);
    let order =
        if order.is_empty() { String::new() } else { format!(" ORDER BY {}", order.join(", ")) };
    format!("SELECT * FROM {}.{}{order}", quoted(pipeline), quoted(&step.name))
}

/// The query's `ORDER BY`, if it names only output columns.
fn written_order(query: &str, columns: &[&Column]) -> Option<Vec<String>> {
    let Statement::Query(query) = noetl_plan::parse(query).ok()?.pop()? else {
        return None;
    };
    let OrderByKind::Expressions(keys) = query.order_by?.kind else { return None };
    let keys = keys.into_iter().map(|key| {
        let column = match &key.expr {
            Expr::Identifier(name) => {
                columns.iter().find(|c| c.name.eq_ignore_ascii_case(&name.value))
            }
            Expr::CompoundIdentifier(path) => {
                columns.iter().find(|c| path.last().is_some_and(|name| c.name == name.value))
            }
            Expr::Value(literal) => match &literal.value {
                Value::Number(position, _) => {
                    columns.get(position.parse::<usize>().ok()?.checked_sub(1)?)
                }
                _ => None,
            },
            _ => None,
        };
        Some(format!("{}{}", quoted(&column?.name), key.options))
    });
    keys.collect()
}
