//! The objects under a prefix: their contents, or one row for each.

use std::{
    io::{self, Read},
    sync::Arc,
};

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use futures::{StreamExt, TryStreamExt, stream};
use noetl_connect::{Discovered, Environment, Piece, Pieces, Source, Split, Variables};
use noetl_core::{CloudTier, Error, ErrorKind, Result};
use noetl_format::{Input, json::Document};
use noetl_pb::Column;
use object_store::{GetOptions, ObjectMeta, path::Path};
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::{Bucket, Buckets, Location};
use crate::{
    inputs::{Listing, MAX_INPUTS, Versioned},
    leftovers::is_leftover,
};

/// Objects are fetched in parts, so that a slow consumer keeps no request open.
const PART_BYTES: u64 = 8 << 20;
const NAMES_PER_CHUNK: usize = 5000;

pub(super) struct Objects {
    location: Location,
    environment: Environment,
    buckets: Buckets,
}

fn read_error(error: impl Into<Error>) -> Error {
    let error = error.into();
    match error.kind() {
        ErrorKind::Conflict => Error::failed("the object was replaced while it was being read"),
        _ => error,
    }
}

impl Objects {
    pub(super) fn new(cloud: CloudTier, location: &Location, environment: &Environment) -> Self {
        let buckets = Buckets::new(cloud, location, environment);
        Self { location: location.clone(), environment: environment.clone(), buckets }
    }

    async fn find(&self, variables: &Variables) -> Result<(Bucket, Vec<ObjectMeta>)> {
        let scope = self.environment.scope(variables);
        let bucket = self.buckets.open(&scope.text(&self.location.bucket)?)?;
        let prefix = scope.text(&self.location.prefix)?;
        let prefix = prefix.trim_start_matches('/');
        let place = format!("{}/{prefix}", bucket.url);
        let listed = bucket.objects.list(prefix).take(MAX_INPUTS + 1).try_collect::<Vec<_>>().await;
        let mut objects = listed.map_err(|error| read_error(error).context(&place))?;
        if objects.len() > MAX_INPUTS {
            return Err(Error::exhausted(format!("{place} has over {MAX_INPUTS} objects")));
        }
        objects.sort_by(|a, b| a.location.cmp(&b.location));
        Ok((bucket, objects))
    }
}

pub(super) struct Contents(pub Objects);

#[async_trait]
impl Listing for Contents {
    async fn list(&self, variables: &Variables) -> Result<Vec<Arc<dyn Versioned>>> {
        let (bucket, objects) = self.0.find(variables).await?;
        let prefix = self.0.environment.scope(variables).text(&self.0.location.prefix)?;
        let prefix = prefix.trim_start_matches('/');
        let (folder, start) = prefix.split_at(prefix.rfind('/').map_or(0, |at| at + 1));
        let is_named = |part: &str| start.starts_with(['_', '.']) && part.starts_with(start);
        let mut inputs = Vec::new();
        // Empty objects mark folders, or finished jobs.
        for meta in objects.into_iter().filter(|object| object.size > 0) {
            let found = meta.location.as_ref().strip_prefix(folder).unwrap_or_default();
            if !is_leftover(found, is_named).map_err(|error| error.context(&bucket.url))? {
                inputs.push(input(&bucket, meta));
            }
        }
        Ok(inputs)
    }

    async fn find(
        &self,
        variables: &Variables,
        addresses: Vec<Value>,
    ) -> Result<Vec<Arc<dyn Versioned>>> {
        let Objects { location, environment, buckets } = &self.0;
        let bucket = buckets.open(&environment.scope(variables).text(&location.bucket)?)?;
        let find = |address| {
            let (key, size, last_modified, e_tag): (String, _, _, _) =
                serde_json::from_value(address).map_err(Error::corrupt)?;
            let location = Path::parse(key).map_err(Error::corrupt)?;
            Ok(input(&bucket, ObjectMeta { location, size, last_modified, e_tag, version: None }))
        };
        addresses.into_iter().map(find).collect()
    }
}

fn input(bucket: &Bucket, meta: ObjectMeta) -> Arc<dyn Versioned> {
    let name = format!("{}/{}", bucket.url, meta.location);
    Arc::new(Object { name, bucket: bucket.clone(), meta, runtime: Handle::current() })
}

#[derive(Clone)]
struct Object {
    name: String,
    bucket: Bucket,
    meta: ObjectMeta,
    runtime: Handle,
}

impl Versioned for Object {
    fn version(&self) -> String {
        let ObjectMeta { size, last_modified, e_tag, .. } = &self.meta;
        format!("{size} {}", e_tag.clone().unwrap_or_else(|| last_modified.to_rfc3339()))
    }

    fn reopened(&self) -> Arc<dyn Versioned> {
        Arc::new(self.clone())
    }

    fn address(&self) -> Value {
        let ObjectMeta { location, size, last_modified, e_tag, .. } = &self.meta;
        json!([location.as_ref(), size, last_modified, e_tag])
    }
}

impl Input for Object {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.meta.size
    }

    fn read_from(&self, offset: u64) -> Result<Box<dyn Read + Send>> {
        Ok(Box::new(Parts { object: self.clone(), offset, part: Bytes::new() }))
    }

    fn read_range(&self, offset: u64, length: usize) -> Result<Bytes> {
        let range = Some(offset..offset + length as u64).filter(|range| *range != (0..self.size()));
        let options = GetOptions::new().with_range(range).with_if_match(self.meta.e_tag.clone());
        let get = async {
            self.bucket.objects.store.get_opts(&self.meta.location, options).await?.bytes().await
        };
        let bytes = self.runtime.block_on(get).map_err(read_error)?;
        if bytes.len() != length {
            return Err(read_error(Error::conflict("its size has changed")));
        }
        Ok(bytes)
    }
}

struct Parts {
    object: Object,
    /// Where the next part starts.
    offset: u64,
    part: Bytes,
}

impl Read for Parts {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.object.size().saturating_sub(self.offset).min(PART_BYTES);
        if self.part.is_empty() && length > 0 {
            self.part =
                self.object.read_range(self.offset, length as usize).map_err(io::Error::other)?;
            self.offset += length;
        }
        (&mut self.part).reader().read(buffer)
    }
}

pub(super) struct Names(pub Objects);

#[async_trait]
impl Source for Names {
    async fn discover(&self, _: &Variables) -> Result<Discovered> {
        let columns = [
            ("key", "text"),
            ("size", "bigint"),
            ("last_modified", "timestamptz"),
            ("etag", "text"),
        ];
        Ok(columns.map(|(name, ty)| Column::new(name, ty)).to_vec().into())
    }

    async fn open(&self, variables: &Variables, _: &Split, _: Option<Bytes>) -> Result<Pieces> {
        let (bucket, objects) = self.0.find(variables).await?;
        let row = |object: &ObjectMeta| {
            json!({
                "key": object.location.as_ref(),
                "size": object.size,
                "last_modified": object.last_modified.to_rfc3339(),
                "etag": object.e_tag.as_ref().map(|tag| tag.trim_matches('"')),
            })
        };
        let piece = move |(index, objects): (usize, Vec<ObjectMeta>)| {
            let rows =
                Document::parse(objects.iter().map(row).collect::<Value>().to_string().into())?;
            let rows =
                rows.rows(&Default::default(), &bucket.url, (index * NAMES_PER_CHUNK) as i64)?;
            let (chunk, _) = rows.unwrap_or_default();
            Ok(Piece { chunk, offset: Bytes::new() })
        };
        Ok(stream::iter(objects).chunks(NAMES_PER_CHUNK).enumerate().map(piece).boxed())
    }
}
