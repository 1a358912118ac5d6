//! The rows that steps have set aside: listing them, and keeping those of sinks.
//!
//! An operator keeps its own in the pipeline's state. A sink works after the commit and cannot
//! write there, so its rows are in the result store.

mod collector;
mod mended;
mod reshape;
mod sink;
mod stored;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use noetl_core::{MB, RETRY_REQUEST_PREFIX, Result, retry_request_key};
use noetl_pb::{LookupRequest, Pipeline, Record, SetAsideRow, Step, TransactRequest};
use noetl_serve::{Committed, SetAsideRows};
use serde_json::{Value, value::RawValue};

pub(crate) use self::sink::{OpenSink, SettingAside, SinkPlace};
use self::stored::{KEY_PREFIX, Stored};
use crate::state::WorkerState;

/// The most of one step's rows that a listing holds.
const LISTED_BYTES: usize = 64 * MB as usize;
/// Changes to the catalog within this time share one look for dropped sinks.
const SWEEP_PAUSE: Duration = Duration::from_secs(5);

/// Every step that has any, with at most `most_rows` of them.
pub(crate) async fn list(
    role: &WorkerState,
    view: &Committed,
    most_rows: usize,
) -> Result<Vec<SetAsideRows>> {
    let of_sinks: HashSet<_> =
        role.records(KEY_PREFIX).await?.into_iter().map(|record| record.key).collect();
    let mut all = Vec::new();
    for pipeline in view.pipelines.iter() {
        let mut steps: BTreeMap<String, (SetAsideRows, usize)> = BTreeMap::new();
        let mut add = |mut row: SetAsideRow| {
            let (listed, bytes) = steps.entry(row.step.clone()).or_default();
            listed.count += row.copies.unsigned_abs();
            *bytes += row.row.len();
            if listed.rows.len() < most_rows && *bytes <= LISTED_BYTES {
                if row.key.is_empty() {
                    row.key = key_by_name(pipeline, &row).unwrap_or_default();
                }
                listed.rows.push(row);
            }
        };
        if let Some(snapshot) = view.snapshots.get(&pipeline.id) {
            // A row may have been set aside while its step was a candidate, with another name.
            for node in pipeline.steps.iter().flat_map(|step| &step.nodes) {
                let add = |row| add(SetAsideRow { step: node.step.clone(), ..row });
                noetl_stream::set_aside::read(snapshot, node.id, add).await?;
            }
        }
        for step in &pipeline.steps {
            if let Some(feed) = &step.sink
                && of_sinks.contains(&stored::key(feed.node))
            {
                let stored = Stored::load(role, feed.node).await?;
                let waiting = stored.contents.entries.into_iter().filter(|e| e.mended_epoch == 0);
                waiting
                    .for_each(|entry| add(SetAsideRow { step: step.name.clone(), ..entry.shown }));
            }
        }
        let named =
            |(step, (rows, _))| SetAsideRows { pipeline: pipeline.name.clone(), step, ..rows };
        all.extend(steps.into_iter().map(named));
    }
    Ok(all)
}

/// An operator does not know its rows' key, so this looks for that of the step's input, or its own.
fn key_by_name(pipeline: &Pipeline, row: &SetAsideRow) -> Option<String> {
    let values: BTreeMap<String, &RawValue> = serde_json::from_str(&row.row).ok()?;
    let key_of = |step: &Step| {
        let layout = step.relation.as_ref()?.layout.as_ref().filter(|layout| !layout.multiset)?;
        let field = |at: &u32| {
            let column = layout.columns.get(*at as usize).filter(|column| !column.hidden)?;
            Some(format!("{}:{}", Value::from(&column.name[..]), values.get(&column.name)?))
        };
        let fields = layout.key.iter().map(field).collect::<Option<Vec<_>>>()?;
        (!fields.is_empty()).then(|| format!("{{{}}}", fields.join(",")))
    };
    let step = pipeline.step(&row.step)?;
    step.upstream.iter().filter_map(|name| pipeline.step(name)).chain([step]).find_map(key_of)
}

/// What `noetl errors --retry` has asked of a step. It is removed once that is done.
pub(crate) async fn retry_request(
    role: &WorkerState,
    pipeline: &str,
    step: &str,
) -> Result<Option<Record>> {
    let lookup = LookupRequest { key: retry_request_key(pipeline, step), ..Default::default() };
    Ok(role.client.lookup(lookup).await?.records.pop())
}

/// Unless it has been written again since.
pub(crate) async fn remove_record(role: &WorkerState, record: &Record) -> Result<bool> {
    let request = TransactRequest {
        expect: [(record.key.clone(), record.revision)].into(),
        delete: vec![record.key.clone()],
        ..TransactRequest::default()
    };
    Ok(role.client.transact(request).await?.applied)
}

pub(crate) async fn remove_those_of_dropped_sinks(role: Arc<WorkerState>) {
    loop {
        tokio::time::sleep(SWEEP_PAUSE).await;
        let pipelines = role.committed().pipelines.clone();
        match sweep(&role).await {
            Ok(()) => drop(role.until(|view| !Arc::ptr_eq(&view.pipelines, &pipelines)).await),
            Err(error) => tracing::debug!(%error, "rows of dropped sinks were left for later"),
        }
    }
}

async fn sweep(role: &WorkerState) -> Result<()> {
    let (rows, requests) =
        (role.records(KEY_PREFIX).await?, role.records(RETRY_REQUEST_PREFIX).await?);
    if rows.is_empty() && requests.is_empty() {
        return Ok(());
    }
    let pipelines = role.latest().await?.pipelines.clone();
    let mut in_use = HashSet::new();
    for pipeline in pipelines.iter() {
        for step in &pipeline.steps {
            in_use.insert(retry_request_key(&pipeline.name, &step.name));
            in_use.extend(step.sink.as_ref().map(|feed| stored::key(feed.node)));
        }
    }
    for request in requests.iter().filter(|request| !in_use.contains(&request.key)) {
        remove_record(role, request).await?;
    }
    for record in rows.iter().filter(|record| !in_use.contains(&record.key)) {
        let uri = stored::uri_in(record)?;
        if remove_record(role, record).await? {
            role.results.delete(uri).await?;
        }
    }
    Ok(())
}
