//! One attempt at a request: timed, and redirected without its credentials.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use noetl_connect::guard;
use noetl_core::{Error, ErrorKind, Result, Settings};
use reqwest::{
    Method, StatusCode,
    dns::{Addrs, Name, Resolve, Resolving},
    header::{CONTENT_TYPE, HeaderMap, LOCATION},
};
use tokio::time::timeout;
use url::{Host, Url};

use crate::request::{IDEMPOTENCY_KEY, Request};

const MAX_REDIRECTS: usize = 10;
const MAX_BODY_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub(crate) struct Response {
    /// After any redirects.
    pub url: Url,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The status of the last redirect, if there was one.
    pub redirect: Option<StatusCode>,
    /// The server may have carried out an earlier attempt, whose answer was lost.
    pub is_second_try: bool,
}

impl Response {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().map(str::trim)
    }
}

/// For callers that will not try again once the retries are used up.
pub(crate) fn permanent(error: Error) -> Error {
    if error.is_transient() { error.with_kind(ErrorKind::Failed) } else { error }
}

pub(crate) struct Transport {
    settings: Arc<Settings>,
    pub timeout: Duration,
    /// For http and for https, so that the first need not load certificates.
    pools: [OnceLock<Result<reqwest::Client>>; 2],
}

impl Transport {
    pub(crate) fn new(settings: Arc<Settings>, timeout: Duration) -> Self {
        Self { settings, timeout, pools: Default::default() }
    }

    /// A response with any status.
    pub(crate) async fn attempt(&self, request: &Request) -> Result<Response> {
        timeout(self.timeout, self.follow(request)).await.unwrap_or_else(|_| {
            let error = Error::unavailable(format!("timed out after {:?}", self.timeout));
            Err(unknown_outcome(request, error))
        })
    }

    async fn follow(&self, request: &Request) -> Result<Response> {
        let (mut url, mut method, mut body) =
            (request.url.clone(), request.method.clone(), request.body.clone());
        let mut redirect = None;
        for _ in 0..=MAX_REDIRECTS {
            let is_own = request.is_original_server(&url);
            let mut outgoing = self.pool(&url)?.request(method.clone(), url.clone());
            for (name, value) in &request.headers {
                if is_own || name == CONTENT_TYPE || name == IDEMPOTENCY_KEY {
                    outgoing = outgoing.header(name, value);
                }
            }
            if let Some(body) = &body {
                outgoing = outgoing.body(body.clone());
            }
            let incoming = outgoing.send().await.map_err(|error| failure(request, error))?;
            let response = Response { redirect, ..receive(request, incoming).await? };
            let location = response.header(LOCATION.as_str()).filter(|_| !request.has_secret_body);
            match (response.status.as_u16(), location.and_then(|location| url.join(location).ok()))
            {
                (303, Some(next)) => (url, method, body) = (next, Method::GET, None),
                (307 | 308, Some(next)) => url = next,
                // Browsers turn a POST into a GET here, which would drop its rows.
                (301 | 302, Some(next)) if method == Method::GET => url = next,
                _ => return Ok(response),
            }
            redirect = Some(response.status);
        }
        Err(Error::failed(format!("redirected more than {MAX_REDIRECTS} times")))
    }

    /// The connections for a URL that may be reached.
    fn pool(&self, url: &Url) -> Result<&reqwest::Client> {
        match (url.scheme(), url.host()) {
            ("http" | "https", Some(Host::Domain(_))) => {}
            ("http" | "https", Some(Host::Ipv4(ip))) => {
                guard::check_address(&self.settings, ip.into())?
            }
            ("http" | "https", Some(Host::Ipv6(ip))) => {
                guard::check_address(&self.settings, ip.into())?
            }
            (other, _) => return Err(Error::failed(format!("`{other}:` is not an HTTP URL"))),
        }
        let secure = url.scheme() == "https";
        let pool = self.pools[usize::from(secure)].get_or_init(|| {
            reqwest::Client::builder()
                .user_agent(concat!("noetl/", env!("CARGO_PKG_VERSION")))
                .redirect(reqwest::redirect::Policy::none())
                .tls_built_in_root_certs(secure)
                .dns_resolver(Arc::new(GuardedResolver(self.settings.clone())))
                .build()
                .map_err(|error| Error::with_causes(ErrorKind::Failed, &error))
        });
        pool.as_ref().map_err(Error::clone)
    }
}

struct GuardedResolver(Arc<Settings>);

impl Resolve for GuardedResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let settings = self.0.clone();
        Box::pin(async move {
            Ok(Box::new(guard::resolve(&settings, name.as_str(), 0).await?.into_iter()) as Addrs)
        })
    }
}

async fn receive(request: &Request, mut incoming: reqwest::Response) -> Result<Response> {
    let mut body = Vec::new();
    while let Some(part) = incoming.chunk().await.map_err(|error| failure(request, error))? {
        if body.len() + part.len() > MAX_BODY_BYTES {
            return Err(Error::exhausted(
                "the response is over the limit of 32 MB; ask for smaller pages",
            ));
        }
        body.extend_from_slice(&part);
    }
    let headers = std::mem::take(incoming.headers_mut());
    Ok(Response {
        url: incoming.url().clone(),
        status: incoming.status(),
        headers,
        body: body.into(),
        redirect: None,
        is_second_try: false,
    })
}

fn failure(request: &Request, error: reqwest::Error) -> Error {
    let error = error.without_url();
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
    if let Some(ours) = causes.find_map(|cause| cause.downcast_ref::<Error>()) {
        return ours.clone();
    }
    let failure = Error::with_causes(ErrorKind::Unavailable, &error);
    if error.is_connect() { failure } else { unknown_outcome(request, failure) }
}

pub(crate) fn unknown_outcome(request: &Request, error: Error) -> Error {
    if request.repeatable { error } else { permanent(error) }
}
