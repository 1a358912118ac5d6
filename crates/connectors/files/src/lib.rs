//! Local files, and objects in S3 and GCS, as sources and sinks.

mod bucket;
mod dataset;
mod encoding;
mod file;
mod inputs;
mod leftovers;
mod spool;

use std::sync::Arc;

use noetl_connect::Registry;
use noetl_core::CloudTier::{Gcs, S3};

use self::{
    bucket::{BucketSink, BucketSource, InCloud},
    file::{FileSink, FileSource},
};

pub fn register(registry: &mut Registry) {
    registry.sources.add("file", |options: FileSource| Arc::new(options));
    registry.sources.add("s3", |options: BucketSource| Arc::new(InCloud(S3, options)));
    registry.sources.add("gcs", |options: BucketSource| Arc::new(InCloud(Gcs, options)));
    registry.sinks.add("file", |options: FileSink| Arc::new(options));
    registry.sinks.add("s3", |options: BucketSink| Arc::new(InCloud(S3, options)));
    registry.sinks.add("gcs", |options: BucketSink| Arc::new(InCloud(Gcs, options)));
}
