//! Manifests: a list of results under one ref. Reading one combines its parts, one at a time.

use std::sync::Arc;

use async_stream::try_stream;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use noetl_core::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use crate::{
    ByteStream, Envelope, OpenedResult, PutOptions, ResultStore,
    envelope::{JSON, OCTETS},
    payload::{self, once},
    read::gone,
    router::MAX_WHOLE_BYTES,
    store::{Reference, Tiers},
    uri::{RefKind, Uri},
};

const MAX_PARTS: usize = 10_000;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Strategy {
    /// An array with an item for each part.
    #[default]
    Append,
    /// One array of the items of all the parts.
    Concat,
    /// One object of the fields of all the parts. Later ones win.
    Merge,
    /// The last part.
    Replace,
    /// The parts end to end.
    Bytes,
}

#[derive(Deserialize)]
struct Manifest {
    #[serde(default)]
    strategy: Strategy,
    /// For `concat`: where each part has its array, such as `$.data.items`.
    merge_path: Option<String>,
    parts: Vec<ManifestPart>,
}

#[derive(Deserialize)]
struct ManifestPart {
    /// A URI, an envelope, or the data itself.
    #[serde(rename = "ref")]
    reference: Value,
    index: i64,
}

impl ResultStore {
    /// Stores a manifest of these refs. An empty `strategy` is `append`.
    pub(crate) async fn put_manifest(
        &self,
        options: PutOptions,
        parts: &[String],
        strategy: &str,
    ) -> Result<Envelope> {
        let strategy: Strategy = match strategy {
            "" => Strategy::default(),
            word => {
                serde_json::from_value(word.into()).map_err(Error::invalid).context("strategy")?
            }
        };
        if parts.len() > MAX_PARTS {
            return Err(Error::exhausted(format!("a manifest has at most {MAX_PARTS} parts")));
        }
        let (mut listed, mut total_bytes) = (Vec::new(), 0);
        for (index, part) in parts.iter().enumerate() {
            let uri = reject_manifest(Uri::parse(part)?)?;
            let bytes = match self.tiers.records.entry(&uri).await? {
                Some(entry) => entry.value.envelope.meta.bytes,
                None if uri.is_native() => return Err(gone().context(uri)),
                None => 0,
            };
            listed.push(json!({"ref": part, "index": index, "bytes_size": bytes}));
            total_bytes += bytes;
        }
        let uri = Uri::new(&options.execution, RefKind::Manifest, &options.name, rand::random())?;
        let manifest = json!({
            "kind": "manifest", "ref": uri.to_string(), "execution_id": options.execution,
            "strategy": strategy, "total_parts": parts.len(), "total_bytes": total_bytes,
            "parts": listed,
        });
        self.tiers.put(&uri, &options, once(manifest.to_string().into())).await
    }
}

fn reject_manifest(uri: Uri) -> Result<Uri> {
    if uri.is_manifest() { Err(nested().context(uri)) } else { Ok(uri) }
}

fn nested() -> Error {
    Error::invalid("a manifest cannot be a part of a manifest")
}

impl Tiers {
    pub(crate) fn combine(self: &Arc<Self>, manifest: Value) -> Result<OpenedResult> {
        let Manifest { strategy, merge_path, mut parts } =
            serde_json::from_value(manifest).map_err(Error::invalid).context("the manifest")?;
        parts.sort_by_key(|part| part.index);
        if strategy == Strategy::Replace {
            parts.drain(..parts.len().saturating_sub(1));
        }
        let tiers = self.clone();
        let parts = futures::stream::iter(parts).then(move |part| tiers.clone().open_part(part));
        let (content_type, bytes) = match strategy {
            Strategy::Bytes => (OCTETS, parts.try_flatten().boxed()),
            Strategy::Replace => (JSON, parts.try_flatten().boxed()),
            _ => {
                let parts = parts.and_then(|part| payload::collect(part, MAX_WHOLE_BYTES)).boxed();
                match strategy {
                    Strategy::Merge => (JSON, futures::stream::once(merge(parts)).boxed()),
                    _ => (JSON, array(parts, strategy, merge_path.unwrap_or_default())),
                }
            }
        };
        Ok(OpenedResult { content_type: content_type.to_owned(), bytes })
    }

    async fn open_part(self: Arc<Self>, part: ManifestPart) -> Result<ByteStream> {
        let kind = part.reference["kind"].as_str();
        let reference = match (&part.reference, kind) {
            (Value::String(uri), _) => Reference::Result(Uri::parse(uri)?, None),
            (_, Some("result_ref" | "temp_ref" | "manifest")) => {
                Reference::from_json(part.reference)?
            }
            (data, _) => return Ok(once(data.to_string().into())),
        };
        let Reference::Result(uri, envelope) = reference else { return Err(nested()) };
        Ok(self.open(&reject_manifest(uri)?, envelope.as_deref()).await?.bytes)
    }
}

fn invalid_part(number: usize, cause: impl std::fmt::Display) -> Error {
    Error::failed(format!("part {number} does not suit the manifest's strategy: {cause}"))
}

/// Items are copied as text, so no number loses a digit.
fn array(parts: ByteStream, strategy: Strategy, path: String) -> ByteStream {
    Box::pin(try_stream! {
        let (mut parts, mut separator) = (parts.enumerate(), "");
        let mut text = String::from("[");
        while let Some((number, part)) = parts.next().await {
            let part = part?;
            for item in items(&part, strategy, &path).map_err(|cause| invalid_part(number, cause))? {
                text.extend([std::mem::replace(&mut separator, ","), item.get()]);
            }
            yield Bytes::from(std::mem::take(&mut text));
        }
        yield Bytes::from(text + "]");
    })
}

fn items<'a>(
    part: &'a [u8],
    strategy: Strategy,
    path: &str,
) -> serde_json::Result<Vec<&'a RawValue>> {
    let mut value: &RawValue = serde_json::from_slice(part)?;
    if strategy == Strategy::Append {
        return Ok(vec![value]);
    }
    for name in path.trim_start_matches('$').split('.').filter(|name| !name.is_empty()) {
        let fields: std::collections::HashMap<String, &RawValue> =
            serde_json::from_str(value.get())?;
        let missing = || serde::de::Error::custom(format!("it has no `{name}`"));
        value = fields.get(name).copied().ok_or_else(missing)?;
    }
    serde_json::from_str(value.get())
}

async fn merge(parts: ByteStream) -> Result<Bytes> {
    let (mut parts, mut bytes) = (parts.enumerate(), 0);
    let mut merged = std::collections::BTreeMap::<String, Box<RawValue>>::new();
    while let Some((number, part)) = parts.next().await {
        let part = part?;
        bytes += part.len() as u64;
        if bytes >= MAX_WHOLE_BYTES {
            return Err(Error::exhausted(
                "the parts of a `merge` manifest must total under 128 MB",
            ));
        }
        merged.append(
            &mut serde_json::from_slice(&part).map_err(|cause| invalid_part(number, cause))?,
        );
    }
    Ok(serde_json::to_vec(&merged).map_err(Error::internal)?.into())
}
