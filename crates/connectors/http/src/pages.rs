//! Pagination: which page to ask for, and from its response, which comes next.

use std::collections::HashSet;

use noetl_core::{Error, Result};
use noetl_format::json::Document;
use noetl_options::{nearest, template::Scope};
use reqwest::header::{HeaderMap, LINK};
use serde::{Deserialize, Serialize};
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    client::Response,
    options::{PageKind, Paginate},
    request::{self, Request},
};

const DEFAULT_MAX_PAGES: u32 = 1_000_000;
const MAX_EMPTY_PAGES: u32 = 1000;

/// How far a read has got.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// The next page's number, offset, cursor or link. The first page may have none.
    token: Option<String>,
    pub pages: u32,
    pub rows: i64,
    pub done: bool,
}

pub(crate) struct Pager {
    paginate: Option<Paginate>,
    pub progress: Progress,
    /// Hashes of the cursors and links that have been followed.
    seen: HashSet<u64>,
    last_body: Option<u64>,
    empty_pages: u32,
}

impl Pager {
    pub(crate) fn new(
        paginate: Option<&Paginate>,
        scope: Scope<'_>,
        progress: Option<Progress>,
    ) -> Result<Self> {
        let start = paginate.and_then(|paginate| paginate.start.as_ref());
        let start = start.map(|start| scope.value(start)).transpose()?;
        let token = start.as_ref().and_then(request::text).or(match paginate.map(|p| p.kind) {
            Some(PageKind::Page) => Some("1".to_owned()),
            Some(PageKind::Offset) => Some("0".to_owned()),
            _ => None,
        });
        let progress = progress.unwrap_or(Progress { token, ..Progress::default() });
        let paginate = paginate.cloned();
        Ok(Self { paginate, progress, seen: HashSet::new(), last_body: None, empty_pages: 0 })
    }

    /// The request for the next page.
    pub(crate) fn request(&self, first: &Request) -> Result<Request> {
        let mut request = first.clone();
        if let (Some(paginate), Some(token)) = (&self.paginate, &self.progress.token) {
            match paginate.kind {
                PageKind::Link => request.url = Url::parse(token).map_err(Error::failed)?,
                _ => request.set_param(param(paginate), token),
            }
        }
        Ok(request)
    }

    /// Takes in a page that had this many rows.
    pub(crate) fn advance(
        &mut self,
        response: &Response,
        document: &Document,
        rows: usize,
    ) -> Result<()> {
        self.progress.pages += 1;
        self.progress.rows += rows as i64;
        let Some(paginate) = &self.paginate else {
            self.progress.done = true;
            return Ok(());
        };
        let next = self.next_token(paginate, response, document, rows)?;
        let body = Some(xxh3_64(&response.body));
        if rows > 0
            && std::mem::replace(&mut self.last_body, body) == body
            && paginate.next.is_none()
        {
            let param = param(paginate);
            return Err(Error::failed(format!(
                "it is the same as the page before; does the API take `{param}`?"
            )));
        }
        // A token that has not changed would fetch the same page again.
        let Some(next) = next.filter(|next| Some(next) != self.progress.token.as_ref()) else {
            self.progress.done = true;
            return Ok(());
        };
        self.empty_pages = if rows == 0 { self.empty_pages + 1 } else { 0 };
        let max_pages = paginate.max_pages.unwrap_or(DEFAULT_MAX_PAGES);
        let why = if !self.seen.insert(xxh3_64(next.as_bytes())) {
            "it leads back to an earlier page".to_owned()
        } else if self.empty_pages == MAX_EMPTY_PAGES {
            format!("{MAX_EMPTY_PAGES} pages in a row are empty, yet each promises more")
        } else if self.progress.pages >= max_pages {
            format!("there are more pages than `max_pages`, {max_pages}")
        } else {
            self.progress.token = Some(next);
            return Ok(());
        };
        Err(Error::failed(why))
    }

    fn next_token(
        &self,
        paginate: &Paginate,
        response: &Response,
        document: &Document,
        rows: usize,
    ) -> Result<Option<String>> {
        let more = paginate.r#while.as_ref().map(|path| {
            document.find(path).map(is_true).ok_or_else(|| missing(document, "while", path))
        });
        let more = more.transpose()?;
        if more == Some(false) {
            return Ok(None);
        }
        let step = match paginate.kind {
            PageKind::Page => 1,
            PageKind::Offset => rows as u64,
            PageKind::Cursor | PageKind::Link => {
                let next = match &paginate.next {
                    Some(path) => self.token_at(document, path)?,
                    None => next_link(&response.headers),
                };
                return match next {
                    None if more.is_some() => {
                        Err(Error::failed("it promises more pages, but names no next one"))
                    }
                    Some(link) if paginate.kind == PageKind::Link => match response.url.join(&link)
                    {
                        Ok(url) => Ok(Some(url.into())),
                        Err(error) => {
                            Err(Error::failed(format!("its next link is not a URL: {error}")))
                        }
                    },
                    other => Ok(other),
                };
            }
        };
        let number = self.progress.token.as_ref().and_then(|token| token.parse::<u64>().ok());
        let number =
            number.ok_or_else(|| Error::failed("`paginate.start` is not a whole number"))?;
        Ok(more.unwrap_or(rows > 0).then(|| number.saturating_add(step).to_string()))
    }

    /// A last page often leaves the path out. On a first page, a key that is close to it shows a
    /// misspelling, which would lose every later page.
    fn token_at(&self, document: &Document, path: &str) -> Result<Option<String>> {
        match document.find(path) {
            None if self.progress.pages == 1
                && near_key(document, path).is_some_and(|key| !key.contains("prev")) =>
            {
                Err(missing(document, "next", path))
            }
            None | Some(b"null" | b"false" | b"\"\"") => Ok(None),
            Some(raw) => Ok(Some(
                serde_json::from_slice(raw).unwrap_or_else(|_| String::from_utf8_lossy(raw).into()),
            )),
        }
    }
}

fn param(paginate: &Paginate) -> &str {
    paginate.param.as_deref().unwrap_or(match paginate.kind {
        PageKind::Page => "page",
        PageKind::Offset => "offset",
        PageKind::Cursor | PageKind::Link => "cursor",
    })
}

fn is_true(json: &[u8]) -> bool {
    !matches!(json, b"false" | b"null" | b"0" | b"\"\"" | b"\"false\"" | b"[]" | b"{}")
}

fn near_key(document: &Document, path: &str) -> Option<String> {
    let last = path.rsplit('.').next()?;
    let keys = document.keys_beside(path);
    let is_long = |key: &&str| key.len() > 4 || key.eq_ignore_ascii_case(last);
    nearest(last, keys.iter().map(String::as_str).filter(is_long)).map(str::to_owned)
}

pub(crate) fn missing(document: &Document, key: &str, path: &str) -> Error {
    let mut keys = document.keys_beside(path);
    keys.truncate(20);
    let hint = if keys.is_empty() {
        String::new()
    } else {
        format!("; there it has `{}`", keys.join("`, `"))
    };
    Error::failed(format!("the response has no `{path}`, which `{key}` names{hint}"))
}

/// The target of `Link: <…>; rel="next"`.
fn next_link(headers: &HeaderMap) -> Option<String> {
    let values = headers.get_all(LINK).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split('<')).find_map(|link| {
        let (target, attributes) = link.split_once('>')?;
        let mut attributes = attributes.split([';', ',']).filter_map(|pair| pair.split_once('='));
        let (_, relations) =
            attributes.find(|(name, _)| name.trim().eq_ignore_ascii_case("rel"))?;
        let mut relations = relations.split([' ', '"']);
        relations.any(|relation| relation.eq_ignore_ascii_case("next")).then(|| target.to_owned())
    })
}
