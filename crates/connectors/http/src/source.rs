//! The HTTP source: one chunk for each page that has rows.

use std::{
    collections::VecDeque,
    hash::{Hash, Hasher},
    sync::Arc,
    time::{Duration, Instant},
};

use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use noetl_connect::{
    Chunk, Discovered, Discovery, Environment, Piece, Pieces, Replay, Source, SourceCapabilities,
    SourceConnector, Split, Variables, resume,
};
use noetl_core::{Context, Result};
use noetl_format::json::Document;
use noetl_options::Report;
use parking_lot::Mutex;
use reqwest::StatusCode;
use xxhash_rust::xxh3::Xxh3;

use crate::{
    client::{self, Client, Response},
    options::HttpSource,
    pages::{self, Pager},
    request::Request,
};

const SAMPLED_PAGES: u32 = 5;
const SAMPLED_ROWS: i64 = 500;

struct Api {
    tool: HttpSource,
    environment: Environment,
    /// Shared by every read, and so is its rate.
    client: Arc<Client>,
}

impl SourceConnector for HttpSource {
    fn capabilities(&self) -> SourceCapabilities {
        SourceCapabilities {
            resumable: true,
            rate_limited: self.request.rate.is_some(),
            retries: true,
            replay: Replay::Recorded,
            discovery: Discovery::CostlySample,
            ..Default::default()
        }
    }

    fn check(&self, report: &mut Report<'_>) {
        self.request.check_url(report);
        self.paginate.iter().for_each(|paginate| paginate.check(report));
    }

    fn source(&self, environment: &Environment) -> Result<Arc<dyn Source>> {
        let client = Arc::new(Client::new(&self.request, environment));
        Ok(Arc::new(Api { tool: self.clone(), environment: environment.clone(), client }))
    }
}

impl Api {
    fn read(&self, variables: &Variables, offset: Option<Bytes>) -> Result<Read> {
        let progress = offset.map(|offset| resume::decode(&offset)).transpose()?;
        Ok(Read {
            client: self.client.clone(),
            first: Request::render(&self.tool.request, &self.environment, variables)?,
            rows: self.tool.rows.clone().unwrap_or_default(),
            pager: Pager::new(
                self.tool.paginate.as_ref(),
                self.environment.scope(variables),
                progress,
            )?,
            step: self.environment.step.clone(),
            sampling: false,
        })
    }
}

#[async_trait]
impl Source for Api {
    async fn discover(&self, variables: &Variables) -> Result<Discovered> {
        let mut read = Read { sampling: true, ..self.read(variables, None)? };
        let mut chunks = Vec::new();
        while let Some(chunk) = read.next().await.map_err(client::permanent)? {
            chunks.push(chunk);
            if read.pager.progress.pages >= SAMPLED_PAGES
                || read.pager.progress.rows >= SAMPLED_ROWS
            {
                break;
            }
        }
        noetl_format::infer(&chunks).map(Into::into)
    }

    async fn open(
        &self,
        variables: &Variables,
        _: &Split,
        offset: Option<Bytes>,
    ) -> Result<Pieces> {
        let mut read = self.read(variables, offset)?;
        Ok(try_stream! {
            while let Some(chunk) = read.next().await? {
                yield Piece::Data { chunk, offset: resume::encode(&read.pager.progress)?, boundary: true };
            }
        }
        .boxed())
    }
}

struct Read {
    client: Arc<Client>,
    first: Request,
    rows: String,
    pager: Pager,
    step: String,
    sampling: bool,
}

impl Read {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        while !self.pager.progress.done {
            let request = self.pager.request(&self.first)?;
            let page = self.pager.progress.pages + 1;
            let response = self.fetch(&request).await.map_err(|error| {
                if page > 1 { error.context(format!("page {page}")) } else { error }
            })?;
            if response.status == StatusCode::NO_CONTENT {
                break;
            }
            let name = format!("page {page} of {}", request.label());
            let (chunk, rows) = self.parse_page(&response, &name).context(&name)?;
            if rows > 0 {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    async fn fetch(&self, request: &Request) -> Result<Response> {
        let key = Sampled::key(&self.step, request);
        if let Some(response) = Sampled::take(key).filter(|_| !self.sampling) {
            return Ok(response);
        }
        let response = self.client.send(request).await?;
        if self.sampling {
            Sampled::keep(key, &response);
        }
        Ok(response)
    }

    fn parse_page(&mut self, response: &Response, name: &str) -> Result<(Chunk, usize)> {
        let document = Document::parse(response.body.clone())?;
        let found = document.rows(&self.rows, name, self.pager.progress.rows)?;
        let (chunk, rows) = found.ok_or_else(|| pages::missing(&document, "rows", &self.rows))?;
        self.pager.advance(response, &document, rows)?;
        Ok((chunk, rows))
    }
}

/// A page that was fetched to infer types. The read that follows in this process uses it, once,
/// so that inference costs the API nothing.
struct Sampled {
    key: u64,
    fetched: Instant,
    response: Response,
}

static SAMPLED: Mutex<VecDeque<Sampled>> = Mutex::new(VecDeque::new());

impl Sampled {
    const MAX_PAGES: usize = 64;
    const MAX_PAGE_BYTES: usize = 1 << 20;
    const FRESH_FOR: Duration = Duration::from_secs(10);

    fn key(step: &str, request: &Request) -> u64 {
        let mut hasher = Xxh3::new();
        (step, &request.method, &request.url, &request.body).hash(&mut hasher);
        request.headers.iter().for_each(|header| header.hash(&mut hasher));
        hasher.finish()
    }

    fn keep(key: u64, response: &Response) {
        let mut pages = SAMPLED.lock();
        if pages.len() < Self::MAX_PAGES && response.body.len() <= Self::MAX_PAGE_BYTES {
            pages.push_back(Self { key, fetched: Instant::now(), response: response.clone() });
        }
    }

    fn take(key: u64) -> Option<Response> {
        let mut pages = SAMPLED.lock();
        pages.retain(|page| page.fetched.elapsed() < Self::FRESH_FOR);
        let place = pages.iter().position(|page| page.key == key)?;
        pages.remove(place).map(|page| page.response)
    }
}
