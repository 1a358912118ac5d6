//! Sends requests: paced, signed with a current token, and retried.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use noetl_connect::Environment;
use noetl_core::{Error, Result, Secret};
use noetl_options::Rate;
use parking_lot::Mutex;
use reqwest::StatusCode;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    limits::{self, MAX_WAIT},
    oauth::Tokens,
    options::{HttpRequest, Retry},
    pauses::Pauses,
    refusal,
    request::Request,
    transport::{Response, Transport},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Client {
    step: String,
    transport: Arc<Transport>,
    tokens: Tokens,
    pauses: Pauses,
    retry: Retry,
    rate: Option<Rate>,
    /// When the next request may start.
    next_start: Mutex<Instant>,
    successes: AtomicU64,
}

/// An attempt that failed.
struct Failure {
    error: Error,
    /// How long the server asked it to wait.
    wait: Duration,
    cause: Cause,
}

#[derive(PartialEq)]
enum Cause {
    RateLimit,
    /// The server no longer takes this access token.
    Token(Secret),
    /// The server may have carried it out.
    Lost,
    Other,
}

impl Client {
    pub(crate) fn new(tool: &HttpRequest, environment: &Environment) -> Self {
        let timeout = tool.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let transport = Arc::new(Transport::new(environment.settings.clone(), timeout));
        Self {
            step: environment.step.clone(),
            tokens: Tokens::new(transport.clone(), environment.records.clone()),
            pauses: Pauses::new(environment),
            transport,
            retry: tool.retry,
            rate: tool.rate,
            next_start: Mutex::new(Instant::now()),
            successes: AtomicU64::new(0),
        }
    }

    /// What `accept` makes of a response with a 2xx status. It too may ask for another attempt, by a
    /// transient error. The error is `Unavailable` if every attempt failed in a way that may pass.
    pub(crate) async fn send<T>(
        &self,
        request: &Request,
        accept: impl Fn(Response) -> Result<T> + Sync,
    ) -> Result<T> {
        let (mut backoff, mut attempts, mut refused) = (self.retry.delay, 0, None);
        let (mut is_second_try, mut successes) = (false, self.successes.load(Relaxed));
        loop {
            attempts += 1;
            let Failure { mut error, wait, cause } =
                match self.attempt(request, refused.as_ref(), is_second_try, &accept).await {
                    Ok(accepted) => {
                        self.successes.fetch_add(1, Relaxed);
                        if attempts > 1 {
                            tracing::info!(
                                step = self.step,
                                request = request.label(),
                                attempts,
                                "a retried request succeeded"
                            );
                        }
                        return Ok(accepted);
                    }
                    Err(failure) => failure,
                };
            // A request that only lost its turn to the step's others has not failed.
            let before = std::mem::replace(&mut successes, self.successes.load(Relaxed));
            let lost_its_turn = before != successes;
            is_second_try |= cause == Cause::Lost;
            match cause {
                Cause::Token(token) if refused.is_none() || lost_its_turn => {
                    (refused, attempts) = (Some(token), attempts - 1);
                    continue;
                }
                Cause::RateLimit if lost_its_turn && self.retry.attempts > 1 => attempts -= 1,
                _ => {}
            }
            if error.is_transient() && wait > MAX_WAIT {
                error = error
                    .context(format!("asked to wait {} s, which is over an hour", wait.as_secs()));
            } else if error.is_transient() && attempts < self.retry.attempts {
                let pause = backoff.min(self.retry.max_delay);
                let wait = wait.max(pause.mul_f64(rand::random_range(0.5..=1.0)));
                tracing::info!(step = self.step, request = request.label(), attempts, ?wait, %error, "retrying a request");
                sleep(wait).await;
                backoff = pause * 2;
                continue;
            } else if attempts > 1 {
                error = error.context(format!("gave up after {attempts} attempts"));
            }
            return Err(error.context(request.label()));
        }
    }

    async fn attempt<T>(
        &self,
        request: &Request,
        refused: Option<&Secret>,
        is_second_try: bool,
        accept: impl Fn(Response) -> Result<T>,
    ) -> Result<T, Failure> {
        let failure = |error, cause| Failure { error, wait: Duration::ZERO, cause };
        self.wait_for_turn(request).await;
        let token =
            match request.grant.as_ref().filter(|_| request.is_original_server(&request.url)) {
                Some(grant) => Some(
                    self.tokens
                        .get(grant, refused)
                        .await
                        .map_err(|error| failure(error, Cause::Other))?,
                ),
                None => None,
            };
        let signed = token.as_ref().map(|token| request.with_token(token)).transpose();
        let signed = signed.map_err(|error| failure(error, Cause::Other))?;
        let request = signed.as_ref().unwrap_or(request);
        let mut response =
            self.transport.attempt(request).await.map_err(|error| failure(error, Cause::Lost))?;
        response.is_second_try = is_second_try;
        token.iter().for_each(|token| crate::oauth::conceal(token, &mut response));

        let (status, asked) = (response.status, limits::asked_wait(&response));
        if let Some(wait) = asked.filter(|wait| *wait <= MAX_WAIT) {
            self.pauses.begin(request, wait).await;
        }
        let error = match status.is_success() {
            true => match accept(response) {
                Ok(accepted) => return Ok(accepted),
                Err(error) => Error::new(error.kind(), request.redact(error.message().to_owned())),
            },
            false => refusal::of_status(request, &response),
        };
        let cause = match (status, token) {
            (StatusCode::UNAUTHORIZED, Some(token)) => Cause::Token(token),
            (StatusCode::TOO_MANY_REQUESTS | StatusCode::FORBIDDEN, _) if error.is_transient() => {
                Cause::RateLimit
            }
            (StatusCode::OK, _) if error.is_transient() => Cause::RateLimit,
            _ if status.is_server_error() && status != StatusCode::SERVICE_UNAVAILABLE => {
                Cause::Lost
            }
            _ => Cause::Other,
        };
        Err(Failure { error, wait: asked.unwrap_or_default(), cause })
    }

    async fn wait_for_turn(&self, request: &Request) {
        self.pauses.wait(request).await;
        let Some(rate) = self.rate else { return };
        loop {
            let start = {
                let mut next = self.next_start.lock();
                let start = Instant::now().max(*next);
                *next = start + rate.per / rate.requests;
                start
            };
            sleep_until(start).await;
            // Those that a pause has held up must not all start at its end.
            if !self.pauses.wait(request).await {
                return;
            }
        }
    }
}
