//! The options of an `http` tool, and the rules that span them.

use std::time::Duration;

use noetl_options::{Options, Path, Rate, Report};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct HttpRequest {
    /// The name of a credential.
    #[option(shape = Template, retune)]
    pub auth: Option<String>,
    /// An http or https URL.
    #[option(shape = Template)]
    pub url: String,
    /// The HTTP method; else POST when there is a body, and GET when not.
    #[option(shape = Choice(&["GET", "POST", "PUT", "PATCH", "DELETE"]))]
    pub method: Option<String>,
    /// Query parameters.
    #[serde(default)]
    pub params: Map<String, Value>,
    /// Request headers.
    #[serde(default)]
    pub headers: Map<String, Value>,
    /// Text, or a value to send as JSON.
    pub body: Option<Value>,
    /// The longest that one attempt may take.
    #[option(shape = Period, retune)]
    pub timeout: Option<Duration>,
    /// How failed requests are tried again.
    #[option(retune)]
    #[serde(default)]
    pub retry: Retry,
    /// The most requests in a time, such as 10/s.
    #[option(retune)]
    pub rate: Option<Rate>,
    /// The path to where a response reports an error, though its status is 2xx.
    #[option(retune)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Path>,
}

impl HttpRequest {
    pub(crate) fn check_url(&self, report: &mut Report<'_>) {
        let url = self.url.trim_start().to_ascii_lowercase();
        if !["http://", "https://", "{{", "{%"].iter().any(|start| url.starts_with(start)) {
            report.error("url", "`url` is not an HTTP URL", "start it with http:// or https://");
        }
    }
}

#[derive(Clone, Copy, Options, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Retry {
    /// The most tries, the first included.
    #[option(shape = Count(1, 1000))]
    pub attempts: u32,
    /// The first wait, which doubles each time.
    pub delay: Duration,
    /// The longest wait, unless Retry-After asks for more.
    pub max_delay: Duration,
}

impl Default for Retry {
    fn default() -> Self {
        Self { attempts: 5, delay: Duration::from_millis(200), max_delay: Duration::from_secs(30) }
    }
}

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct HttpSource {
    #[serde(flatten)]
    pub request: HttpRequest,
    /// The path to the rows; else the response is the list of rows, or one row.
    pub rows: Option<Path>,
    /// How to get the next page.
    pub paginate: Option<Paginate>,
}

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct Paginate {
    /// How pages are named.
    pub kind: PageKind,
    /// The parameter, header or path in the body that names the page; else the kind's own name.
    pub param: Option<Path>,
    /// The first page, offset or cursor.
    pub start: Option<Value>,
    /// The path to a value that is true while there are more pages.
    pub r#while: Option<Path>,
    /// The path or header with the next cursor or link; a link without it is in the Link header.
    pub next: Option<Path>,
    /// Fails a read that has more pages than this.
    #[option(shape = Count(1, u32::MAX.into()))]
    pub max_pages: Option<u32>,
    /// Where a request has its `param`; else in the query.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r#in: Option<Place>,
    /// The path, in a page's last row, to the next cursor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last: Option<Path>,
}

#[derive(Clone, Copy, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Place {
    Query,
    Body,
    Header,
}

impl Paginate {
    pub(crate) fn check(&self, report: &mut Report<'_>) {
        let (message, hint) = match self.kind {
            PageKind::Cursor if self.next.is_none() && self.last.is_none() => (
                "cursor pagination has no `next`",
                "add the path to the next cursor, or `last` with its path in a page's last row",
            ),
            _ if self.last.is_some() && (self.next.is_some() || self.kind != PageKind::Cursor) => {
                ("`last` applies only to `cursor`, in place of `next`", "remove one of them")
            }
            _ if matches!(&self.param, Some(Path::Keys(keys)) if keys.len() != 1)
                && self.r#in != Some(Place::Body) =>
            {
                ("`param` is a list of keys only with `in: body`", "give it one name")
            }
            PageKind::Page | PageKind::Offset if self.next.is_some() => {
                ("`next` applies only to `cursor` and `link`", "use `while` to say when to stop")
            }
            PageKind::Link
                if self.param.is_some() || self.start.is_some() || self.r#in.is_some() =>
            {
                ("link pagination has no `param`, `start` or `in`", "each link is a whole URL")
            }
            _ => return,
        };
        report.error("paginate", message, hint);
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PageKind {
    Page,
    Offset,
    Cursor,
    Link,
}

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct HttpSink {
    #[serde(flatten)]
    pub request: HttpRequest,
    /// The most rows in a request.
    #[option(shape = Count(1, 1_000_000))]
    pub batch_size: Option<u32>,
}
