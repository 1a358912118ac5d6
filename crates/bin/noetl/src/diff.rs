//! `noetl diff`: what a run would change.

use clap::{Args, ValueEnum};
use noetl_core::Result;
use noetl_pb::{DiffRequest, StepDiff, SubmitRequest, playbooks_client::PlaybooksClient};
use serde_json::{Value, json};

use crate::{
    engine::{Needs, Target},
    output::{self, data, say},
    playbook::{PlaybookFile, parse},
};

#[derive(Args)]
pub(crate) struct DiffCommand {
    #[command(flatten)]
    file: PlaybookFile,
    /// Compute each rebuilt table and view beside the live one, and compare their rows
    #[arg(long)]
    rows: bool,
    /// How to print the steps
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
    /// Where relative paths start on the workers; '' is NOETL_FILE_ROOT [default: the playbook's folder]
    #[arg(long, value_name = "DIR")]
    base_dir: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    /// One object a line
    Json,
}

pub(crate) async fn run(command: DiffCommand, target: &Target) -> Result<()> {
    let DiffCommand { file, rows, format, base_dir } = command;
    let run = file.read()?;
    parse(&run, &target.settings).await?;
    let run = SubmitRequest { base_dir: base_dir.unwrap_or(run.base_dir.clone()), ..run };
    let answer = target.with(Needs::Worker, async |engine| {
        let mut client = PlaybooksClient::new(engine.worker().await?);
        Ok(client.diff(DiffRequest { run: Some(run), rows }).await?.into_inner())
    });
    let answer = answer.await?;
    match format {
        Format::Json => answer.steps.iter().try_for_each(|step| data(as_json(step)))?,
        Format::Table => print_table(&answer.steps, rows)?,
    }
    answer.notices.iter().for_each(|notice| say(format_args!("note: {notice}")));
    Ok(())
}

fn as_json(step: &StepDiff) -> Value {
    let mut object = json!({"step": step.step, "action": step.action});
    if !step.reason.is_empty() {
        object["reason"] = step.reason.clone().into();
    }
    if let Some(rows) = &step.rows {
        (object["rows_added"], object["rows_removed"]) = (rows.added.into(), rows.removed.into());
        let sample =
            rows.sample.iter().map(|row| serde_json::from_str::<Value>(row).unwrap_or_default());
        object["sample"] = sample.collect();
    }
    object
}

fn print_table(steps: &[StepDiff], rows: bool) -> Result<()> {
    let columns = [
        ("step", false),
        ("action", false),
        ("reason", false),
        ("rows added", true),
        ("rows removed", true),
    ];
    let shown = if rows { columns.len() } else { 3 };
    let cells = |step: &StepDiff| {
        let counts =
            step.rows.as_ref().map(|rows| [rows.added, rows.removed].map(|n| n.to_string()));
        let texts = [step.step.clone(), step.action.clone(), step.reason.clone()];
        texts.into_iter().chain(counts.unwrap_or_default()).take(shown).collect::<Vec<_>>()
    };
    data(output::table(columns.into_iter().take(shown), steps.iter().map(cells)))?;
    for step in steps {
        for row in step.rows.iter().flat_map(|rows| &rows.sample) {
            data(format_args!("{}: {row}", step.step))?;
        }
    }
    Ok(())
}
