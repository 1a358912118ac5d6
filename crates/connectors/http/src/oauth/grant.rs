//! An OAuth2 credential, and the request that trades it for an access token.
//!
//! The `oauth2` crate refuses answers that real servers give, such as one with no `token_type` or with
//! `expires_in` as text.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use noetl_core::{Error, Result, Secret};
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use serde_json::Value;
use url::{Url, form_urlencoded};

use crate::{
    refusal,
    request::{Request, text},
    transport::Transport,
};

const FIELDS: [&str; 7] =
    ["token_url", "client_id", "client_secret", "refresh_token", "scope", "audience", "resource"];
/// Those that are sent as they are.
const PARAMETERS: [&str; 3] = ["scope", "audience", "resource"];

pub(crate) struct Grant {
    /// The credential's.
    pub name: String,
    pub token_url: Url,
    pub client_id: String,
    pub client_secret: Option<Secret>,
    pub refresh_token: Option<Secret>,
    pub parameters: Vec<(String, String)>,
}

pub(super) struct Issued {
    pub access_token: String,
    pub lifetime: Option<Duration>,
    pub refresh_token: Option<String>,
}

fn encoded(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

impl Grant {
    pub(crate) fn read(name: &str, fields: &Value) -> Result<Self> {
        let mut keys = fields.as_object().into_iter().flat_map(|own| own.keys());
        if keys.any(|key| !FIELDS.contains(&key.as_str())) {
            return Err(Error::failed(format!("`oauth2` takes only `{}`", FIELDS.join("`, `"))));
        }
        let field = |name: &str| match fields.get(name)? {
            Value::Array(items) => {
                Some(items.iter().filter_map(text).collect::<Vec<_>>().join(" "))
            }
            other => text(other).filter(|own| !own.is_empty()),
        };
        let [client_secret, refresh_token] =
            ["client_secret", "refresh_token"].map(|name| field(name).map(Secret::new));
        let token_url = field("token_url").and_then(|url| Url::parse(&url).ok());
        let has_secret = client_secret.is_some() || refresh_token.is_some();
        let Some((token_url, client_id)) = token_url.zip(field("client_id")).filter(|_| has_secret)
        else {
            return Err(Error::failed(
                "`oauth2` needs a `token_url`, a `client_id`, and a `client_secret` or a `refresh_token`",
            ));
        };
        let parameters =
            PARAMETERS.iter().filter_map(|name| Some(((*name).to_owned(), field(name)?))).collect();
        Ok(Self {
            name: name.to_owned(),
            token_url,
            client_id,
            client_secret,
            refresh_token,
            parameters,
        })
    }

    /// `rotated` takes the place of the credential's own refresh token.
    pub(super) async fn redeem(
        &self,
        transport: &Transport,
        rotated: Option<&str>,
    ) -> Result<Issued> {
        let refresh_token = rotated.or(self.refresh_token.as_ref().map(Secret::expose));
        let is_refused = |status: u16| matches!(status, 400 | 401 | 403);
        // Every server should take the client's secret in a header, and many take it only in the form.
        let mut request = self.request(refresh_token, self.client_secret.is_some())?;
        let mut response = transport.attempt(&request).await?;
        let is_spent = |body: &[u8]| memchr::memmem::find(body, b"invalid_grant").is_some();
        if self.client_secret.is_some()
            && is_refused(response.status.as_u16())
            && !is_spent(&response.body)
        {
            request = self.request(refresh_token, false)?;
            response = transport.attempt(&request).await?;
        }
        if !response.status.is_success() {
            let error = refusal::of_status(&request, &response);
            let hint = if refresh_token.is_some() && is_spent(&response.body) {
                "; give the credential a new `refresh_token`"
            } else {
                ""
            };
            let message = format!("{}{hint}", error.message());
            return Err(if error.is_transient() { error } else { Error::denied(message) });
        }
        // No part of a success is quoted, since any may be a token.
        let answer: Value = serde_json::from_slice(&response.body).unwrap_or_default();
        let field = |name: &str| answer.get(name).and_then(text).filter(|own| !own.is_empty());
        let access_token = field("access_token").ok_or_else(|| {
            let code = field("error")
                .map_or(String::new(), |code| format!(", but the error {}", request.redact(code)));
            Error::denied(format!("the answer has no `access_token`{code}"))
        })?;
        let lifetime =
            field("expires_in").and_then(|own| Duration::try_from_secs_f64(own.parse().ok()?).ok());
        Ok(Issued { access_token, lifetime, refresh_token: field("refresh_token") })
    }

    fn request(&self, refresh_token: Option<&str>, uses_header: bool) -> Result<Request> {
        let mut request = Request::secret_post(self.token_url.clone());
        let mut form = form_urlencoded::Serializer::new(String::new());
        match refresh_token {
            Some(token) => {
                form.append_pair("grant_type", "refresh_token").append_pair("refresh_token", token)
            }
            None => form.append_pair("grant_type", "client_credentials"),
        };
        form.extend_pairs(&self.parameters);
        let secret = self.client_secret.as_ref().map(Secret::expose);
        if uses_header {
            let pair = BASE64_STANDARD.encode(format!(
                "{}:{}",
                encoded(&self.client_id),
                encoded(secret.unwrap_or_default())
            ));
            request.set_header(AUTHORIZATION.as_str(), &format!("Basic {pair}"))?;
            request.secrets.push(Secret::new(pair));
        } else {
            form.append_pair("client_id", &self.client_id)
                .extend_pairs(secret.map(|own| ("client_secret", own)));
        }
        for secret in secret.into_iter().chain(refresh_token) {
            request.secrets.extend([Secret::new(secret), Secret::new(encoded(secret))]);
        }
        request.set_header(CONTENT_TYPE.as_str(), "application/x-www-form-urlencoded")?;
        request.set_header(ACCEPT.as_str(), "application/json")?;
        request.body = Some(form.finish().into());
        Ok(request)
    }
}
