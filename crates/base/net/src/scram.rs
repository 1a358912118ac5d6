//! The server's side of SCRAM-SHA-256 (RFC 7677). Libraries want the salted password, which is as
//! good as the password to whoever reads it. This needs only the verifier that PostgreSQL stores.

use std::{fmt, num::NonZeroU32};

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

pub const MECHANISM: &str = "SCRAM-SHA-256";
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();
/// Each HTTP request of a role is checked with this many at most.
const MAX_ITERATIONS: u32 = 100_000;

#[derive(Clone)]
pub struct Verifier {
    iterations: NonZeroU32,
    salt: Vec<u8>,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

fn sign(key: &[u8], message: &str) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message.as_bytes()).as_ref().to_vec()
}

fn hash(bytes: &[u8]) -> Vec<u8> {
    digest::digest(&digest::SHA256, bytes).as_ref().to_vec()
}

impl Verifier {
    pub fn new(password: &str) -> Self {
        Self::salted(password, rand::random::<[u8; 16]>().to_vec(), ITERATIONS)
    }

    fn salted(password: &str, salt: Vec<u8>, iterations: NonZeroU32) -> Self {
        let (password, mut salted) =
            (stringprep::saslprep(password).unwrap_or(password.into()), [0; 32]);
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            iterations,
            &salt,
            password.as_bytes(),
            &mut salted,
        );
        Self {
            iterations,
            salt,
            stored_key: hash(&sign(&salted, "Client Key")),
            server_key: sign(&salted, "Server Key"),
        }
    }

    /// Reads what `to_string` writes.
    pub fn parse(text: &str) -> Option<Self> {
        let parts: Vec<_> = text.strip_prefix(MECHANISM)?.split(['$', ':']).collect();
        let ["", iterations, salt, stored_key, server_key] = parts[..] else { return None };
        let iterations =
            iterations.parse().ok().filter(|count: &NonZeroU32| count.get() <= MAX_ITERATIONS)?;
        let [salt, stored_key, server_key] =
            [salt, stored_key, server_key].map(|part| BASE64.decode(part).ok());
        Some(Self { iterations, salt: salt?, stored_key: stored_key?, server_key: server_key? })
    }

    pub fn accepts(&self, password: &str) -> bool {
        Self::salted(password, self.salt.clone(), self.iterations)
            .stored_key
            .ct_eq(&self.stored_key)
            .into()
    }

    /// Answers the client's first message.
    pub fn challenge(self, first: &str) -> Option<Challenge> {
        let header = ["n,,", "y,,"].into_iter().find(|header| first.starts_with(header))?;
        let bare = &first[header.len()..];
        let nonce = bare.split(',').find_map(|part| part.strip_prefix("r="))?;
        let nonce = format!("{nonce}{}", BASE64.encode(rand::random::<[u8; 18]>()));
        let message = format!("r={nonce},s={},i={}", BASE64.encode(&self.salt), self.iterations);
        let expected = format!("c={},r={nonce}", BASE64.encode(header));
        Some(Challenge {
            signed: format!("{bare},{message},{expected}"),
            expected,
            message,
            verifier: self,
        })
    }
}

impl fmt::Display for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [salt, stored_key, server_key] =
            [&self.salt, &self.stored_key, &self.server_key].map(|part| BASE64.encode(part));
        write!(f, "{MECHANISM}${}:{salt}${stored_key}:{server_key}", self.iterations)
    }
}

pub struct Challenge {
    /// For the client.
    pub message: String,
    /// Its last message, less the proof.
    expected: String,
    signed: String,
    verifier: Verifier,
}

impl Challenge {
    /// The server's last message, if the client's proves that it knows the password.
    pub fn finish(self, last: &str) -> Option<String> {
        let proof = BASE64.decode(last.strip_prefix(&self.expected)?.strip_prefix(",p=")?).ok()?;
        let Verifier { stored_key, server_key, .. } = &self.verifier;
        let client_key: Vec<u8> =
            sign(stored_key, &self.signed).iter().zip(proof).map(|(a, b)| a ^ b).collect();
        bool::from(hash(&client_key).ct_eq(stored_key))
            .then(|| format!("v={}", BASE64.encode(sign(server_key, &self.signed))))
    }
}
