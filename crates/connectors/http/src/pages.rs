//! Pagination: which page to ask for, and from its response, which comes next.
//!
//! A read ends only where a page shows that it is the last. A table deletes what an ended read lacks.

use std::collections::HashSet;

use noetl_core::{Error, Result, warn_once};
use noetl_format::json::Document;
use noetl_options::{Path, nearest, template::Scope};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    link,
    options::{PageKind, Paginate, Place},
    page::{Page, missing},
    refusal::is_true,
    request::{self, Request},
};

const DEFAULT_MAX_PAGES: u32 = 1_000_000;
const MAX_EMPTY_PAGES: u32 = 1000;

/// How far a read has got.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Progress {
    /// The next page's number, offset, cursor or link. The first page may have none.
    token: Option<String>,
    pub pages: u32,
    pub rows: i64,
    pub done: bool,
    /// In a body, the token is JSON as it stands, such as a number or DynamoDB's object, and not a string.
    is_json: bool,
    /// The last page was asked for with the same token.
    is_same_token: bool,
    /// Two pages have given different tokens, so a token names a place. One that never changes, as
    /// Elasticsearch's scroll id, names a read whose place the server keeps.
    has_moved: bool,
    /// A hash of the rows of the last page that had any.
    last_rows: Option<u64>,
}

pub(crate) struct Pager {
    paginate: Option<Paginate>,
    rows: Path,
    step: String,
    pub progress: Progress,
    /// Hashes of the tokens that have been followed, and of the pages that had rows.
    seen: HashSet<u64>,
    /// How many pages running have had the rows of the one before.
    equal_pages: u32,
    empty_pages: u32,
    /// The keys at the top of the last page, or `None` if that was a list.
    last_keys: Option<Vec<String>>,
    /// The server may have given the next page before, to a read that did not keep it.
    is_resumed: bool,
}

struct Token {
    text: String,
    is_json: bool,
}

impl Token {
    /// `None` for a value that says that there is no more.
    fn of(json: &[u8], path: &Path) -> Result<Option<Self>> {
        let text = String::from_utf8_lossy(json);
        match json {
            b"null" | b"false" | b"\"\"" => Ok(None),
            [b'"', ..] => Ok(Some(Self {
                text: serde_json::from_str(&text).map_err(Error::failed)?,
                is_json: false,
            })),
            [b'{' | b'[', ..] if !is_true(json) => Ok(None),
            b"true" => {
                Err(Error::failed(format!("`{path}` is true, and no cursor; name it in `while`")))
            }
            _ => Ok(Some(Self { text: text.into_owned(), is_json: true })),
        }
    }
}

impl Pager {
    pub(crate) fn new(
        (paginate, rows): (Option<&Paginate>, Option<&Path>),
        step: &str,
        scope: Scope<'_>,
        progress: Option<Progress>,
    ) -> Result<Self> {
        let start = paginate.and_then(|paginate| paginate.start.as_ref());
        let start = start.map(|start| scope.value(start)).transpose()?.filter(|own| !own.is_null());
        let start = start.or(match paginate.map(|own| own.kind) {
            Some(PageKind::Page) => Some(1.into()),
            Some(PageKind::Offset) => Some(0.into()),
            _ => None,
        });
        let (token, is_json) =
            (start.as_ref().and_then(request::text), start.is_some_and(|own| !own.is_string()));
        Ok(Self {
            paginate: paginate.cloned(),
            rows: rows.cloned().unwrap_or_default(),
            step: step.to_owned(),
            is_resumed: progress.is_some(),
            progress: progress.unwrap_or(Progress { token, is_json, ..Progress::default() }),
            seen: HashSet::new(),
            equal_pages: 0,
            empty_pages: 0,
            last_keys: None,
        })
    }

    /// The request for the next page.
    pub(crate) fn request(&self, first: &Request) -> Result<Request> {
        let mut request = first.clone();
        let Some(paginate) = &self.paginate else { return Ok(request) };
        let (param, place) = (param(paginate), paginate.r#in.unwrap_or(Place::Query));
        match (&self.progress.token, paginate.kind, place) {
            (None, _, Place::Body) if request.body.is_none() => request.set_json("{}".into()),
            (None, ..) => {}
            (Some(link), PageKind::Link, _) => {
                request.url = Url::parse(link).map_err(Error::failed)?
            }
            (Some(token), _, Place::Query) => request.set_param(&param.to_string(), token),
            (Some(token), _, Place::Header) => request.set_header(&param.to_string(), token)?,
            (Some(token), _, Place::Body) => {
                let json =
                    serde_json::from_str::<Value>(token).ok().filter(|_| self.progress.is_json);
                request.set_in_body(&param, json.unwrap_or_else(|| token.as_str().into()))?;
            }
        }
        Ok(request)
    }

    /// Takes in a 204. With `while`, only a page that promised more leads to a later one.
    pub(crate) fn end_with_no_content(&mut self) -> Result<()> {
        if self.progress.pages > 0
            && self.paginate.as_ref().is_some_and(|own| own.r#while.is_some())
        {
            return Err(Error::failed(format!(
                "page {} promises more, but the next has no content",
                self.progress.pages
            )));
        }
        self.progress.done = true;
        Ok(())
    }

    /// Takes in a page, and says whether it has new rows.
    pub(crate) fn advance(&mut self, page: &Page) -> Result<bool> {
        self.progress.pages += 1;
        self.progress.rows += page.rows as i64;
        let Some(paginate) = self.paginate.clone() else {
            self.progress.done = true;
            return Ok(page.rows > 0);
        };
        let more = paginate.r#while.as_ref().map(|path| {
            page.document
                .find(path)?
                .map(is_true)
                .ok_or_else(|| missing(&page.document, "while", path))
        });
        let more = more.transpose()?;
        self.check_form(&paginate, page, more)?;
        if page.rows > 0 && self.is_repeat(page) {
            return self.end_at_repeat(&paginate, more).map(|()| false);
        }
        let next = if more == Some(false) { None } else { self.next_token(&paginate, page, more)? };
        self.follow(&paginate, page, next, more).map(|()| page.rows > 0)
    }

    /// Refuses a page that looks like the end, or like a row, only because it is of another kind.
    fn check_form(&mut self, paginate: &Paginate, page: &Page, more: Option<bool>) -> Result<()> {
        let document = &page.document;
        let keys = document
            .text()
            .starts_with(b"{")
            .then(|| document.members().map(|own| own.0).collect());
        let last_keys = std::mem::replace(&mut self.last_keys, keys);
        if self.progress.pages == 1 {
            return Ok(());
        }
        if last_keys.is_none() && self.last_keys.is_some() && !self.is_resumed {
            return Err(Error::failed("it is an object, where the pages before were lists"));
        }
        // Go's servers write null for an empty list, but so do many others for a failure.
        if page.rows > 0 || document.find(&self.rows)? != Some(b"null") || more == Some(false) {
            return Ok(());
        }
        let is_new = |(key, value): (String, &[u8])| {
            is_true(value) && !last_keys.iter().flatten().any(|own| *own == key)
        };
        let lacks_next = match &paginate.next {
            Some(path) => document.find(path)?.is_none(),
            None => false,
        };
        if lacks_next || document.members().any(is_new) {
            return Err(Error::failed(format!(
                "`{}` is null, and nothing shows that this is the last page",
                self.rows
            )));
        }
        Ok(())
    }

    /// A body may differ only in a time or a request's id, so equal rows count too. Once may be chance.
    fn is_repeat(&mut self, page: &Page) -> bool {
        let rows = Some(xxh3_64(&page.chunk.data));
        let is_equal = std::mem::replace(&mut self.progress.last_rows, rows) == rows;
        self.equal_pages = if is_equal { self.equal_pages + 1 } else { 0 };
        !self.seen.insert(xxh3_64(&page.response.body))
            || self.equal_pages > u32::from(!self.progress.is_same_token)
    }

    /// A last page may name itself as the next.
    fn end_at_repeat(&mut self, paginate: &Paginate, more: Option<bool>) -> Result<()> {
        let Progress { is_same_token, has_moved, .. } = self.progress;
        let is_link = paginate.kind == PageKind::Link;
        self.progress.done =
            is_same_token && self.equal_pages == 1 && more != Some(true) && (has_moved || is_link);
        let place = match paginate.r#in {
            Some(Place::Body) => "its body",
            Some(Place::Header) => "a header",
            _ => "its query",
        };
        match self.progress.done {
            true => Ok(()),
            false if is_link => Err(Error::failed("it is the same as an earlier page")),
            false => Err(Error::failed(format!(
                "it is the same as an earlier page; does the API take `{}` in {place}?",
                param(paginate)
            ))),
        }
    }

    fn follow(
        &mut self,
        paginate: &Paginate,
        page: &Page,
        next: Option<Token>,
        more: Option<bool>,
    ) -> Result<()> {
        let progress = &mut self.progress;
        let is_same = next.as_ref().is_some_and(|next| Some(&next.text) == progress.token.as_ref());
        let is_in_doubt = std::mem::take(&mut self.is_resumed) || page.response.is_second_try;
        let may_be_kept_by_server =
            progress.pages > 1 && !progress.has_moved && paginate.next.is_some();
        if is_in_doubt && may_be_kept_by_server && (is_same || progress.is_same_token) {
            return Err(Error::failed(
                "its cursor stays the same, so the server may have moved past a page whose answer was \
                 lost; run again to read from the start",
            ));
        }
        let Some(next) = next.filter(|_| !is_same || page.rows > 0) else {
            progress.done = more != Some(true);
            return match progress.done {
                true => Ok(()),
                false => Err(Error::failed("it promises more pages, but names no next one")),
            };
        };
        self.empty_pages = if page.rows == 0 { self.empty_pages + 1 } else { 0 };
        let max_pages = paginate.max_pages.unwrap_or(DEFAULT_MAX_PAGES);
        let why = if !self.seen.insert(xxh3_64(next.text.as_bytes())) && !is_same {
            "it leads back to an earlier page".to_owned()
        } else if self.empty_pages == MAX_EMPTY_PAGES {
            format!("{MAX_EMPTY_PAGES} pages in a row are empty, yet each promises more")
        } else if progress.pages >= max_pages {
            format!("there are more pages than `max_pages`, {max_pages}")
        } else {
            progress.has_moved |= progress.pages > 1 && !is_same;
            (progress.token, progress.is_json, progress.is_same_token) =
                (Some(next.text), next.is_json, is_same);
            return Ok(());
        };
        Err(Error::failed(why))
    }

    fn next_token(
        &self,
        paginate: &Paginate,
        page: &Page,
        more: Option<bool>,
    ) -> Result<Option<Token>> {
        let step = match (paginate.kind, &paginate.next, &paginate.last) {
            (PageKind::Page, ..) => 1,
            (PageKind::Offset, ..) => page.rows as u64,
            (PageKind::Cursor, Some(path), _) => return self.token_at(page, path),
            (PageKind::Cursor, None, last) => {
                return last_token(page, &last.clone().unwrap_or_default());
            }
            (PageKind::Link, path, _) => {
                let link = match path {
                    Some(path) => self.token_at(page, path)?,
                    None => link::next(&page.response.headers)?
                        .map(|text| Token { text, is_json: false }),
                };
                let absolute = |link: Token| match page.response.url.join(&link.text) {
                    Ok(_) if link.is_json => Err(Error::failed("its next link is not text")),
                    Ok(url) => Ok(Token { text: url.into(), ..link }),
                    Err(error) => {
                        Err(Error::failed(format!("its next link is not a URL: {error}")))
                    }
                };
                return link.map(absolute).transpose();
            }
        };
        let number = self.progress.token.as_ref().and_then(|token| token.parse::<u64>().ok());
        let number =
            number.ok_or_else(|| Error::failed("`paginate.start` is not a whole number"))?;
        let next =
            Token { text: number.saturating_add(step).to_string(), is_json: self.progress.is_json };
        Ok(more.unwrap_or(page.rows > 0).then_some(next))
    }

    /// A last page often leaves the path out. On a first page, that may be a misspelling, which would
    /// lose every later page.
    fn token_at(&self, page: &Page, path: &Path) -> Result<Option<Token>> {
        if let Some(json) = page.document.find(path)? {
            return Token::of(json, path);
        }
        if let Some(header) = page.response.headers.get(path.to_string()) {
            let text = str::from_utf8(header.as_bytes())
                .map_err(|_| Error::failed(format!("its header `{path}` is not UTF-8")))?;
            return Ok((!text.is_empty()).then(|| Token { text: text.to_owned(), is_json: false }));
        }
        if self.progress.pages == 1
            && near_key(&page.document, path).is_some_and(|key| !key.contains("prev"))
        {
            return Err(missing(&page.document, "next", path));
        }
        if self.progress.pages == 1 && page.rows > 0 {
            warn_once(&format!(
                "step `{}` read only one page, which has no `{path}`; if there are more, `next` is wrong",
                self.step
            ));
        }
        Ok(None)
    }
}

fn last_token(page: &Page, path: &Path) -> Result<Option<Token>> {
    let Some(row) = Document::last_row(&page.chunk) else { return Ok(None) };
    let token = row.find(path)?.map(|json| Token::of(json, path)).transpose()?.flatten();
    token
        .map(Some)
        .ok_or_else(|| Error::failed(format!("its last row has no `{path}`, which `last` names")))
}

fn param(paginate: &Paginate) -> Path {
    let name = match paginate.kind {
        PageKind::Page => "page",
        PageKind::Offset => "offset",
        PageKind::Cursor | PageKind::Link => "cursor",
    };
    paginate.param.clone().unwrap_or_else(|| Path::Text(name.to_owned()))
}

fn near_key(document: &Document, path: &Path) -> Option<String> {
    let last = path.steps()?.pop()?;
    let keys = document.keys_beside(path);
    let is_long = |key: &&str| key.len() > 4 || key.eq_ignore_ascii_case(last);
    nearest(last, keys.iter().map(String::as_str).filter(is_long)).map(str::to_owned)
}
