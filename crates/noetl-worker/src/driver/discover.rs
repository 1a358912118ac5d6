//! Asks a source for its columns.

use noetl_connect::Variables;
use noetl_core::{Error, Result};
use noetl_ingest::{Discovered, Host, SourceConfig, first_cursor};
use noetl_pipeline::Run;
use noetl_playbook::{ColumnSpec, Playbook, Row, SourceTool, Step};

/// `row` is a sample parent, for a source under `for_each`.
pub(crate) async fn ask(
    host: &Host,
    playbook: &Playbook,
    run: &Run,
    step: &Step,
    row: Option<Row>,
) -> Result<Discovered> {
    let source =
        step.source().ok_or_else(|| Error::internal("only a source is asked for columns"))?;
    let config = SourceConfig {
        name: step.name.clone(),
        step: source.clone(),
        base_dir: run.base_dir.clone(),
        workload: playbook.workload.clone(),
        execution: run.execution,
        follow: false,
        cursor_type: None,
        discovered: None,
    };
    let variables = Variables { row, cursor: first_cursor(&config)? };
    let columns = config.source(host, 0)?.discover(&variables).await?;
    let (key, whole_rows) = match &source.tool {
        SourceTool::Postgres(tool) if tool.cdc => {
            let environment = config.environment(host, 0);
            let key = noetl_postgres::captured_key(tool, &environment).await?;
            (key, noetl_postgres::captures_whole_rows(tool, &environment).await?)
        }
        _ => (Vec::new(), false),
    };
    let columns =
        columns.into_iter().map(|column| ColumnSpec { name: column.name, r#type: column.r#type });
    Ok(Discovered { columns: columns.collect(), key, whole_rows })
}
