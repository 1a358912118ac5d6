//! Clients for S3 and GCS buckets.
//!
//! With no credentials, the library asks the cloud's instance metadata service for some. That is
//! right only for the provider's own endpoint, so a custom endpoint or a named credential never
//! falls back to it.

use std::{sync::Arc, time::Duration};

use async_stream::try_stream;
use futures::stream::BoxStream;
use http::{HeaderMap, HeaderValue, header::ACCEPT_ENCODING};
use noetl_core::{Credential, Error, Result, Settings};
use object_store::{
    BackoffConfig, ClientConfigKey, ObjectMeta, ObjectStore, RetryConfig, StaticCredentialProvider,
    aws::{AmazonS3Builder, AmazonS3ConfigKey as S3Key, AwsCredential},
    gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey as GcsKey},
    list::{PaginatedListOptions, PaginatedListStore},
    path::Path,
    prefix::PrefixStore,
};
use url::Url;

use crate::resend::ResendingConnector;

/// A bucket, or the part of one under a folder.
#[derive(Clone)]
pub struct Bucket {
    pub store: Arc<dyn ObjectStore>,
    whole: Arc<dyn PaginatedListStore>,
    folder: Path,
}

impl Bucket {
    fn new(store: impl ObjectStore + PaginatedListStore, folder: Path) -> Self {
        let whole = Arc::new(store);
        let store: Arc<dyn ObjectStore> = match folder.as_ref().is_empty() {
            true => whole.clone(),
            false => Arc::new(PrefixStore::new(whole.clone(), folder.clone())),
        };
        Self { store, whole, folder }
    }

    /// The objects whose names start with this text. The store's own listing takes only a folder, which
    /// may be far larger, and more than a policy allows.
    pub fn list(&self, start: &str) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
        let Self { whole, folder, .. } = self.clone();
        let prefix = format!("{folder}/{start}").trim_start_matches('/').to_owned();
        Box::pin(try_stream! {
            let mut options = Some(PaginatedListOptions::default());
            while let Some(next) = options {
                let page = whole.list_paginated(Some(prefix.as_str()).filter(|own| !own.is_empty()), next).await?;
                for object in page.result.objects {
                    let location = object.location.prefix_match(&folder).into_iter().flatten().collect();
                    yield ObjectMeta { location, ..object };
                }
                options = page.page_token.map(|token| PaginatedListOptions { page_token: Some(token), ..Default::default() });
            }
        })
    }
}

/// An S3 bucket, as `name` or `name/prefix`. A credential has the fields `access_key_id` and
/// `secret_access_key`, and may have `session_token`, `region` and `endpoint`. Without one, the
/// `AWS_*` variables apply.
pub fn s3(settings: &Settings, bucket: &str, credential: Option<&Credential>) -> Result<Bucket> {
    let (name, prefix) = split(bucket)?;
    let mut builder = match credential {
        None => AmazonS3Builder::from_env(),
        Some(_) => {
            let key = field(credential, &["access_key_id", "aws_access_key_id"]);
            let secret = field(credential, &["secret_access_key", "aws_secret_access_key"]);
            let (key, secret) = key.zip(secret).ok_or_else(|| {
                Error::failed(
                    "an S3 credential is a JSON object with `access_key_id` and \
                     `secret_access_key`",
                )
            })?;
            AmazonS3Builder::new().with_access_key_id(key).with_secret_access_key(secret)
        }
    };
    if let Some(token) = field(credential, &["session_token", "aws_session_token"]) {
        builder = builder.with_token(token);
    }
    if let Some(region) = field(credential, &["region"]).or_else(|| non_empty(&settings.s3_region))
    {
        builder = builder.with_region(region);
    }
    let endpoint = endpoint(credential, &settings.s3_endpoint)
        .or_else(|| builder.get_config_value(&S3Key::S3Endpoint))
        .or_else(|| builder.get_config_value(&S3Key::Endpoint));
    if let Some(endpoint) = endpoint {
        let endpoint = checked_endpoint(&endpoint, credential)?;
        builder = builder.with_config(S3Key::S3Endpoint, endpoint).with_allow_http(true);
        let has = |key| builder.get_config_value(&key).is_some();
        let has_role = has(S3Key::WebIdentityTokenFile) && has(S3Key::RoleArn);
        if !has(S3Key::AccessKeyId) && !has_role {
            let anonymous =
                AwsCredential { key_id: String::new(), secret_key: String::new(), token: None };
            builder = builder
                .with_credentials(Arc::new(StaticCredentialProvider::new(anonymous)))
                .with_skip_signature(true);
        }
    }
    let store = builder
        .with_bucket_name(name)
        .with_retry(retry())
        .with_http_connector(ResendingConnector(HeaderMap::new()))
        .build()
        .map_err(|error| Error::failed(format!("S3 bucket `{name}`: {error}")))?;
    Ok(Bucket::new(store, prefix))
}

/// A GCS bucket, as `name` or `name/prefix`. A credential is a service account's JSON key, or an
/// access token. Without one, the `GOOGLE_*` variables apply.
pub fn gcs(settings: &Settings, bucket: &str, credential: Option<&Credential>) -> Result<Bucket> {
    let (name, prefix) = split(bucket)?;
    let bearer = |builder: GoogleCloudStorageBuilder, bearer: String| {
        builder.with_credentials(Arc::new(StaticCredentialProvider::new(GcpCredential { bearer })))
    };
    let blank = GoogleCloudStorageBuilder::new();
    let mut builder = match (credential, field(credential, &["token", "access_token"])) {
        (None, _) => GoogleCloudStorageBuilder::from_env(),
        (Some(Credential::Text(token)), _) => bearer(blank, token.expose().to_owned()),
        (Some(_), Some(token)) => bearer(blank, token),
        (Some(Credential::Fields(key)), None) => {
            blank.with_service_account_key(serde_json::Value::Object(key.clone()).to_string())
        }
    };
    let endpoint = endpoint(credential, &settings.gcs_endpoint)
        .or_else(|| builder.get_config_value(&GcsKey::BaseUrl));
    if let Some(endpoint) = endpoint {
        let has_key = [GcsKey::ServiceAccount, GcsKey::ServiceAccountKey]
            .iter()
            .any(|key| builder.get_config_value(key).is_some());
        if credential.is_none() && !has_key {
            builder = bearer(builder, String::new());
        }
        builder = builder
            .with_base_url(&checked_endpoint(&endpoint, credential)?)
            .with_config(GcsKey::Client(ClientConfigKey::AllowHttp), "true");
    }
    let store = builder
        .with_bucket_name(name)
        .with_retry(retry())
        // Otherwise GCS unzips an object stored with this encoding, and gives no length and no ranges.
        .with_http_connector(ResendingConnector(HeaderMap::from_iter([(
            ACCEPT_ENCODING,
            HeaderValue::from_static("gzip"),
        )])))
        .build()
        // The library's message could quote the key.
        .map_err(|_| {
            Error::failed(format!(
                "GCS bucket `{name}`: the credential is not a readable service account key"
            ))
        })?;
    Ok(Bucket::new(store, prefix))
}

/// Brief, because callers have retries of their own and an outage should be reported promptly.
fn retry() -> RetryConfig {
    RetryConfig {
        backoff: BackoffConfig { max_backoff: Duration::from_secs(2), ..Default::default() },
        max_retries: 6,
        retry_timeout: Duration::from_secs(30),
    }
}

fn non_empty(setting: &Option<String>) -> Option<String> {
    setting.clone().filter(|text| !text.is_empty())
}

fn field(credential: Option<&Credential>, names: &[&str]) -> Option<String> {
    Some(credential?.field(names)?.expose().to_owned())
}

fn split(bucket: &str) -> Result<(&str, Path)> {
    let (name, prefix) = bucket.split_once('/').unwrap_or((bucket, ""));
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    match Path::parse(prefix) {
        Ok(prefix) if name.starts_with(char::is_alphanumeric) && name.chars().all(plain) => {
            Ok((name, prefix))
        }
        _ => Err(Error::invalid(format!("`{bucket}` is not a bucket's name, or `name/prefix`"))),
    }
}

/// The setting is where the cluster keeps its own data, and so is no place to send a named credential.
pub(crate) fn endpoint(
    credential: Option<&Credential>,
    setting: &Option<String>,
) -> Option<String> {
    credential
        .map_or_else(|| non_empty(setting), |_| field(credential, &["endpoint", "endpoint_url"]))
}

fn checked_endpoint(endpoint: &str, credential: Option<&Credential>) -> Result<String> {
    let url = Url::parse(endpoint)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https") && url.password().is_none())
        .ok_or_else(|| {
            Error::invalid("a bucket's endpoint is an http:// or https:// URL with no password")
        })?;
    let host = url.host_str().unwrap_or_default();
    if credential.is_some_and(|credential| !credential.allows_host(host)) {
        return Err(Error::denied(format!("the credential's `hosts` do not include {host}")));
    }
    Ok(url.as_str().trim_end_matches('/').to_owned())
}
