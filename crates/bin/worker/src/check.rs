//! Reads and validates a playbook, without running it.

mod captures;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fmt::Write,
    path::Path,
    sync::Arc,
};

use noetl_connect::{Discovery, Host, Registry};
use noetl_core::{Error, Result, Settings};
use noetl_pb::{
    CheckResponse, DiffRequest, DiffResponse, DropPlaybookRequest, DropPlaybookResponse,
    SubmitRequest, playbooks_server,
};
use noetl_pipeline::{Compiled, Inputs, Run, compile, needs_discovery};
use noetl_playbook::{Diagnostics, Playbook, Step, StepKind, apply_set, template::Scope};
use tonic::{Request, Response, Status};

use crate::{
    driver::{
        diff::diff,
        discover::{self, Columns},
    },
    service::Service,
};

/// The playbook with its workload set and its views' queries rendered, and its mistakes so far.
pub(crate) fn load(
    text: &str,
    file_name: &str,
    set: &BTreeMap<String, String>,
    connectors: &Registry,
) -> Result<(Playbook, Diagnostics)> {
    let (mut playbook, mut diagnostics) = noetl_playbook::parse(text, file_name, connectors);
    apply_set(&mut playbook.workload, set)?;
    playbook.check_workload(&playbook.workload, &mut diagnostics);
    if let Some(place) = &playbook.retired_store {
        noetl_store::Tier::parse("object", place)?;
    }
    for step in &mut playbook.steps {
        let line = step.line_of("query");
        if let StepKind::View(view) = &mut step.kind {
            match Scope::new(&playbook.workload).sql(&view.query) {
                Ok(query) => view.query = query,
                Err(error) if diagnostics.is_empty() => _ = diagnostics.error(line, error),
                Err(_) => {}
            }
        }
    }
    Ok((playbook, diagnostics))
}

#[tonic::async_trait]
impl playbooks_server::Playbooks for Service {
    async fn check(
        &self,
        request: Request<SubmitRequest>,
    ) -> Result<Response<CheckResponse>, Status> {
        let (request, connectors) = (request.into_inner(), self.0.host.connectors.clone());
        let parse =
            move || noetl_playbook::parse(&request.playbook, &request.file_name, &connectors).1;
        let found = tokio::task::spawn_blocking(parse).await.map_err(Error::from)?.into_result();
        let errors = found.err().map(|error| error.message().to_owned()).unwrap_or_default();
        Ok(Response::new(CheckResponse { errors }))
    }

    async fn diff(&self, request: Request<DiffRequest>) -> Result<Response<DiffResponse>, Status> {
        Ok(Response::new(diff(&self.0, request.into_inner()).await?))
    }

    async fn drop_playbook(
        &self,
        request: Request<DropPlaybookRequest>,
    ) -> Result<Response<DropPlaybookResponse>, Status> {
        Ok(Response::new(crate::catalog::drop_playbook(&self.0, request.into_inner()).await?))
    }
}

/// Reports every mistake at once, or returns the plan as text, and a sentence about any steps that
/// could not be checked. It looks at local files to learn their columns, and connects to nothing.
pub async fn check(
    settings: &Settings,
    connectors: Arc<Registry>,
    text: &str,
    file_name: &str,
    base_dir: &Path,
    set: &BTreeMap<String, String>,
) -> Result<(String, Option<String>)> {
    let (playbook, diagnostics) = load(text, file_name, set, &connectors)?;
    let host = Host {
        settings: Arc::new(settings.clone()),
        any_file: true,
        cluster_id: String::new(),
        connectors,
        records: Arc::new(noetl_connect::LocalRecords::default()),
    };
    let run = Run { base_dir: base_dir.to_owned(), ..Run::default() };
    let mut discovered = HashMap::new();
    for step in playbook.steps.iter().filter(|step| needs_discovery(&playbook, step)) {
        let is_local = step.source().is_some_and(|source| {
            source.tool.capabilities().discovery == Discovery::LocalSample
                && source.for_each.is_none()
        });
        // The file may be one that a plain step makes, or that exists only on the workers.
        if is_local && let Ok(found) = discover::ask(&host, &playbook, &run, step, None).await {
            discovered.extend((!found.columns.is_empty()).then(|| (step.name.clone(), found)));
        }
    }
    let plan = |discovered: &Columns| {
        let inputs = Inputs {
            playbook: &playbook,
            run: &run,
            discovered,
            previous: None,
            replaced: None,
            occupied: &HashSet::new(),
            replay_of: None,
            surroundings: None,
            block: 0,
        };
        let mut diagnostics = diagnostics.clone();
        compile(&inputs, &mut diagnostics).map(|compiled| (compiled, diagnostics))
    };
    let notes = captures::assume_columns(&playbook, &mut discovered, |tried| Ok(plan(tried)?.1))?;
    let (mut compiled, diagnostics) = plan(&discovered)?;
    diagnostics.into_result()?;
    compiled.notices.extend(notes);
    Ok((describe(&playbook, &compiled), unchecked(&playbook, &compiled)))
}

fn unplanned<'a>(playbook: &'a Playbook, compiled: &Compiled) -> impl Iterator<Item = &'a Step> {
    playbook
        .steps
        .iter()
        .filter(|step| compiled.steps.iter().all(|planned| planned.name != step.name))
}

fn unchecked(playbook: &Playbook, compiled: &Compiled) -> Option<String> {
    let steps =
        unplanned(playbook, compiled).filter(|step| !compiled.undiscovered.contains(&step.name));
    let steps: Vec<_> = steps.map(|step| step.name.as_str()).collect();
    if steps.is_empty() {
        return None;
    }
    let mut text = format!("these steps were not checked: `{}`", steps.join("`, `"));
    if !compiled.undiscovered.is_empty() {
        let sources = compiled.undiscovered.join("`, `");
        _ = write!(
            text,
            ". The columns of `{sources}` are known only at run time; a `schema` there allows the check"
        );
    }
    let external = playbook.steps.iter().flat_map(Step::external_upstream).map(String::as_str);
    let external = Vec::from_iter(BTreeSet::from_iter(external));
    if !external.is_empty() {
        _ = write!(text, ". Only a run can look up `{}`", external.join("`, `"));
    }
    Some(text)
}

fn describe(playbook: &Playbook, compiled: &Compiled) -> String {
    let mut text = String::new();
    for step in &playbook.before {
        _ = writeln!(text, "plain step {}: runs before the pipeline\n", step.name);
    }
    text.push_str(&noetl_plan::explain(&compiled.steps, &[], &playbook.places()));
    for step in unplanned(playbook, compiled) {
        let from = match step.upstream() {
            [] => String::new(),
            upstream => format!(" (from {})", upstream.join(", ")),
        };
        _ = writeln!(
            text,
            "{} {}{from}: planned at run time, once its source's columns are known",
            step.kind.noun(),
            step.name
        );
    }
    for step in &playbook.after {
        _ = writeln!(text, "\nplain step {}: runs after the pipeline", step.name);
    }
    for notice in &compiled.notices {
        _ = writeln!(text, "note: {notice}");
    }
    text
}
