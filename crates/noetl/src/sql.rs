//! `noetl sql`.

use clap::Args;
use noetl_core::{Context, Result};
use noetl_net::MAX_MESSAGE_BYTES;
use noetl_proto::{ExecuteRequest, execute_response::Part, sql_client::SqlClient};

use crate::{
    engine::{Engine, Needs, Target},
    output::say,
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
    target.with(Needs::Worker, async |engine| execute(engine, query, format).await.map(drop)).await
}

/// Prints each statement's rows, or else its tag. Returns how many rows there were.
pub(crate) async fn execute(engine: &Engine, sql: String, format: Format) -> Result<usize> {
    let mut client =
        SqlClient::new(engine.worker().await?).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let request = ExecuteRequest { sql, arrow: true, ..ExecuteRequest::default() };
    let mut parts = client.execute(request).await?.into_inner();
    let (mut result, mut rows) = (None, 0);
    while let Some(response) = parts.message().await? {
        match (response.part, &mut result) {
            (Some(Part::Columns(start)), _) => {
                result = Some(Printer::start(format, &start.columns)?)
            }
            (Some(Part::Arrow(bytes)), Some(printer)) => {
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

pub(crate) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
