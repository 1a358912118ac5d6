//! The envelope that stands for a result. Its JSON is that of the Python NoETL.

use chrono::{DateTime, NaiveDateTime, SecondsFormat, Utc};
use noetl_core::{Error, Result};
use noetl_pb::ResultEnvelope;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Scope, Tier, uri::Uri};

pub(crate) const JSON: &str = "application/json";
pub(crate) const OCTETS: &str = "application/octet-stream";

/// Describes a stored result: its ref, tier, lifetime, size and hash. It is passed around in place
/// of the bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Envelope {
    /// `result_ref`, or the older `temp_ref`.
    pub kind: String,
    #[serde(rename = "ref")]
    pub uri: String,
    pub store: Tier,
    pub scope: Scope,
    /// RFC 3339.
    pub expires_at: Option<String>,
    pub meta: EnvelopeMeta,
    pub preview: Option<Value>,
    pub extracted: Option<Value>,
    pub correlation: Option<Value>,
    /// Fields that this version does not know, kept as they came.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// The `meta` object of an [`Envelope`], which describes the payload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EnvelopeMeta {
    pub content_type: String,
    pub bytes: u64,
    /// The hash of the bytes as they are stored, so after any compression.
    pub sha256: Option<String>,
    pub compression: String,
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl Default for Envelope {
    fn default() -> Self {
        Self {
            kind: "result_ref".to_owned(),
            uri: String::new(),
            store: Tier::Kv,
            scope: Scope::Execution,
            expires_at: None,
            meta: EnvelopeMeta::default(),
            preview: None,
            extracted: None,
            correlation: None,
            other: Map::new(),
        }
    }
}

impl Default for EnvelopeMeta {
    fn default() -> Self {
        Self {
            content_type: JSON.to_owned(),
            bytes: 0,
            sha256: None,
            compression: "none".to_owned(),
            other: Map::new(),
        }
    }
}

impl Envelope {
    /// Parses an envelope, ours or the Python NoETL's. `store: object` becomes `disk`, and a ref in
    /// the NATS Object Store is refused.
    pub fn from_json(mut json: Value) -> Result<Self> {
        let invalid = |cause| Error::invalid(format!("this is not a result envelope: {cause}"));
        let uri = json["ref"].as_str().ok_or_else(|| invalid("it has no `ref`".to_owned()))?;
        Uri::parse(uri)?;
        if let Some(word) = json["store"].as_str() {
            json["store"] = Tier::parse(word, uri)?.name().into();
        }
        let envelope: Self = serde_json::from_value(json).map_err(|e| invalid(e.to_string()))?;
        match envelope.kind.as_str() {
            "result_ref" | "temp_ref" => Ok(envelope),
            kind => Err(invalid(format!("its kind is `{kind}`"))),
        }
    }

    pub fn to_json(&self) -> Value {
        serde_json::to_value(self).unwrap_or_default()
    }

    /// Microseconds since 1970. Python may leave the zone out, and then means UTC.
    pub(crate) fn expires_micros(&self) -> Option<i64> {
        let text = self.expires_at.as_deref()?;
        let time = text.parse::<DateTime<Utc>>();
        let time = time.or_else(|_| text.parse::<NaiveDateTime>().map(|time| time.and_utc()));
        Some(time.ok()?.timestamp_micros())
    }

    pub(crate) fn has_expired(&self) -> bool {
        self.expires_micros().is_some_and(|at| at <= noetl_core::now_micros())
    }
}

impl From<Envelope> for ResultEnvelope {
    fn from(envelope: Envelope) -> Self {
        Self {
            json: envelope.to_json().to_string(),
            r#ref: envelope.uri,
            tier: envelope.store.name().to_owned(),
            scope: envelope.scope.name().to_owned(),
            bytes: envelope.meta.bytes,
            sha256: envelope.meta.sha256.unwrap_or_default(),
            expires_at: envelope.expires_at.unwrap_or_default(),
        }
    }
}

pub(crate) fn timestamp(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Millis, true)
}
