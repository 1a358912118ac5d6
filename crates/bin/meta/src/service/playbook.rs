//! Names a submitted playbook, and has a worker check it. Only workers know the connectors.

use std::time::Duration;

use futures::{FutureExt, future::select_ok};
use noetl_core::{Error, Result};
use noetl_net::Security;
use noetl_options::{Checker, Diagnostics, Shape, yaml};
use noetl_pb::{SubmitRequest, WorkerInfo, playbooks_client::PlaybooksClient};
use noetl_schedule::Timetable;

/// More than one, so that a worker that has just died does not leave the playbook unchecked.
const WORKERS_ASKED: usize = 3;
/// Long enough for a busy worker, and within the time that a client waits.
const CHECK_LIMIT: Duration = Duration::from_secs(10);

/// The name that the execution goes by, and its schedule. It refuses a playbook that does not parse.
/// If no worker answers, it checks only those two, and the driver reports any other mistake.
pub(super) async fn accept(
    security: &Security,
    workers: &[WorkerInfo],
    request: &SubmitRequest,
) -> Result<(String, Option<Timetable>)> {
    let file_name = Some(request.file_name.as_str()).filter(|name| !name.is_empty());
    let named = SubmitRequest {
        playbook: request.playbook.clone(),
        file_name: file_name.unwrap_or("playbook.yaml").to_owned(),
        ..SubmitRequest::default()
    };
    match errors_found_by_worker(security, workers, &named).await {
        Ok(errors) if errors.is_empty() => {}
        Ok(errors) => return Err(Error::invalid(errors)),
        Err(error) => tracing::warn!(%error, "no worker could check a submitted playbook"),
    }
    let (name, timetable) =
        tokio::task::spawn_blocking(move || name_and_schedule(&named)).await??;
    Ok((if request.replay { format!("{name}__replay") } else { name }, timetable))
}

async fn errors_found_by_worker(
    security: &Security,
    workers: &[WorkerInfo],
    request: &SubmitRequest,
) -> Result<String> {
    if workers.is_empty() {
        return Err(Error::unavailable("there are no workers"));
    }
    let calls = workers.iter().take(WORKERS_ASKED).map(|worker| {
        let call = async {
            let mut client = PlaybooksClient::new(security.channel(&worker.address)?);
            Ok::<_, Error>(client.check(request.clone()).await?.into_inner().errors)
        };
        call.boxed()
    });
    let first = tokio::time::timeout(CHECK_LIMIT, select_ok(calls)).await;
    Ok(first.map_err(|_| Error::unavailable("none answered in time"))??.0)
}

fn name_and_schedule(request: &SubmitRequest) -> Result<(String, Option<Timetable>)> {
    let mut diagnostics = Diagnostics::new(&request.file_name);
    let root = yaml::read(&request.playbook, &mut diagnostics);
    let given = root.as_ref().and_then(|root| root.get("metadata")?.get("name"));
    if let Some(given) = given.filter(|name| name.text().is_some()) {
        Checker::new(&mut diagnostics).check("name", given, &Shape::Name);
    }
    let schedule = root.as_ref().and_then(|root| root.get("schedule"));
    if let Some(schedule) = schedule.filter(|node| !matches!(node.body, yaml::Body::Null)) {
        Checker::new(&mut diagnostics).check("schedule", schedule, &Timetable::key().shape);
    }
    let timetable = root.as_ref().and_then(|root| Timetable::read(root, &mut diagnostics));
    diagnostics.into_result()?;
    let root = root.ok_or_else(|| Error::invalid("the playbook is not YAML"))?;
    Ok((yaml::playbook_name(&root, &request.file_name), timetable))
}
