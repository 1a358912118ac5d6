//! Where a grant's tokens are kept for all workers. The record is sealed with a key that comes from the
//! credential's own secret, so it tells nothing to anyone who lacks that.

use std::sync::Arc;

use noetl_connect::Records;
use noetl_core::{Error, Result};
use ring::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hmac,
};
use serde::{Deserialize, Serialize};

use super::Grant;

/// A record is this byte, a nonce, and the sealed JSON of a [`Stored`].
const VERSION: u8 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Stored {
    pub access: Option<Access>,
    /// The latest that the server gave, in place of the credential's.
    pub refresh_token: Option<String>,
    /// Until then, one worker is asking for a token and the others wait.
    pub renewing_until_micros: i64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Access {
    pub token: String,
    pub renew_at_micros: Option<i64>,
    /// What it was asked for with, such as its scope.
    pub parameters: Vec<(String, String)>,
}

pub(super) struct Vault {
    records: Arc<dyn Records>,
    pub name: String,
    key: LessSafeKey,
}

impl Vault {
    /// A rotated refresh token stays with the one that it came from, also under a new client secret.
    pub(super) fn of(grant: &Grant, records: Arc<dyn Records>) -> Result<Self> {
        let secret = grant.refresh_token.as_ref().or(grant.client_secret.as_ref());
        let master =
            hmac::Key::new(hmac::HMAC_SHA256, secret.map_or("", |own| own.expose()).as_bytes());
        let scope = grant.refresh_token.is_none().then_some(&grant.parameters);
        let derive = |purpose: &str| {
            let context =
                serde_json::json!([purpose, grant.token_url.as_str(), grant.client_id, scope]);
            hmac::sign(&master, context.to_string().as_bytes())
        };
        let key =
            UnboundKey::new(&CHACHA20_POLY1305, derive("key").as_ref()).map_err(Error::internal)?;
        Ok(Self {
            records,
            name: format!("oauth2/{}", hex::encode(derive("name"))),
            key: LessSafeKey::new(key),
        })
    }

    /// With its revision.
    pub(super) async fn load(&self) -> Result<(Stored, u64)> {
        let record = self.records.get(&self.name).await?;
        let open = || {
            let (nonce, sealed) =
                record.value.strip_prefix(&[VERSION])?.split_first_chunk::<NONCE_LEN>()?;
            let (nonce, mut sealed) = (Nonce::assume_unique_for_key(*nonce), sealed.to_vec());
            serde_json::from_slice(self.key.open_in_place(nonce, Aad::empty(), &mut sealed).ok()?)
                .ok()
        };
        let stored = if record.revision == 0 { Some(Stored::default()) } else { open() };
        let stored = stored.ok_or_else(|| {
            Error::corrupt("its stored tokens are damaged, or of an unknown version")
        })?;
        Ok((stored, record.revision))
    }

    /// The new revision, or `None` if another worker has changed the record.
    pub(super) async fn save(&self, stored: &Stored, revision: u64) -> Result<Option<u64>> {
        let (nonce, mut sealed) =
            (rand::random(), serde_json::to_vec(stored).map_err(Error::internal)?);
        let sealing = self.key.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::empty(),
            &mut sealed,
        );
        sealing.map_err(Error::internal)?;
        self.records
            .swap(&self.name, revision, Some([&[VERSION][..], &nonce, &sealed].concat().into()))
            .await
    }
}
