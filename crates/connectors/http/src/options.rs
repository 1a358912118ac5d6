//! The options of an `http` tool, and the rules that span them.

use std::time::Duration;

use noetl_options::{Options, Rate, Report};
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
    /// The dotted path to the rows; else the response is the list of rows, or one row.
    pub rows: Option<String>,
    /// How to get the next page.
    pub paginate: Option<Paginate>,
}

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct Paginate {
    /// How pages are named.
    pub kind: PageKind,
    /// The query parameter that names the page; else the kind's own name.
    pub param: Option<String>,
    /// The first page, offset or cursor.
    pub start: Option<Value>,
    /// The dotted path to a value that is true while there are more pages.
    pub r#while: Option<String>,
    /// The dotted path to the next cursor or link; a link without it is in the Link header.
    pub next: Option<String>,
    /// Fails a read that has more pages than this.
    #[option(shape = Count(1, u32::MAX.into()))]
    pub max_pages: Option<u32>,
}

impl Paginate {
    pub(crate) fn check(&self, report: &mut Report<'_>) {
        let (message, hint) = match self.kind {
            PageKind::Cursor if self.next.is_none() => {
                ("cursor pagination has no `next`", "add the dotted path to the next cursor")
            }
            PageKind::Page | PageKind::Offset if self.next.is_some() => {
                ("`next` applies only to `cursor` and `link`", "use `while` to say when to stop")
            }
            PageKind::Link if self.param.is_some() || self.start.is_some() => {
                ("link pagination has no `param` or `start`", "each link is a whole URL")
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
