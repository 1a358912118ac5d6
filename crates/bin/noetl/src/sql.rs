//! `noetl sql`.

use arrow::array::RecordBatch;
use clap::Args;
use datafusion::sql::sqlparser::ast::{SetExpr, Statement};
use noetl_core::{Context, Error, Result};
use noetl_net::MAX_BATCH_BYTES;
use noetl_pb::{
    ExecuteRequest, ExecuteResponse, ListPipelinesRequest, execute_response::Part,
    sql_client::SqlClient,
};
use tonic::Streaming;

use crate::{
    engine::{Engine, Needs, Target},
    output::{reader_left, say},
    rows::{Format, Printer},
};

#[derive(Args)]
pub(crate) struct SqlCommand {
    /// One or more statements, or `-` to read them from stdin
    query: String,
    /// How to print rows
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

pub(crate) async fn run(command: SqlCommand, target: &Target) -> Result<()> {
    let SqlCommand { mut query, format } = command;
    if query == "-" {
        query = std::io::read_to_string(std::io::stdin()).context("standard input")?;
    }
    let work = async |engine: &Engine| match execute(engine, query, format).await {
        Err(error) if lacks_relation(&error) && is_empty_directory(engine).await => {
            let folder = std::path::absolute(&target.settings.data_dir)?;
            let message = format!(
                "{error}: the data directory {} has no tables or views; name another with \
                 --data-dir, or a server with --server",
                folder.display()
            );
            Err(Error::new(error.kind(), message))
        }
        outcome => outcome.map(drop),
    };
    target.with(Needs::Worker, work).await
}

fn lacks_relation(error: &Error) -> bool {
    error.message().starts_with("relation ") && error.message().ends_with("does not exist")
}

async fn is_empty_directory(engine: &Engine) -> bool {
    engine.is_embedded()
        && (engine.client.list_pipelines(ListPipelinesRequest {}).await)
            .is_ok_and(|catalog| catalog.pipelines.iter().all(|pipeline| pipeline.steps.is_empty()))
}

/// Whether stopping half way would lose no write.
fn only_reads(sql: &str) -> bool {
    let reads = |statement: &Statement| match statement {
        Statement::Query(query) => {
            matches!(*query.body, SetExpr::Select(_) | SetExpr::SetOperation { .. })
        }
        _ => false,
    };
    noetl_plan::parse(sql).is_ok_and(|statements| statements.iter().all(reads))
}

async fn start(engine: &Engine, sql: String) -> Result<Streaming<ExecuteResponse>> {
    let mut client =
        SqlClient::new(engine.worker().await?).max_decoding_message_size(MAX_BATCH_BYTES);
    let request = ExecuteRequest { sql, arrow: true, ..ExecuteRequest::default() };
    Ok(client.execute(request).await?.into_inner())
}

/// The rows of a query whose result is small.
pub(crate) async fn fetch(engine: &Engine, sql: String) -> Result<Vec<RecordBatch>> {
    let (mut parts, mut batches) = (start(engine, sql).await?, Vec::new());
    while let Some(response) = parts.message().await? {
        if let Some(Part::Arrow(bytes)) = response.part {
            batches.push(noetl_types::ipc::decode(bytes)?);
        }
    }
    Ok(batches)
}

/// Prints each statement's rows, or else its tag. Returns how many rows there were.
pub(crate) async fn execute(engine: &Engine, sql: String, format: Format) -> Result<usize> {
    let mut parts = start(engine, sql.clone()).await?;
    let (mut result, mut rows) = (None, 0);
    let mut may_stop = None;
    while let Some(response) = parts.message().await? {
        if reader_left() && *may_stop.get_or_insert_with(|| only_reads(&sql)) {
            break;
        }
        match (response.part, &mut result) {
            (Some(Part::Columns(start)), _) => {
                result = Some(Printer::start(format, &start.columns)?)
            }
            (Some(Part::Arrow(bytes)), Some(printer)) if !reader_left() => {
                let batch = noetl_types::ipc::decode(bytes)?;
                printer.print(batch.columns(), batch.num_rows())?;
            }
            (Some(Part::Tag(tag)), _) => match result.take() {
                Some(printer) => rows += printer.finish()?,
                None => say(tag),
            },
            _ => {}
        }
    }
    Ok(rows)
}

pub(crate) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub(crate) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
