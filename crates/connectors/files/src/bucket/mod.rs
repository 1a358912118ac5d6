//! S3 and GCS, as a source and as a sink.

mod sink;
mod source;

use std::sync::Arc;

use noetl_connect::{
    Environment, Mode, Roll, Sink, SinkCapabilities, SinkConnector, SinkSetup, Source,
    SourceCapabilities, SourceConnector,
};
use noetl_core::{CloudTier, Credential, Error, ErrorKind, Result};
use noetl_format::{Format, Reading};
use noetl_options::{Options, Report};
use object_store::ObjectStore;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::{
    sink::BucketTarget,
    source::{Contents, Names, Objects},
};
use crate::{
    dataset::{Dataset, Destination, Naming, Splitting},
    encoding::Encoding,
    inputs::InputSource,
};

/// The options of a source or sink, with the cloud that its `kind` names.
pub(crate) struct InCloud<O>(pub CloudTier, pub O);

#[derive(Clone, Options, Serialize, Deserialize)]
struct Location {
    /// The name of a credential.
    #[option(shape = Template, retune)]
    auth: Option<String>,
    /// The bucket's name.
    #[option(shape = Template)]
    bucket: String,
    /// What the objects' names start with.
    #[option(shape = Template)]
    #[serde(default)]
    prefix: String,
}

impl Location {
    /// The one that its credential names, if any.
    fn endpoint(&self, environment: &Environment) -> Result<Option<String>> {
        let credential = self.auth.as_ref().map(|auth| environment.credential(auth)).transpose()?;
        let endpoint = credential.and_then(|own| own.field(&["endpoint", "endpoint_url"]));
        Ok(endpoint.map(|url| url.expose().to_owned()))
    }
}

/// With no `format`, the objects are listed and not read.
#[derive(Options, Serialize, Deserialize)]
pub(crate) struct BucketSource {
    #[serde(flatten)]
    location: Location,
    #[serde(flatten)]
    reading: Reading,
}

impl SourceConnector for InCloud<BucketSource> {
    fn capabilities(&self) -> SourceCapabilities {
        let resumable = self.1.reading.format.is_some();
        SourceCapabilities {
            resumable,
            has_inputs: resumable,
            has_many_inputs: resumable,
            retries: true,
            ..Default::default()
        }
    }

    fn check(&self, report: &mut Report<'_>) {
        if !report.has("format") && self.1.reading != Reading::default() {
            let message = "with no `format`, objects are listed and not read";
            report.error("tool", message, "add `format`, such as `csv`");
        }
        self.1.reading.check(report);
    }

    fn server(&self, environment: &Environment) -> Result<Option<String>> {
        self.1.location.endpoint(environment)
    }

    fn source(&self, environment: &Environment) -> Result<Arc<dyn Source>> {
        let Self(cloud, BucketSource { location, reading }) = self;
        let objects = Objects::new(*cloud, location, environment);
        Ok(match reading.format {
            Some(_) => Arc::new(InputSource::new(Contents(objects), reading, environment)),
            None => Arc::new(Names(objects)),
        })
    }
}

#[derive(Options, Serialize, Deserialize)]
pub(crate) struct BucketSink {
    #[serde(flatten)]
    location: Location,
    /// The file format; else the one that the prefix tells, or NDJSON.
    format: Option<Format>,
    #[serde(flatten)]
    splitting: Splitting,
}

impl SinkConnector for InCloud<BucketSink> {
    fn capabilities(&self) -> SinkCapabilities {
        // A replaced worker that froze after confirming its lease could still overwrite the object.
        SinkCapabilities { exactly_once: &[Mode::Append], rewrites: true, ..Default::default() }
    }

    fn target_keys(&self) -> &'static [&'static str] {
        &["auth", "bucket", "prefix", "format"]
    }

    fn server(&self, environment: &Environment) -> Result<Option<String>> {
        self.1.location.endpoint(environment)
    }

    fn sink(&self, setup: SinkSetup, environment: &Environment) -> Result<Box<dyn Sink>> {
        let Self(cloud, BucketSink { location, format, splitting }) = self;
        let scope = environment.workload_scope();
        let prefix = scope.text(&location.prefix)?.trim_matches('/').to_owned();
        let ndjson = Encoding { format: Format::Ndjson, zipped: false, delimiter: b',' };
        let encoding = Encoding::of(&prefix, *format).unwrap_or(ndjson);
        let bucket =
            NamedBucket(Buckets::new(*cloud, location, environment), scope.text(&location.bucket)?);
        if setup.mode == Mode::Upsert && !splitting.is_set() {
            return Ok(Box::new(BucketTarget::new(bucket, prefix, encoding, &setup, environment)?));
        }
        let naming = Naming {
            folder: if prefix.is_empty() { prefix } else { prefix + "/" },
            stem: if setup.mode == Mode::Upsert { "data" } else { "" }.to_owned(),
            extension: encoding.extension(),
        };
        Ok(Box::new(Dataset::new(bucket, (naming, encoding), splitting, &setup, environment)?))
    }

    fn roll(&self) -> Option<Roll> {
        self.1.splitting.roll
    }
}

struct NamedBucket(Buckets, String);

impl Destination for NamedBucket {
    fn open(&self) -> Result<Arc<dyn ObjectStore>> {
        Ok(self.0.open(&self.1)?.objects.store)
    }

    fn describe(&self, key: &str) -> String {
        format!("{}/{key}", self.0.url(&self.1))
    }
}

/// The cause of a write's failure. A conflict is with another request for the same key, and passes.
pub(crate) fn upload_error(error: std::io::Error) -> Error {
    match error.downcast::<object_store::Error>().map(Error::from) {
        Ok(error) if error.kind() == ErrorKind::Conflict => error.with_kind(ErrorKind::Unavailable),
        Ok(error) => error,
        Err(error) => Error::unavailable(error),
    }
}

#[derive(Clone)]
struct Bucket {
    objects: noetl_objects::Bucket,
    /// Such as `s3://name`.
    url: String,
}

/// Opens buckets with the credential as it is now. The last one keeps its connections for as long
/// as that stays the same.
struct Buckets {
    cloud: CloudTier,
    auth: Option<String>,
    environment: Environment,
    last: Mutex<Option<(String, Option<Credential>, Bucket)>>,
}

impl Buckets {
    fn new(cloud: CloudTier, location: &Location, environment: &Environment) -> Self {
        let (auth, environment) = (location.auth.clone(), environment.clone());
        Self { cloud, auth, environment, last: Mutex::default() }
    }

    fn url(&self, name: &str) -> String {
        format!("{}://{name}", if self.cloud == CloudTier::S3 { "s3" } else { "gs" })
    }

    fn open(&self, name: &str) -> Result<Bucket> {
        let credential = self.auth.as_ref().map(|auth| self.environment.credential(auth));
        let (settings, credential) = (&self.environment.settings, credential.transpose()?);
        let mut last = self.last.lock();
        if let Some((.., bucket)) = last.as_ref().filter(|l| l.0 == name && l.1 == credential) {
            return Ok(bucket.clone());
        }
        let objects = match self.cloud {
            CloudTier::S3 => noetl_objects::s3(settings, name, credential.as_ref())?,
            CloudTier::Gcs => noetl_objects::gcs(settings, name, credential.as_ref())?,
        };
        let bucket = Bucket { objects, url: self.url(name) };
        *last = Some((name.to_owned(), credential, bucket.clone()));
        Ok(bucket)
    }
}
