//! The HTTP sink. It sends each batch as JSON lists, in order. A list's `Idempotency-Key` and its
//! body are the same on every repeat, so a server that remembers keys applies it exactly once.

use async_trait::async_trait;
use noetl_core::Result;
use noetl_format::JsonRows;
use noetl_playbook::HttpSink;
use noetl_types::row_text;
use reqwest::Method;

use super::{client::Client, request::Request};
use crate::{Environment, Mode, Sink, SinkBatch, Variables, changes::labelled};

const DEFAULT_BATCH_SIZE: u32 = 1000;

pub(crate) struct HttpTarget {
    tool: HttpSink,
    environment: Environment,
    client: Client,
    mode: Mode,
    /// The last batch, and how many of its lists were accepted.
    accepted: (String, usize),
}

impl HttpTarget {
    pub(crate) fn new(tool: &HttpSink, mode: Mode, environment: &Environment) -> Self {
        let client = Client::new(&tool.request, environment);
        Self {
            tool: tool.clone(),
            environment: environment.clone(),
            client,
            mode,
            accepted: Default::default(),
        }
    }

    fn request(&self) -> Result<Request> {
        let mut request =
            Request::render(&self.tool.request, &self.environment, &Variables::default())?;
        if self.tool.request.method.is_none() {
            request.method = Method::POST;
        }
        Ok(request)
    }
}

#[async_trait]
impl Sink for HttpTarget {
    async fn prepare(&mut self) -> Result<()> {
        self.request().map(drop)
    }

    async fn write(&mut self, batch: &SinkBatch) -> Result<()> {
        if self.accepted.0 != batch.name {
            self.accepted = (batch.name.clone(), 0);
        }
        let (rows, mut request) = (labelled(batch, self.mode)?, self.request()?);
        let size = self.tool.batch_size.unwrap_or(DEFAULT_BATCH_SIZE) as usize;
        for (part, first) in (0..rows.num_rows()).step_by(size).enumerate().skip(self.accepted.1) {
            let end = rows.num_rows().min(first + size);
            request.set_json(JsonRows::new(&rows)?.list(first..end).into());
            request.set_header("Idempotency-Key", &format!("{}-{part}", batch.name))?;
            self.client.send(&request).await.map_err(|error| {
                let row = row_text(batch.rows.columns(), first);
                match end - first {
                    _ if error.is_transient() => error,
                    1 => error.context(format!("row {row}")),
                    count => error.context(format!("{count} rows from {row} on")),
                }
            })?;
            self.accepted.1 = part + 1;
        }
        Ok(())
    }
}
