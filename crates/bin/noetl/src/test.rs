//! `noetl test`: runs a playbook's tables and views on the rows that its tests give.
//!
//! Each test becomes a playbook of its own, in a temporary folder. Its sources read those rows from
//! files, and it has no sinks and no plain steps, so it needs no service.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use arrow::array::ArrayRef;
use clap::Args;
use noetl_core::{Error, Result, Settings};
use noetl_format::{DecodeOptions, json::Document};
use noetl_net::MAX_BATCH_BYTES;
use noetl_pb::{
    Column, ExecuteRequest, SubmitRequest, execute_response::Part, sql_client::SqlClient,
};
use noetl_playbook::{ColumnSpec, Playbook, Row, Step, StepKind, Test, Watermark};
use noetl_types::ColumnWriter;
use serde_json::{Value, json};

use crate::{
    engine::{Engine, Needs, Target},
    execution::{Watcher, conclude},
    output::data,
    playbook::{PlaybookFile, parse},
    sql::quoted,
};

#[derive(Args)]
pub(crate) struct TestCommand {
    #[command(flatten)]
    file: PlaybookFile,
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

pub(crate) async fn run(command: TestCommand, settings: &Settings) -> Result<()> {
    let request = command.file.read()?;
    let playbook = parse(&request, settings).await?;
    let filter = command.filter.unwrap_or_default();
    let tests: Vec<&Test> =
        playbook.tests.iter().filter(|test| test.name.contains(&filter)).collect();
    if tests.is_empty() {
        let which = if playbook.tests.is_empty() { "`tests`" } else { "test of that name" };
        return Err(Error::invalid(format!("{} has no {which}", request.file_name)));
    }
    let folder = tempfile::tempdir()?;
    let target =
        Target { settings: Settings::for_dir(folder.path().join("data")), server: Vec::new() };
    let run_all = async |engine: &Engine| {
        let mut failed = 0;
        for test in &tests {
            let outcome = run_one(engine, &playbook, test, &request, folder.path()).await;
            match outcome {
                Ok(differences) if differences.is_empty() => {
                    data(format_args!("ok      {}", test.name))?
                }
                Err(error) if error.kind() == noetl_core::ErrorKind::Cancelled => {
                    return Err(error);
                }
                other => {
                    failed += 1;
                    data(format_args!(
                        "FAILED  {} ({}:{})",
                        test.name, request.file_name, test.line
                    ))?;
                    for line in other.unwrap_or_else(|error| vec![error.to_string()]) {
                        data(format_args!("  {line}"))?;
                    }
                }
            }
        }
        Ok(failed)
    };
    match target.with(Needs::Worker, run_all).await? {
        0 => Ok(()),
        failed => Err(Error::failed(format!("{failed} of {} tests failed", tests.len()))),
    }
}

/// The lines that say how the rows differ from those expected.
async fn run_one(
    engine: &Engine,
    playbook: &Playbook,
    test: &Test,
    original: &SubmitRequest,
    folder: &Path,
) -> Result<Vec<String>> {
    let text = json!({
        "metadata": {"name": playbook.name},
        "workload": playbook.workload,
        "workflow": stand_in(playbook, test, folder)?,
    });
    let base_dir = folder.display().to_string();
    let request =
        SubmitRequest { playbook: text.to_string(), base_dir, fresh: true, ..original.clone() };
    let execution = engine.client.submit(request).await?.execution.unwrap_or_default();
    let execution = Watcher::new(true).follow(engine, execution).await?;
    if conclude(&execution)? == crate::Ending::Interrupted {
        return Err(Error::cancelled("interrupted"));
    }
    let mut lines = Vec::new();
    for (step, expected) in &test.expect {
        lines.extend(compare(engine, &playbook.name, step, expected).await?);
    }
    Ok(lines)
}

/// The steps that the expected ones need, with files in place of their inputs.
fn stand_in(playbook: &Playbook, test: &Test, folder: &Path) -> Result<Vec<Value>> {
    let mut needed: BTreeSet<&String> = test.expect.keys().collect();
    let mut steps = Vec::new();
    for step in playbook.steps.iter().rev() {
        let Step { name, on_error, .. } = step;
        if !needed.contains(name) {
            continue;
        }
        if let Some(upstream) = step.external_upstream().next().filter(|_| step.source().is_none())
        {
            return Err(Error::invalid(format!(
                "`{name}` reads `{upstream}`, and a test has no rows from outside its playbook"
            )));
        }
        let given = test.given.get(name).map_or(&[][..], Vec::as_slice);
        let file = || -> Result<Value> {
            let path = format!("given {name}.json");
            fs::write(folder.join(&path), format!("{:#}", json!(given)))?;
            Ok(json!({"kind": "file", "path": path}))
        };
        let mut keys = match &step.kind {
            StepKind::Source(source) => {
                let mut schema = schema(source.schema.as_deref());
                if let (Some(schema), Some(_)) = (&mut schema, &source.for_each) {
                    add_parent_columns(schema, given);
                }
                json!({
                    "kind": "source", "tool": file()?, "schema": schema,
                    "append_only": source.append_only, "watermark": watermark(&source.watermark),
                })
            }
            StepKind::Table(table) => {
                let rows = format!("given {}", &name[..name.floor_char_boundary(50)]);
                if table.upstream.is_none() {
                    steps.push(json!({"step": rows, "kind": "source", "tool": file()?}));
                }
                let source = table.upstream.as_ref().and_then(|own| playbook.step(own)?.source());
                let only_grows =
                    table.primary_key.is_empty() && source.is_some_and(|own| own.is_stream());
                json!({
                    "kind": "table", "upstream": table.upstream.as_ref().unwrap_or(&rows),
                    "schema": schema(table.schema.as_deref()),
                    "primary_key": Some(&table.primary_key).filter(|key| !key.is_empty()),
                    "append_only": table.append_only || only_grows,
                    "watermark": watermark(&table.watermark),
                })
            }
            StepKind::View(view) => json!({
                "kind": "mv", "upstream": view.upstream, "query": view.query, "emit": view.emit,
                "materialize": view.materialize || test.expect.contains_key(name),
            }),
            StepKind::Sink(_) => continue,
        };
        if step.source().is_none() {
            needed.extend(step.upstream());
        }
        (keys["step"], keys["on_error"]) = (json!(name), json!(on_error));
        steps.push(keys);
    }
    Ok(steps)
}

fn schema(columns: Option<&[ColumnSpec]>) -> Option<Row> {
    Some(columns?.iter().map(|column| (column.name.clone(), json!(column.r#type))).collect())
}

/// The rows of a `for_each` also carry its parent's columns, which its `schema` need not list.
fn add_parent_columns(schema: &mut Row, given: &[Row]) {
    for (name, value) in given.iter().flatten() {
        let ty = match value {
            Value::Null => continue,
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_i64() => "bigint",
            Value::Number(_) => "double precision",
            Value::String(_) => "text",
            Value::Array(_) | Value::Object(_) => "jsonb",
        };
        schema.entry(name).or_insert(ty.into());
    }
}

fn watermark(watermark: &Option<Watermark>) -> Option<Value> {
    watermark.as_ref().map(|mark| json!({"column": mark.column, "delay": mark.delay.as_secs_f64()}))
}

/// Compares the columns that the expected rows name, as values of the step's own types.
async fn compare(
    engine: &Engine,
    pipeline: &str,
    step: &str,
    expected: &[Row],
) -> Result<Vec<String>> {
    let mut names: Vec<String> = Vec::new();
    for name in expected.iter().flat_map(Row::keys).map(|name| quoted(name)) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let names = if names.is_empty() { "*".to_owned() } else { names.join(", ") };
    let sql = format!("SELECT {names} FROM {}.{}", quoted(pipeline), quoted(step));
    let (columns, found) = select(engine, sql).await.map_err(|error| error.in_step(step))?;

    let document = Document::parse(format!("{:#}", json!(expected)).into())?;
    let (chunk, _) = document
        .rows(&Default::default(), &format!("the rows expected of `{step}`"), 0)?
        .unwrap_or_default();
    let expected = noetl_format::decoder(&columns, DecodeOptions::default())?.decode(&chunk)?;
    if let Some((error, _)) = expected.rejected.first() {
        return Err(error.clone());
    }
    let mut surplus: BTreeMap<String, i64> = BTreeMap::new();
    let expected = row_lines(&expected.columns, expected.rows)?.into_iter().map(|row| (row, -1));
    for (row, weight) in found.into_iter().map(|row| (row, 1)).chain(expected) {
        *surplus.entry(row).or_default() += weight;
    }
    let mut lines = Vec::new();
    for (row, count) in surplus {
        let label = if count < 0 { "- expected" } else { "+ found   " };
        lines.extend(std::iter::repeat_n(format!("{label} {row}"), count.unsigned_abs() as usize));
    }
    if !lines.is_empty() {
        let names: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
        lines.insert(0, format!("{step} ({})", names.join(", ")));
    }
    Ok(lines)
}

async fn select(engine: &Engine, sql: String) -> Result<(Vec<Column>, Vec<String>)> {
    let mut client =
        SqlClient::new(engine.worker().await?).max_decoding_message_size(MAX_BATCH_BYTES);
    let request = ExecuteRequest { sql, arrow: true, ..ExecuteRequest::default() };
    let mut parts = client.execute(request).await?.into_inner();
    let (mut columns, mut rows) = (Vec::new(), Vec::new());
    while let Some(response) = parts.message().await? {
        match response.part {
            Some(Part::Columns(start)) => columns = start.columns,
            Some(Part::Arrow(bytes)) => {
                let batch = noetl_types::ipc::decode(bytes)?;
                rows.extend(row_lines(batch.columns(), batch.num_rows())?);
            }
            _ => {}
        }
    }
    Ok((columns, rows))
}

/// Values are shown as JSON, so that rows are equal only if their lines are.
fn row_lines(columns: &[ArrayRef], rows: usize) -> Result<Vec<String>> {
    let writers = columns.iter().map(|column| ColumnWriter::new(column.as_ref()));
    let writers = writers.collect::<Result<Vec<_>>>()?;
    let value = |writer: &ColumnWriter<'_>, row| {
        let mut json = Vec::new();
        writer.json(row, &mut json);
        String::from_utf8_lossy(&json).into_owned()
    };
    let line = |row| writers.iter().map(|writer| value(writer, row)).collect::<Vec<_>>().join(", ");
    Ok((0..rows).map(|row| format!("({})", line(row))).collect())
}
