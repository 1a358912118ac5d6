//! S3 and GCS, as a source and as a sink.

mod sink;
mod source;

use std::sync::Arc;

use noetl_core::{CloudTier, Result};
use object_store::ObjectStore;

pub(crate) use sink::BucketTarget;
pub(crate) use source::{Contents, Names, Objects};

use crate::Environment;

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
