//! The S3 and GCS tiers, laid out as the Python NoETL lays them out.

use std::sync::Arc;

use noetl_core::{CloudTier, Error, Result, Settings};
use object_store::{ObjectStore, path::Path};
use tokio::sync::OnceCell;

use crate::Tier;

pub(crate) const FOLDER: &str = "results";

pub(crate) struct Buckets {
    pub(crate) settings: Arc<Settings>,
    pub(crate) cloud: Arc<dyn ObjectStore>,
    /// The provider that is not the cloud tier, if it has a bucket.
    pub(crate) other: OnceCell<Option<Arc<dyn ObjectStore>>>,
}

impl Buckets {
    pub(crate) fn cloud_tier(&self) -> Tier {
        self.settings.cloud_tier.into()
    }

    pub(crate) async fn all(&self) -> Result<Vec<Arc<dyn ObjectStore>>> {
        Ok([self.cloud.clone()].into_iter().chain(self.other().await?).collect())
    }

    async fn other(&self) -> Result<Option<Arc<dyn ObjectStore>>> {
        let other = match self.settings.cloud_tier {
            CloudTier::S3 => CloudTier::Gcs,
            CloudTier::Gcs => CloudTier::S3,
        };
        let open = || async { noetl_objects::tier_bucket(&self.settings, other) };
        self.other.get_or_try_init(open).await.cloned()
    }

    pub(crate) async fn of(&self, tier: Tier) -> Result<Arc<dyn ObjectStore>> {
        if tier == self.cloud_tier() {
            return Ok(self.cloud.clone());
        }
        self.other().await?.ok_or_else(|| {
            let provider = tier.name().to_uppercase();
            Error::failed(format!("the `{tier}` tier needs a bucket: set NOETL_{provider}_BUCKET"))
        })
    }
}

pub(crate) fn path(key: &str) -> Result<Path> {
    Path::parse(format!("{FOLDER}/{key}")).map_err(Error::invalid)
}
