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
use noetl_core::{Context, Result};
use noetl_format::json::Document;
use noetl_playbook::HttpSource;
use noetl_proto::Column;
use parking_lot::Mutex;
use reqwest::StatusCode;
use xxhash_rust::xxh3::Xxh3;

use super::{
    client::{self, Client, Response},
    pages::{self, Pager},
    request::Request,
};
use crate::{Chunk, Environment, Piece, Pieces, Source, Variables, resume};

const SAMPLED_PAGES: u32 = 5;
const SAMPLED_ROWS: i64 = 500;

pub(crate) struct Api {
    tool: HttpSource,
    environment: Environment,
    /// Shared by every read, and so is its rate.
    client: Arc<Client>,
}

impl Api {
    pub(crate) fn new(tool: &HttpSource, environment: &Environment) -> Self {
        let client = Arc::new(Client::new(&tool.request, environment));
        Self { tool: tool.clone(), environment: environment.clone(), client }
    }

    fn read(&self, variables: &Variables, resume: Option<Bytes>) -> Result<Read> {
        let turn = resume.map(|resume| resume::decode(&resume)).transpose()?;
        Ok(Read {
            client: self.client.clone(),
            first: Request::render(&self.tool.request, &self.environment, variables)?,
            rows: self.tool.rows.clone().unwrap_or_default(),
            pager: Pager::new(
                self.tool.paginate.as_ref(),
                self.environment.scope(variables),
                turn,
            )?,
            step: self.environment.step.clone(),
            sampling: false,
        })
    }
}

#[async_trait]
impl Source for Api {
    async fn discover(&self, variables: &Variables) -> Result<Vec<Column>> {
        let mut read = Read { sampling: true, ..self.read(variables, None)? };
        let mut chunks = Vec::new();
        while let Some(chunk) = read.next().await? {
            chunks.push(chunk);
            if read.pager.turn.pages >= SAMPLED_PAGES || read.pager.turn.rows >= SAMPLED_ROWS {
                break;
            }
        }
        noetl_format::infer(&chunks)
    }

    async fn open(&self, variables: &Variables, resume: Option<Bytes>) -> Result<Pieces> {
        let mut read = self.read(variables, resume)?;
        Ok(try_stream! {
            while let Some(chunk) = read.next().await? {
                yield Piece::Data { chunk, resume: resume::encode(&read.pager.turn)?, boundary: true };
            }
        }
        .boxed())
    }

    fn resumable(&self) -> bool {
        true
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
        while !self.pager.turn.done {
            let request = self.pager.request(&self.first)?;
            let page = self.pager.turn.pages + 1;
            let response = self.fetch(&request).await.map_err(|error| {
                if page > 1 { error.context(format!("page {page}")) } else { error }
            })?;
            if response.status == StatusCode::NO_CONTENT {
                break;
            }
            let name = format!("page {page} of {}", request.label());
            let (chunk, rows) = self.take_in(&response, &name).context(&name)?;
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
        let response = self.client.send(request).await.map_err(client::lasting)?;
        if self.sampling {
            Sampled::keep(key, &response);
        }
        Ok(response)
    }

    fn take_in(&mut self, response: &Response, name: &str) -> Result<(Chunk, usize)> {
        let document = Document::parse(response.body.clone())?;
        let found = document.rows(&self.rows, name, self.pager.turn.rows)?;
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
