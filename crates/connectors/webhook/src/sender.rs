//! How a request shows who sent it.

use base64::{Engine, prelude::BASE64_STANDARD};
use noetl_connect::{Environment, Pushed, Refusal};
use noetl_core::{Error, Result, Secret};
use noetl_messages::Fields;
use ring::hmac;
use subtle::ConstantTimeEq;

/// Headers that may hold a secret, and so reach no row.
const SECRET_HEADERS: [&str; 3] = ["authorization", "proxy-authorization", "cookie"];

pub(crate) struct Proof {
    /// In lower case.
    header: String,
    secret: Secret,
    /// The header has the body's HMAC-SHA256, and not the secret itself.
    is_signature: bool,
}

impl Proof {
    pub(crate) fn read(environment: &Environment, auth: &str) -> Result<Self> {
        let credential = Fields::read(environment, auth, &["token", "secret", "header"])?;
        let is_signature = credential.get("secret").is_some();
        if is_signature && credential.get("token").is_some() {
            return Err(Error::invalid(format!(
                "credential `{}` has both a `token` and a `secret`",
                credential.name
            )));
        }
        let (secret, header) = match is_signature {
            true => (credential.require("secret")?, Some(credential.require("header")?)),
            false => (credential.require("token")?, credential.get("header")),
        };
        let header =
            header.map_or(SECRET_HEADERS[0].to_owned(), |own| own.expose().to_ascii_lowercase());
        Ok(Self { header, secret, is_signature })
    }

    /// It also takes the secrets out of the request.
    pub(crate) fn check(&self, request: &mut Pushed) -> Result<(), Refusal> {
        let given = request.headers.remove(&self.header).unwrap_or_default();
        request.headers.retain(|name, _| !SECRET_HEADERS.contains(&name.as_str()));
        let secret = self.secret.expose().as_bytes();
        let (is_right, what) = if self.is_signature {
            let text = given.strip_prefix("sha256=").unwrap_or(&given);
            let signature =
                hex::decode(text).or_else(|_| BASE64_STANDARD.decode(text)).unwrap_or_default();
            (
                hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, secret), &request.body, &signature)
                    .is_ok(),
                "signature",
            )
        } else {
            let bearer =
                given.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
            (bearer.map_or(&given[..], |(_, token)| token).as_bytes().ct_eq(secret).into(), "token")
        };
        is_right.then_some(()).ok_or_else(|| {
            Refusal::new(401, format!("the header `{}` has no valid {what}", self.header))
        })
    }
}
