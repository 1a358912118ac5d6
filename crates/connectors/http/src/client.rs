//! Sends requests: paced, timed, retried, and redirected without their credentials.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use noetl_connect::{Environment, guard};
use noetl_core::{Error, ErrorKind, Result, Settings};
use noetl_options::Rate;
use parking_lot::Mutex;
use reqwest::{
    Method, StatusCode,
    dns::{Addrs, Name, Resolve, Resolving},
    header::{CONTENT_TYPE, HeaderMap, LOCATION, RETRY_AFTER},
};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use url::{Host, Url};

use crate::{
    options::{HttpRequest, Retry},
    request::Request,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// Marks an answer that finds fault with what was sent.
const DATA_EXCEPTION: &str = "22000";
const MAX_REDIRECTS: usize = 10;
const MAX_BODY_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub(crate) struct Response {
    /// After any redirects.
    pub url: Url,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub(crate) struct Client {
    step: String,
    settings: Arc<Settings>,
    timeout: Duration,
    retry: Retry,
    rate: Option<Rate>,
    /// When the next request may start.
    next_start: Mutex<Instant>,
    /// For http and for https, so that the first need not load certificates.
    pools: [OnceLock<Result<reqwest::Client>>; 2],
}

/// For callers that will not try again once the retries are used up.
pub(crate) fn permanent(error: Error) -> Error {
    if error.is_transient() { error.with_kind(ErrorKind::Failed) } else { error }
}

impl Client {
    pub(crate) fn new(tool: &HttpRequest, environment: &Environment) -> Self {
        Self {
            step: environment.step.clone(),
            settings: environment.settings.clone(),
            timeout: tool.timeout.unwrap_or(DEFAULT_TIMEOUT),
            retry: tool.retry,
            rate: tool.rate,
            next_start: Mutex::new(Instant::now()),
            pools: Default::default(),
        }
    }

    /// A successful response. The error is `Unavailable` if every attempt failed in a way that may
    /// pass.
    pub(crate) async fn send(&self, request: &Request) -> Result<Response> {
        let mut backoff = self.retry.delay;
        let mut attempts = 0;
        loop {
            attempts += 1;
            self.wait_for_rate().await;
            let attempt = timeout(self.timeout, self.follow(request)).await.unwrap_or_else(|_| {
                Err(unknown_outcome(
                    request,
                    Error::unavailable(format!("timed out after {:?}", self.timeout)),
                ))
            });
            let (mut error, asked) = match attempt {
                Ok(response) if response.status.is_success() => {
                    if attempts > 1 {
                        tracing::info!(
                            step = self.step,
                            request = request.label(),
                            attempts,
                            "a retried request succeeded"
                        );
                    }
                    return Ok(response);
                }
                Ok(response) => (refusal(request, &response), retry_after(&response.headers)),
                Err(error) => (error, Duration::ZERO),
            };
            if error.is_transient() && asked > MAX_RETRY_AFTER {
                error = error
                    .context(format!("asked to wait {} s, which is over an hour", asked.as_secs()));
            } else if error.is_transient() && attempts < self.retry.attempts {
                let pause = backoff.min(self.retry.max_delay);
                let wait = asked.max(pause.mul_f64(rand::random_range(0.5..=1.0)));
                tracing::info!(step = self.step, request = request.label(), attempts, ?wait, %error, "retrying a request");
                sleep(wait).await;
                backoff = pause * 2;
                continue;
            } else if attempts > 1 {
                error = error.context(format!("gave up after {attempts} attempts"));
            }
            if error.is_transient() && asked <= MAX_RETRY_AFTER {
                // The engine retries a sink, and that request must wait for `Retry-After` too.
                let mut next = self.next_start.lock();
                *next = (Instant::now() + asked).max(*next);
            }
            return Err(error.context(request.label()));
        }
    }

    async fn wait_for_rate(&self) {
        let now = Instant::now();
        let start = {
            let mut next = self.next_start.lock();
            let start = now.max(*next);
            *next = start + self.rate.map_or(Duration::ZERO, |rate| rate.per / rate.requests);
            start
        };
        if start > now {
            sleep_until(start).await;
        }
    }

    async fn follow(&self, request: &Request) -> Result<Response> {
        let (mut url, mut method, mut body) =
            (request.url.clone(), request.method.clone(), request.body.clone());
        for _ in 0..=MAX_REDIRECTS {
            let mut outgoing = self.pool(&url)?.request(method.clone(), url.clone());
            if request.is_original_server(&url) {
                outgoing = outgoing.headers(request.headers.clone());
            } else if let Some(content_type) = request.headers.get(CONTENT_TYPE) {
                outgoing = outgoing.header(CONTENT_TYPE, content_type);
            }
            if let Some(body) = &body {
                outgoing = outgoing.body(body.clone());
            }
            let incoming = outgoing.send().await.map_err(|error| transport(request, error))?;
            let response = receive(request, incoming).await?;
            let location = response.headers.get(LOCATION).and_then(|value| value.to_str().ok());
            let next = location.and_then(|location| url.join(location).ok());
            match (response.status.as_u16(), next) {
                (303, Some(next)) => (url, method, body) = (next, Method::GET, None),
                (307 | 308, Some(next)) => url = next,
                // Browsers turn a POST into a GET here, which would drop its rows.
                (301 | 302, Some(next)) if method == Method::GET => url = next,
                _ => return Ok(response),
            }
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
    while let Some(part) = incoming.chunk().await.map_err(|error| transport(request, error))? {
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
    })
}

fn transport(request: &Request, error: reqwest::Error) -> Error {
    let error = error.without_url();
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
    if let Some(ours) = causes.find_map(|cause| cause.downcast_ref::<Error>()) {
        return ours.clone();
    }
    let failure = Error::with_causes(ErrorKind::Unavailable, &error);
    if error.is_connect() { failure } else { unknown_outcome(request, failure) }
}

fn unknown_outcome(request: &Request, error: Error) -> Error {
    if request.repeatable { error } else { permanent(error) }
}

fn refusal(request: &Request, response: &Response) -> Error {
    let text = request.redact(String::from_utf8_lossy(&response.body).into_owned());
    let words = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars()));
    let excerpt: String = words.filter(|c| !c.is_control()).take(300).collect();
    let colon = if excerpt.is_empty() { "" } else { ":" };
    let message = format!("the server answered {}{colon}{excerpt}", response.status);
    match response.status.as_u16() {
        408 | 425 | 429 | 503 => Error::unavailable(message),
        500 | 502 | 504 | 506.. => unknown_outcome(request, Error::unavailable(message)),
        401 => Error::denied(message),
        400 | 409 | 413 | 422 => Error::failed(message).with_sqlstate(DATA_EXCEPTION),
        _ => Error::failed(message),
    }
}

/// The wait that `Retry-After` asks for, as seconds or as a date.
fn retry_after(headers: &HeaderMap) -> Duration {
    let text = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let seconds = text.trim().parse().ok().and_then(|s| Duration::try_from_secs_f64(s).ok());
    let date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    seconds.or_else(date).unwrap_or_default()
}
