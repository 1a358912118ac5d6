//! `noetl drop`. Each part can be repeated, so a drop that was cut short is finished by the next.

use noetl_catalog::{Edit, PUBLIC};
use noetl_core::{Error, Result};
use noetl_pb::{
    DropPlaybookRequest, DropPlaybookResponse, Execution, ExecutionRequest, ListExecutionsRequest,
    ListSchedulesRequest, RemoveScheduleRequest,
};

use super::cleanup::{self, Cleanup};
use crate::state::WorkerState;

pub(crate) async fn drop_playbook(
    role: &WorkerState,
    request: DropPlaybookRequest,
) -> Result<DropPlaybookResponse> {
    let DropPlaybookRequest { playbook, cascade, force } = request;
    if playbook == PUBLIC {
        return Err(Error::invalid("`public` is no playbook: drop its tables and views over SQL"));
    }
    let names = [playbook.clone(), format!("{playbook}__replay")];
    // First, since a view that reads it may refuse the drop, and nothing must have changed then.
    let mut found = drop_schemas(role, &names, cascade).await?;

    // A playbook that has never been planned has no schema, and may still have these.
    let schedules = role.client.list_schedules(ListSchedulesRequest {}).await?.schedules;
    if schedules.iter().any(|schedule| schedule.playbook == playbook) {
        role.client.remove_schedule(RemoveScheduleRequest { playbook }).await?;
        found = true;
    }
    let executions = executions_of(role, &names).await?;
    for execution in executions.iter().filter(|execution| !execution.status().is_final()) {
        let request = ExecutionRequest { id: execution.id };
        if let Err(error) = role.client.cancel(request).await
            && !role.client.get(request).await?.status().is_final()
        {
            return Err(error);
        }
    }
    // One of them may have stored its plan meanwhile.
    drop_schemas(role, &names, cascade).await?;

    let mut response =
        DropPlaybookResponse { found: found || !executions.is_empty(), left_behind: Vec::new() };
    for name in &names {
        let cleanup = clean_up(role, name, force).await?;
        response.found |= cleanup.had_work;
        response.left_behind.extend(cleanup.left_behind);
    }
    Ok(response)
}

/// Frees what is kept outside the catalog for a pipeline that has been dropped.
pub(super) async fn clean_up(role: &WorkerState, name: &str, force: bool) -> Result<Cleanup> {
    let mut cleanup = cleanup::release(role, name, force).await?;
    let executions = executions_of(role, &[name.to_owned()]).await?;
    let ids: Vec<_> = executions.iter().map(|execution| execution.id).collect();
    if let Err(error) = role.results.end_workflow(&ids).await {
        cleanup.left_behind.push(format!("its stored results could not be deleted: {error}"));
    }
    Ok(cleanup)
}

/// Says whether any of them existed.
async fn drop_schemas(role: &WorkerState, names: &[String], cascade: bool) -> Result<bool> {
    let view = role.latest().await?;
    if names.iter().all(|name| view.catalog.schema(name).is_none()) {
        return Ok(false);
    }
    drop(view);
    let change = |edit: &mut Edit<'_>| {
        let schemas = names.iter().filter_map(|name| edit.catalog().schema(name));
        let ids: Vec<_> = schemas.map(|schema| schema.id).collect();
        edit.drop(&ids, cascade)
            .map_err(|error| Error::failed(error.message().replace("CASCADE", "--cascade")))
    };
    super::store(role, super::reserve_block(role).await?, None, change).await.map(|_| true)
}

async fn executions_of(role: &WorkerState, names: &[String]) -> Result<Vec<Execution>> {
    let mut executions = role.client.list(ListExecutionsRequest {}).await?.executions;
    executions.retain(|execution| names.contains(&execution.playbook));
    Ok(executions)
}
