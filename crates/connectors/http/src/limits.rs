//! How APIs say that a client must wait.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use reqwest::StatusCode;

use crate::transport::Response;

pub(crate) const MAX_WAIT: Duration = Duration::from_secs(3600);
/// GitHub's and most others', X's, and that of the IETF's earlier drafts.
const FAMILIES: [&str; 3] = ["x-ratelimit", "x-rate-limit", "ratelimit"];
/// As they stand in errors, in lower case and with nothing between their words.
const WORDS: [&str; 4] = ["ratelimit", "throttl", "toomanyrequests", "requestlimitexceeded"];

/// How long until the server takes another request. A success may say that it used a quota up.
pub(crate) fn asked_wait(response: &Response) -> Option<Duration> {
    let millis = || seconds(response.header("retry-after-ms")?).map(|wait| wait / 1000);
    let stated = || millis().or_else(|| until(response.header("retry-after")?, response));
    let is_final = response.status.is_success() && response.status != StatusCode::ACCEPTED;
    let is_limited = response.status == StatusCode::TOO_MANY_REQUESTS || is_used_up(response);
    let reset = || {
        let text = ["reset-after", "reset", "t"].iter().find_map(|name| field(response, name))?;
        until(text, response)
    };
    stated().filter(|_| !is_final).or_else(|| reset().filter(|_| is_limited))
}

pub(crate) fn is_used_up(response: &Response) -> bool {
    let remaining = ["remaining", "r"].iter().find_map(|name| field(response, name));
    remaining.is_some_and(|text| text.parse() == Ok(0.0))
}

/// Whether an error's own text says that it is of a rate limit.
pub(crate) fn is_named_in(error: &str) -> bool {
    let letters: String = error.chars().filter(char::is_ascii_alphabetic).collect();
    WORDS.iter().any(|word| letters.to_ascii_lowercase().contains(word))
}

/// From a header of its own, or from `RateLimit: "default";r=0;t=30`.
fn field<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    let own = FAMILIES.iter().find_map(|family| response.header(&format!("{family}-{name}")));
    own.or_else(|| {
        let mut pairs = response
            .header("ratelimit")?
            .split([',', ';'])
            .filter_map(|own| own.trim().split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1)
    })
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse().ok()?).ok()
}

/// For a length of time, or a moment by the server's own clock.
fn until(text: &str, response: &Response) -> Option<Duration> {
    // No wait is as long as the 31 years to September 2001, in seconds or in milliseconds.
    const EARLIEST: u64 = 1_000_000_000;
    let moment = match seconds(text).or_else(|| humantime::parse_duration(text).ok()) {
        Some(wait) if wait.as_secs() < EARLIEST => return Some(wait),
        Some(since) if since.as_secs() < 1000 * EARLIEST => UNIX_EPOCH.checked_add(since)?,
        Some(millis) => UNIX_EPOCH.checked_add(millis / 1000)?,
        None => httpdate::parse_http_date(text)
            .ok()
            .or_else(|| humantime::parse_rfc3339_weak(text).ok())?,
    };
    let now = response.header("date").and_then(|date| httpdate::parse_http_date(date).ok());
    moment.duration_since(now.unwrap_or_else(SystemTime::now)).ok()
}
