//! The object store: S3, GCS, or a directory that is as durable as they are.

mod bucket;
mod directory;
mod fence;
mod fenced_store;
mod resend;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use noetl_core::{CloudTier, Context, Error, Result, Settings};
use noetl_meta_client::Client;
use noetl_pb::StatusRequest;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, path::Path};

pub use bucket::{Bucket, gcs, s3};
pub use directory::Directory;
pub use fence::{CLAIM_KEY, Fence, take_over};
pub use fenced_store::FencedStore;

const CLAIM_PATH: &str = "cluster-id";
const CLAIM_FORMAT: &str = "noetl-cluster v1 ";

/// The cloud tier, or the durable directory if that tier has no bucket. It makes no request.
pub fn cloud(settings: &Settings) -> Result<Arc<dyn ObjectStore>> {
    if let Some(store) = tier_bucket(settings, settings.cloud_tier)? {
        return Ok(store);
    }
    let dir = settings.object_dir();
    if settings.s3_bucket.is_some() || settings.gcs_bucket.is_some() {
        tracing::warn!(
            "the tier that NOETL_STORAGE_CLOUD_TIER picks has no bucket, so data is kept in {}",
            dir.display()
        );
    }
    Ok(Arc::new(Directory::open(&dir)?))
}

/// The bucket that the settings give a provider, if they give one.
pub fn tier_bucket(settings: &Settings, tier: CloudTier) -> Result<Option<Arc<dyn ObjectStore>>> {
    let open = |bucket| match tier {
        CloudTier::S3 => s3(settings, bucket, None),
        CloudTier::Gcs => gcs(settings, bucket, None),
    };
    Ok(bucket_name(settings, tier).map(open).transpose()?.map(|bucket| bucket.store))
}

fn bucket_name(settings: &Settings, tier: CloudTier) -> Option<&str> {
    let bucket = match tier {
        CloudTier::S3 => &settings.s3_bucket,
        CloudTier::Gcs => &settings.gcs_bucket,
    };
    bucket.as_deref().filter(|bucket| !bucket.is_empty())
}

/// Whether the cloud tier is a folder that some cluster has used. It creates nothing.
pub fn is_claimed_folder(settings: &Settings) -> bool {
    bucket_name(settings, settings.cloud_tier).is_none()
        && settings.object_dir().join(CLAIM_PATH).exists()
}

/// [`claim`], for a running catalog. If that has state and the store is new, it is the wrong store,
/// and writing to it would split the state between two.
pub async fn claim_for_catalog(
    store: &dyn ObjectStore,
    cluster_id: &str,
    meta: &Client,
) -> Result<()> {
    let is_new = async || match store.head(&Path::from(CLAIM_PATH)).await {
        Err(object_store::Error::NotFound { .. }) => Ok(true),
        found => found.map(|_| false).with_context(|| format!("object store {store}")),
    };
    if is_new().await? {
        let pipelines = meta.status(StatusRequest {}).await?.pipelines;
        let trees = pipelines.into_iter().filter_map(|pipeline| pipeline.progress?.tree);
        // Another process may have claimed it, and written the first runs, since the first look.
        if trees.flat_map(|tree| tree.runs).any(|run| run.inline.is_empty()) && is_new().await? {
            return Err(Error::failed(format!(
                "object store {store} has no `{CLAIM_PATH}`, so it is not where this cluster's \
                 tables are kept: name the bucket, prefix or folder that it had before"
            )));
        }
    }
    claim(store, cluster_id).await
}

/// Marks the store as this cluster's on first use, and refuses one that is another's: each
/// cluster would collect the other's objects as garbage.
pub async fn claim(store: &dyn ObjectStore, cluster_id: &str) -> Result<()> {
    let path = Path::from(CLAIM_PATH);
    let place = || format!("object store {store}");
    let found = match store.get(&path).await {
        Err(object_store::Error::NotFound { .. }) => {
            let ours = format!("{CLAIM_FORMAT}{cluster_id}\n");
            match store.put_opts(&path, ours.into(), PutMode::Create.into()).await {
                Err(object_store::Error::AlreadyExists { .. }) => store.get(&path).await,
                written => return written.map(drop).with_context(place),
            }
        }
        found => found,
    };
    let text = found.with_context(place)?.bytes().await.with_context(place)?;
    match String::from_utf8_lossy(&text).trim_end().strip_prefix(CLAIM_FORMAT) {
        Some(owner) if owner == cluster_id => Ok(()),
        Some(owner) => Err(Error::failed(format!(
            "{} belongs to cluster {owner}, and this is cluster {cluster_id}: use that cluster's \
             data directory, or give this one its own bucket, prefix or folder",
            place()
        ))),
        None => Err(Error::corrupt(format!("{}: `{CLAIM_PATH}` has an unknown format", place()))),
    }
}
