//! What a target keeps for an `exactly_once` sink: the record of how far it has got.
//!
//! A plan does not hold its sinks' settings, so they are read from the last execution's playbook.

use std::path::PathBuf;

use noetl_connect::{Delivery, Environment, Mode, SinkSetup, ToolSpec};
use noetl_core::{Context, Error, Result};
use noetl_pb::{Column, Pipeline};
use noetl_pipeline::{db_mirror_name, sink_mode};
use noetl_playbook::{Playbook, StepKind};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{cleanup::unreadable, last_request};
use crate::{check, state::WorkerState};

/// All that is needed to open the sink.
#[derive(Serialize, Deserialize)]
struct Note {
    playbook: String,
    step: String,
    /// Absent for the copy of a table with `storage: db`.
    tool: Option<ToolSpec>,
    /// Names and types.
    columns: Vec<(String, String)>,
    key: Option<Vec<u32>>,
    mode: Mode,
    incarnation: String,
    base_dir: PathBuf,
    workload: Value,
}

/// By node, for the sinks of a pipeline that is being dropped.
pub(super) async fn notes(role: &WorkerState, pipeline: &Pipeline) -> Result<Vec<(u64, Vec<u8>)>> {
    let Some((playbook, base_dir)) = definition(role, pipeline).await? else {
        return Ok(Vec::new());
    };
    let mut notes = Vec::new();
    for step in &playbook.steps {
        let (planned, sink) = match &step.kind {
            StepKind::Sink(sink) if sink.delivery == Delivery::ExactlyOnce => {
                (step.name.clone(), Some(sink))
            }
            StepKind::Table(_) => (db_mirror_name(&step.name), None),
            _ => continue,
        };
        let Some(feed) = pipeline.step(&planned).and_then(|step| step.sink.as_ref()) else {
            continue;
        };
        let note = Note {
            playbook: pipeline.name.clone(),
            step: step.name.clone(),
            tool: sink.map(|sink| sink.tool.spec().clone()),
            columns: feed.columns.iter().map(|c| (c.name.clone(), c.r#type.clone())).collect(),
            key: feed.key.clone().map(|key| key.columns),
            mode: sink.map_or(Mode::Upsert, |sink| sink_mode(sink, feed)),
            incarnation: format!("{}-{}", role.host.cluster_id, feed.node),
            base_dir: match (base_dir.as_str(), &role.host.settings.file_root) {
                ("", Some(root)) => root.clone(),
                (folder, _) => folder.into(),
            },
            workload: playbook.workload.clone(),
        };
        notes.push((feed.node, serde_json::to_vec(&note).map_err(Error::internal)?));
    }
    Ok(notes)
}

/// The playbook that a pipeline last ran, and the folder that its paths start at.
async fn definition(role: &WorkerState, pipeline: &Pipeline) -> Result<Option<(Playbook, String)>> {
    let connectors = &role.host.connectors;
    if let Some(object) = &pipeline.connector {
        let playbook = noetl_playbook::of_connector(&pipeline.name, object, connectors)?;
        return Ok(Some((playbook, object.base_dir.clone())));
    }
    let Some(request) = last_request(role, pipeline.id).await? else { return Ok(None) };
    let (playbook, _) =
        check::load(&request.playbook, &request.file_name, &request.set, connectors)?;
    Ok(Some((playbook, request.base_dir)))
}

pub(super) async fn release(role: &WorkerState, key: &str, note: &[u8]) -> Result<()> {
    let note: Note = serde_json::from_slice(note).map_err(|_| unreadable(key))?;
    let host = &role.host;
    let setup = SinkSetup {
        columns: note.columns.iter().map(|(name, r#type)| Column::new(name, r#type)).collect(),
        key: note.key,
        mode: note.mode,
        delivery: Delivery::ExactlyOnce,
        incarnation: note.incarnation.clone(),
    };
    let environment = Environment {
        settings: host.settings.clone(),
        base_dir: note.base_dir,
        any_file: host.any_file,
        workload: note.workload,
        step: note.step.clone(),
        identity: note.incarnation,
        shared: Default::default(),
        records: host.records.clone(),
        columns: Vec::new(),
    };
    let release = async {
        let mut sink = match (&note.tool, host.connectors.db_storage) {
            (Some(tool), _) => host.connectors.sinks.tool(tool)?.sink(setup, &environment)?,
            (None, Some(open)) => open(&host.settings, &note.playbook, &note.step, setup)?,
            (None, None) => return Ok(()),
        };
        sink.release().await
    };
    release.await.with_context(|| format!("step `{}`", note.step))
}
