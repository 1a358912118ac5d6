//! HTTP, as a source, a sink and a plain step. All three send through one `client`.

mod client;
mod limits;
mod link;
mod oauth;
mod options;
mod page;
mod pages;
mod pauses;
mod refusal;
mod request;
mod sample;
mod sink;
mod source;
mod transport;

use std::sync::Arc;

use async_trait::async_trait;
use noetl_connect::{Environment, PlainConnector, Registry, Variables};
use noetl_core::Result;
use noetl_format::json::Document;
use noetl_options::Report;
use serde_json::{Value, json};

use self::options::{HttpRequest, HttpSink, HttpSource};

pub fn register(registry: &mut Registry) {
    registry.sources.add("http", |options: HttpSource| Arc::new(options));
    registry.sinks.add("http", |options: HttpSink| Arc::new(options));
    registry.plain_steps.add("http", |options: HttpRequest| Arc::new(options));
}

#[async_trait]
impl PlainConnector for HttpRequest {
    fn check(&self, report: &mut Report<'_>) {
        self.check_url(report);
    }

    /// The result has the `status`, and the body as `data`.
    async fn run(&self, environment: &Environment) -> Result<Value> {
        let mut request = request::Request::render(self, environment, &Variables::default())?;
        request.repeatable = request.method.is_idempotent();
        let accept = |response: transport::Response| {
            if let Some(path) = &self.error {
                refusal::check_path(&request, &Document::parse(response.body.clone())?, path)?;
            }
            Ok(response)
        };
        let sent = client::Client::new(self, environment).send(&request, accept).await;
        let response = sent.map_err(transport::permanent)?;
        let data = serde_json::from_slice(&response.body)
            .unwrap_or_else(|_| Value::from(String::from_utf8_lossy(&response.body)));
        Ok(json!({"status": response.status.as_u16(), "data": data}))
    }
}
