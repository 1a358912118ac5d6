//! Plain steps. Each runs once and is then marked done, so only a crash between the two repeats it.

use noetl_core::{Error, Result};
use noetl_pb::DriveRequest;
use noetl_playbook::{OnError, PlainStep};
use noetl_store::{PutOptions, Tier};
use serde_json::{Value, json};

use super::{Driver, event, step_failure};

impl Driver {
    /// Runs those not yet done among the first `count`.
    pub(super) async fn run_plain_steps(&mut self, count: usize) -> Result<()> {
        let skips = self.request.replay || self.state.refresh.is_some();
        while self.state.plain_steps_done < count && !skips {
            let mut steps = self.playbook.before.iter().chain(&self.playbook.after);
            let step = steps
                .nth(self.state.plain_steps_done)
                .cloned()
                .expect("`count` is within the steps");
            self.link.role.until(|_| !self.is_paused()).await;
            let mut request = DriveRequest::default();
            match self.run_plain(&step).await {
                Ok(envelope) => request.events.push(event(
                    "step.completed",
                    &step.name,
                    &json!({"result": envelope}),
                )),
                Err(error) if step.on_error == OnError::Continue => {
                    request.events.push(event(
                        "step.failed",
                        &step.name,
                        &json!({"error": error.message()}),
                    ));
                    request
                        .notices
                        .push(format!("step `{}` failed, and the run goes on: {error}", step.name));
                }
                Err(error) => return Err(step_failure(error, &step.name)),
            }
            self.state.plain_steps_done += 1;
            self.save(request).await?;
        }
        Ok(())
    }

    pub(super) fn is_paused(&self) -> bool {
        let executions = self.link.role.executions.borrow();
        let own = executions.iter().find(|execution| execution.id == self.run.execution);
        own.is_some_and(|execution| execution.status() == noetl_pb::ExecutionStatus::Paused)
    }

    /// Returns the envelope of the step's result.
    async fn run_plain(&self, step: &PlainStep) -> Result<Value> {
        let result = step.tool.run(&self.environment(&step.name)).await?;
        let store = &step.store;
        let options = PutOptions {
            execution: self.run.execution.to_string(),
            name: step.name.clone(),
            tier: store.tier().map(|tier| Tier::parse(tier, &step.name)).transpose()?,
            scope: store.scope.as_ref().map(|scope| scope.parse()).transpose()?,
            ttl: store.ttl,
            queryable: store.access_pattern.is_some(),
            durable: store.durable,
            content_type: Some("application/json".to_owned()),
            ..PutOptions::default()
        };
        let results = &self.link.role.results;
        let envelope = results.put(options, result.to_string().into()).await?;
        results.end_step(self.run.execution, &step.name).await?;
        serde_json::to_value(envelope).map_err(Error::internal)
    }
}
