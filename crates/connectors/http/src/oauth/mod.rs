//! OAuth2 access tokens. All workers share them, and one at a time renews, because a server that
//! rotates refresh tokens takes each only once.

mod grant;
mod vault;

use std::{sync::Arc, time::Duration};

use memchr::memmem;
use noetl_connect::Records;
use noetl_core::{Context, Result, Secret, now_micros};
use reqwest::header::HeaderValue;
use tokio::{sync::Mutex, time::sleep};

pub(crate) use self::grant::Grant;
use self::vault::{Access, Stored, Vault};
use crate::transport::{Response, Transport};

/// Stands for the access token where a server echoes it, such as in a link to the next page.
pub(crate) const PLACEHOLDER: &str = "NOETL_ACCESS_TOKEN";
/// A shorter token could be part of ordinary data.
const LEAST_CONCEALED_BYTES: usize = 16;
/// A token is renewed this long before it expires, or at four fifths of its life if that is later.
const MARGIN: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);

pub(crate) struct Tokens {
    transport: Arc<Transport>,
    records: Arc<dyn Records>,
    /// With the name of its record.
    current: Mutex<Option<(String, Access)>>,
}

impl Access {
    fn serves(&self, grant: &Grant, refused: Option<&Secret>) -> bool {
        self.renew_at_micros.is_none_or(|at| now_micros() < at)
            && self.parameters == grant.parameters
            && refused.is_none_or(|own| own.expose() != self.token)
    }
}

impl Tokens {
    pub(crate) fn new(transport: Arc<Transport>, records: Arc<dyn Records>) -> Self {
        Self { transport, records, current: Mutex::default() }
    }

    /// A token that is not about to expire, and is not the `refused` one.
    pub(crate) async fn get(&self, grant: &Arc<Grant>, refused: Option<&Secret>) -> Result<Secret> {
        let vault = Vault::of(grant, self.records.clone())?;
        let mut current = self.current.lock().await;
        if let Some((_, access)) =
            current.as_ref().filter(|own| own.0 == vault.name && own.1.serves(grant, refused))
        {
            return Ok(Secret::new(&access.token));
        }
        let (name, own, transport, refused) =
            (vault.name.clone(), grant.clone(), self.transport.clone(), refused.cloned());
        // A task goes on if the read is cancelled, so that a rotated token is still saved.
        let renewal =
            tokio::spawn(async move { obtain(&own, &vault, &transport, refused.as_ref()).await });
        let place = || format!("credential `{}`: asking for a token", grant.name);
        let access = renewal.await?.with_context(place)?;
        Ok(Secret::new(&current.insert((name, access)).1.token))
    }
}

fn micros_after(start: i64, wait: Duration) -> i64 {
    start.saturating_add(wait.as_micros().try_into().unwrap_or(i64::MAX))
}

async fn obtain(
    grant: &Grant,
    vault: &Vault,
    transport: &Transport,
    refused: Option<&Secret>,
) -> Result<Access> {
    let (mut stored, revision) = loop {
        let (stored, revision) = vault.load().await?;
        if let Some(access) = stored.access.as_ref().filter(|own| own.serves(grant, refused)) {
            return Ok(access.clone());
        }
        if stored.renewing_until_micros < now_micros() {
            // There may be two requests.
            let renewing_until_micros =
                micros_after(now_micros(), 2 * transport.timeout + 20 * POLL);
            if let Some(revision) =
                vault.save(&Stored { renewing_until_micros, ..stored.clone() }, revision).await?
            {
                break (Stored { renewing_until_micros: 0, ..stored }, revision);
            }
        }
        sleep(POLL).await;
    };
    let asked_at = now_micros();
    let outcome = grant.redeem(transport, stored.refresh_token.as_deref()).await.map(|issued| {
        let renew_at_micros =
            issued.lifetime.map(|life| micros_after(asked_at, life - MARGIN.min(life / 5)));
        let rotated = issued.refresh_token.filter(|_| grant.refresh_token.is_some());
        stored.refresh_token = rotated.or(stored.refresh_token.take());
        let access = Access {
            token: issued.access_token,
            renew_at_micros,
            parameters: grant.parameters.clone(),
        };
        stored.access.insert(access).clone()
    });
    let mut saved = vault.save(&stored, revision).await;
    // This may be the only copy of a refresh token, so it outranks a worker that lost patience.
    while outcome.is_ok()
        && saved.as_ref().map_or_else(|error| error.is_transient(), Option::is_none)
    {
        sleep(POLL).await;
        saved = async { vault.save(&stored, vault.load().await?.1).await }.await;
    }
    outcome.and_then(|access| saved.map(|_| access))
}

/// Keeps a token that the server echoes out of rows, recordings and offsets.
pub(crate) fn conceal(token: &Secret, response: &mut Response) {
    let token = token.expose().as_bytes();
    let without = |bytes: &[u8]| {
        let mut starts = memmem::find_iter(bytes, token).peekable();
        starts.peek().filter(|_| token.len() >= LEAST_CONCEALED_BYTES)?;
        let (mut out, mut copied) = (Vec::new(), 0);
        for start in starts {
            out.extend(bytes[copied..start].iter().chain(PLACEHOLDER.as_bytes()));
            copied = start + token.len();
        }
        Some([&out, &bytes[copied..]].concat())
    };
    if let Some(body) = without(&response.body) {
        response.body = body.into();
    }
    for value in response.headers.values_mut() {
        if let Some(clean) =
            without(value.as_bytes()).and_then(|own| HeaderValue::from_bytes(&own).ok())
        {
            *value = clean;
        }
    }
}
