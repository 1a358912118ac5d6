//! What `noetl run` does for a playbook with a `schedule`.

use chrono::{DateTime, SecondsFormat};
use noetl_core::Result;
use noetl_meta_client::Client;
use noetl_pb::{ListSchedulesRequest, SubmitRequest, SubmitResponse};

use crate::output::say;

/// Submits it, and says what became of its schedule unless `quiet`.
pub(crate) async fn submit(
    client: &Client,
    request: SubmitRequest,
    detach: bool,
    quiet: bool,
) -> Result<SubmitResponse> {
    let is_replay = request.replay;
    let answer = match detach {
        true => client.submit_detached(request).await?,
        false => client.submit(request).await?,
    };
    let accepted = answer.execution.as_ref().filter(|_| !answer.submit_again);
    if let Some(execution) = accepted.filter(|_| !quiet && !is_replay) {
        let schedules = client.list_schedules(ListSchedulesRequest {}).await?.schedules;
        let schedule = schedules.iter().find(|schedule| schedule.playbook == execution.playbook);
        match schedule
            .and_then(|schedule| DateTime::from_timestamp_micros(schedule.next_run_micros?))
        {
            Some(next) => say(format_args!(
                "the next scheduled run is at {}",
                next.to_rfc3339_opts(SecondsFormat::Secs, true)
            )),
            None if detach => {}
            None => say("note: this runs once; its `schedule` starts with --server and --detach"),
        }
    }
    Ok(answer)
}
