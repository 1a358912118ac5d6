//! S3 and GCS, as a source and as a sink.

mod sink;
mod source;

use std::sync::Arc;

use noetl_connect::{
    Environment, Mode, Sink, SinkCapabilities, SinkConnector, SinkSetup, Source,
    SourceCapabilities, SourceConnector,
};
use noetl_core::{CloudTier, Result};
use noetl_format::{Format, Reading};
use noetl_options::{Options, Report};
use object_store::ObjectStore;
use serde::{Deserialize, Serialize};

use self::{
    sink::BucketTarget,
    source::{Contents, Names, Objects},
};
use crate::inputs::InputSource;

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
        SourceCapabilities { resumable: self.1.reading.format.is_some(), ..Default::default() }
    }

    fn check(&self, report: &mut Report<'_>) {
        if !report.has("format") && self.1.reading != Reading::default() {
            let message = "with no `format`, objects are listed and not read";
            report.error("tool", message, "add `format`, such as `csv`");
        }
    }

    fn source(&self, environment: &Environment) -> Result<Arc<dyn Source>> {
        let Self(cloud, BucketSource { location, reading }) = self;
        let objects = Objects::new(*cloud, location, environment);
        Ok(match reading.format {
            Some(_) => {
                Arc::new(InputSource { listing: Contents(objects), reading: reading.clone() })
            }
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
}

impl SinkConnector for InCloud<BucketSink> {
    fn capabilities(&self) -> SinkCapabilities {
        // A replaced worker that froze after confirming its lease could still overwrite the object.
        SinkCapabilities { exactly_once: &[Mode::Append], rewrites: true, ..Default::default() }
    }

    fn target_keys(&self) -> &'static [&'static str] {
        &["auth", "bucket", "prefix", "format"]
    }

    fn sink(&self, setup: SinkSetup, environment: &Environment) -> Result<Box<dyn Sink>> {
        Ok(Box::new(BucketTarget::new(self.0, &self.1, &setup, environment)?))
    }
}

#[derive(Clone)]
struct Bucket {
    store: Arc<dyn ObjectStore>,
    /// Such as `s3://name`.
    url: String,
}

impl Bucket {
    fn open(
        cloud: CloudTier,
        name: &str,
        auth: Option<&str>,
        environment: &Environment,
    ) -> Result<Self> {
        let credential = auth.map(|auth| environment.credential(auth)).transpose()?;
        let (settings, credential) = (&environment.settings, credential.as_ref());
        let (scheme, store) = match cloud {
            CloudTier::S3 => ("s3", noetl_objects::s3(settings, name, credential)?),
            CloudTier::Gcs => ("gs", noetl_objects::gcs(settings, name, credential)?),
        };
        Ok(Self { store, url: format!("{scheme}://{name}") })
    }
}
