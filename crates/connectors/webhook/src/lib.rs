//! Webhooks: a source whose rows come in HTTP requests, each answered once its rows are durable.

mod inbox;
mod sender;

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use noetl_connect::{
    DecodeOptions, Decoder, Discovered, Environment, Fetches, MAX_PUSHED_BYTES, Pushed, Refusal,
    Registry, Source, SourceCapabilities, SourceConnector, Subscription, Variables, resume,
};
use noetl_core::{Error, Result};
use noetl_format::json::Document;
use noetl_messages::Reading;
use noetl_options::{Options, Path, Rate};
use noetl_pb::Column;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::{
    inbox::{Delivery, Inbox},
    sender::Proof,
};

const DEFAULT_MAX_BYTES: usize = 1 << 20;
const MAX_ROWS: usize = 10_000;

pub fn register(registry: &mut Registry) {
    registry.sources.add("webhook", |options: WebhookSource| Arc::new(options));
}

#[derive(Clone, Options, Serialize, Deserialize)]
struct WebhookSource {
    /// The name of a credential: a token, or an HMAC secret and its header.
    #[option(shape = Template, retune)]
    auth: String,
    /// The path to the rows; else the body is the list of rows, or one row.
    #[option(retune)]
    rows: Option<Path>,
    /// A header, or a path in the body or in each row, whose value tells a repeat.
    #[option(retune)]
    dedup: Option<Path>,
    /// The most bytes in a request's body; else 1 MB.
    #[option(shape = Count(1, MAX_PUSHED_BYTES as u64), retune)]
    max_bytes: Option<usize>,
    /// The most requests in a time, such as 100/s.
    #[option(retune)]
    rate: Option<Rate>,
}

impl SourceConnector for WebhookSource {
    fn capabilities(&self) -> SourceCapabilities {
        SourceCapabilities { pushed: true, ..noetl_messages::capabilities(&Reading::default()) }
    }

    /// Its rows are its own, whoever signs them.
    fn server(&self, _: &Environment) -> Result<Option<String>> {
        Ok(Some("webhook".to_owned()))
    }

    fn source(&self, environment: &Environment) -> Result<Arc<dyn Source>> {
        Ok(Arc::new(Webhook {
            options: self.clone(),
            environment: environment.clone(),
            inbox: Mutex::default(),
        }))
    }

    fn decoder(&self, columns: &[Column], options: DecodeOptions) -> Result<Box<dyn Decoder>> {
        noetl_messages::decoder(&Reading::default(), columns, options)
    }
}

struct Webhook {
    options: WebhookSource,
    environment: Environment,
    /// The subscription owns it, so that its end answers every request that waits.
    inbox: Mutex<Weak<Inbox>>,
}

fn bad_request(message: impl ToString) -> Refusal {
    Refusal::new(400, message)
}

impl Webhook {
    /// The request's rows, in the parts that are each taken or dropped as a repeat.
    fn deliveries(&self, request: &Pushed) -> Result<Vec<Delivery>, Refusal> {
        let body = Document::parse(request.body.clone())
            .map_err(|error| bad_request(error.context("the body")))?;
        let path = &self.options.rows.clone().unwrap_or_default();
        let rows = body.first_rows(path, MAX_ROWS + 1).map_err(bad_request)?;
        let rows = rows.ok_or_else(|| bad_request(format!("the body has no `{path}`")))?;
        if rows.len() > MAX_ROWS {
            return Err(Refusal::new(413, format!("the body has over {MAX_ROWS} rows")));
        }
        let Some(dedup) = &self.options.dedup else { return Ok(vec![Delivery { id: None, rows }]) };
        let id_in = |document: &Document| {
            let id = document.find(dedup).map_err(bad_request)?;
            Ok::<_, Refusal>(id.filter(|id| *id != b"null").map(Bytes::copy_from_slice))
        };
        let header = request
            .headers
            .get(&dedup.to_string().to_ascii_lowercase())
            .map(|id| Bytes::from(id.clone()));
        if let Some(id) = header.or(id_in(&body)?) {
            return Ok(vec![Delivery { id: Some(id), rows }]);
        }
        let own = |row: Document| match id_in(&row)? {
            None => Err(bad_request(format!(
                "`{dedup}` is neither a header, nor in the body or in each row"
            ))),
            id => Ok(Delivery { id, rows: vec![row] }),
        };
        rows.into_iter().map(own).collect()
    }
}

#[async_trait]
impl Source for Webhook {
    async fn discover(&self, _: &Variables) -> Result<Discovered> {
        Err(Error::invalid(
            "a webhook has no rows to infer columns from; give it, or its table, a `schema`",
        ))
    }

    async fn subscribe(&self, subscription: Subscription) -> Result<Fetches> {
        Proof::read(&self.environment, &self.options.auth)?;
        let (inbox, fetches) = Inbox::open(subscription, self.options.rate)?;
        *self.inbox.lock() = inbox;
        Ok(fetches)
    }

    async fn receive(&self, mut request: Pushed) -> Result<(), Refusal> {
        // The sender is not yet known to be one who may see the reason.
        let proof = Proof::read(&self.environment, &self.options.auth);
        proof
            .map_err(|_| Refusal::new(503, "the webhook's credential cannot be read"))?
            .check(&mut request)?;
        let most = self.options.max_bytes.unwrap_or(DEFAULT_MAX_BYTES);
        if request.body.len() > most {
            return Err(Refusal::new(
                413,
                format!("the body is over `max_bytes`, which is {most}"),
            ));
        }
        let inbox = self.inbox.lock().upgrade();
        let inbox = inbox.ok_or_else(|| Refusal::new(503, "the webhook is not being followed"))?;
        let durable = inbox.add(self.deliveries(&request)?, &request.headers)?;
        drop(inbox);
        durable.await.map_err(|_| {
            Refusal::new(503, "the pipeline stopped before it confirmed the rows; send them again")
        })
    }

    async fn acknowledge(&self, _: u32, offset: Bytes) -> Result<()> {
        let inbox = self.inbox.lock().upgrade();
        inbox.map_or(Ok(()), |inbox| resume::decode(&offset).map(|next| inbox.confirm(next)))
    }
}
