//! HTTP, as a source, a sink and a plain step. All three send through one `client`.

mod client;
mod pages;
mod request;
mod sink;
mod source;

use noetl_core::Result;
use noetl_playbook::HttpRequest;
use serde_json::{Value, json};

pub(crate) use sink::HttpTarget;
pub(crate) use source::Api;

use crate::{Environment, Variables};

/// Runs a plain step. Its result has the `status`, and the body as `data`.
pub(crate) async fn call(tool: &HttpRequest, environment: &Environment) -> Result<Value> {
    let mut request = request::Request::render(tool, environment, &Variables::default())?;
    request.repeatable = request.method.is_idempotent();
    let sent = client::Client::new(tool, environment).send(&request).await;
    let response = sent.map_err(client::lasting)?;
    let data = serde_json::from_slice(&response.body)
        .unwrap_or_else(|_| Value::from(String::from_utf8_lossy(&response.body)));
    Ok(json!({"status": response.status.as_u16(), "data": data}))
}
