//! The HTTP source: one chunk for each page that has rows.

use std::{collections::VecDeque, sync::Arc};

use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use noetl_connect::{
    Chunk, Discovered, Discovery, Environment, Piece, Pieces, Replay, Source, SourceCapabilities,
    SourceConnector, Split, Variables, resume,
};
use noetl_core::{Context, Result};
use noetl_options::Report;
use reqwest::Method;

use crate::{
    client::Client,
    options::{HttpSource, Place},
    page::Page,
    pages::{Pager, Progress},
    request::Request,
    sample,
    transport::{Response, permanent},
};

const SAMPLED_PAGES: u32 = 5;
const SAMPLED_ROWS: i64 = 500;

struct Api {
    tool: Arc<HttpSource>,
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
        Ok(Arc::new(Api { tool: self.clone().into(), environment: environment.clone(), client }))
    }
}

impl Api {
    fn read(&self, variables: &Variables, offset: Option<Bytes>) -> Result<Read> {
        let Self { tool, environment, client } = self;
        let progress = offset.map(|offset| resume::decode(&offset)).transpose()?;
        let mut first = Request::render(&tool.request, environment, variables)?;
        let is_in_body = tool.paginate.as_ref().is_some_and(|own| own.r#in == Some(Place::Body));
        if is_in_body && tool.request.method.is_none() {
            first.method = Method::POST;
        }
        let options = (tool.paginate.as_ref(), tool.rows.as_ref());
        let pager = Pager::new(options, &environment.step, environment.scope(variables), progress)?;
        Ok(Read {
            key: sample::key(&environment.step, &pager.request(&first)?),
            tool: tool.clone(),
            client: client.clone(),
            first,
            pager,
            has_parent: variables.row.is_some(),
            sampled: VecDeque::new(),
        })
    }
}

#[async_trait]
impl Source for Api {
    async fn discover(&self, variables: &Variables) -> Result<Discovered> {
        let (mut read, mut chunks) = (self.read(variables, None)?, Vec::new());
        let mut responses = Some(VecDeque::new());
        while let Some((response, chunk)) = read.next().await.map_err(permanent)? {
            chunks.extend(chunk);
            responses.iter_mut().for_each(|own| own.push_back(response.clone()));
            responses.take_if(|own| sample::bytes(&*own) > sample::MAX_BYTES);
            let Progress { pages, rows, .. } = read.pager.progress;
            if !chunks.is_empty() && (pages >= SAMPLED_PAGES || rows >= SAMPLED_ROWS) {
                break;
            }
        }
        responses.into_iter().for_each(|own| sample::keep(read.key, own));
        noetl_format::infer(&chunks).map(Into::into)
    }

    async fn open(
        &self,
        variables: &Variables,
        _: &Split,
        offset: Option<Bytes>,
    ) -> Result<Pieces> {
        let mut read = self.read(variables, offset)?;
        if read.pager.progress.pages == 0 {
            read.sampled = sample::take(read.key);
        }
        Ok(try_stream! {
            while let Some((_, chunk)) = read.next().await? {
                if let Some(chunk) = chunk {
                    yield Piece { chunk, offset: resume::encode(&read.pager.progress)? };
                }
            }
        }
        .boxed())
    }
}

struct Read {
    tool: Arc<HttpSource>,
    client: Arc<Client>,
    first: Request,
    pager: Pager,
    has_parent: bool,
    /// That of its sample.
    key: u64,
    /// The next pages, as far as they have been fetched already.
    sampled: VecDeque<Response>,
}

impl Read {
    /// The next response, with its rows if it has new ones.
    async fn next(&mut self) -> Result<Option<(Response, Option<Chunk>)>> {
        let Progress { pages, rows, done: false, .. } = self.pager.progress else {
            return Ok(None);
        };
        let request = self.pager.request(&self.first)?;
        let name = format!("page {} of {}", pages + 1, request.label());
        let accept = |response: Response| {
            let page = Page::read(&self.tool, &request, response.clone(), (&name, rows));
            page.map(|page| (response, page))
        };
        let accepted = match self.sampled.pop_front() {
            Some(response) => accept(response),
            None => self.client.send(&request, accept).await,
        };
        let (response, page) =
            if pages > 0 { accepted.context(format!("page {}", pages + 1))? } else { accepted? };
        let Some(mut page) = page else {
            self.pager.end_with_no_content()?;
            return Ok(Some((response, None)));
        };
        // With no parent to fill it, `{}` would be a row of NULLs that takes the place of all the others.
        if page.rows == 1
            && !self.has_parent
            && matches!(&page.chunk.data[..], [b'{', inner @ .., b'}'] if inner.trim_ascii().is_empty())
        {
            (page.chunk, page.rows) = (Chunk::default(), 0);
        }
        let has_rows = self.pager.advance(&page).context(&name)?;
        Ok(Some((response, has_rows.then_some(page.chunk))))
    }
}
