//! How a sink's rows are stored: as one permanent result, which a record in meta's registry names.

use bytes::Bytes;
use noetl_connect::{Mode, SinkSetup};
use noetl_core::{Epoch, Error, ErrorKind, Result};
use noetl_pb::{Indices, LookupRequest, Record, SetAsideRow, Shape, TransactRequest};
use noetl_store::{PutOptions, Scope};
use prost::Message;

use crate::state::WorkerState;

pub(super) const KEY_PREFIX: &str = "set-aside/";
/// The first byte of the record, and of the result.
const VERSION: u8 = 1;

#[derive(Clone, PartialEq, Message)]
pub(super) struct Contents {
    /// Of the sink when it set them aside.
    #[prost(message, required, tag = "1")]
    pub shape: Shape,
    #[prost(message, repeated, tag = "2")]
    pub entries: Vec<Entry>,
    /// The last epoch of the last range that changed them.
    #[prost(uint64, tag = "3")]
    pub epoch: Epoch,
}

impl Contents {
    /// None, unless they were set aside in this shape.
    pub(super) fn entries_as(&self, setup: &SinkSetup) -> Vec<Entry> {
        if self.shape == shape_of(setup) { self.entries.clone() } else { Vec::new() }
    }
}

pub(super) fn shape_of(setup: &SinkSetup) -> Shape {
    Shape {
        columns: setup.columns.clone(),
        key: setup.key.clone().map(|columns| Indices { columns }),
        upserts: setup.mode == Mode::Upsert,
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Entry {
    #[prost(message, required, tag = "1")]
    pub shown: SetAsideRow,
    /// The encoded key in upsert mode, and else the encoded row.
    #[prost(bytes = "bytes", tag = "2")]
    pub id: Bytes,
    /// In the row encoding.
    #[prost(bytes = "bytes", tag = "3")]
    pub row: Bytes,
    /// +1 or -1.
    #[prost(int64, tag = "4")]
    pub weight: i64,
    /// The epoch whose change made it obsolete, or 0. It stays until that cannot come again.
    #[prost(uint64, tag = "5")]
    pub mended_epoch: Epoch,
    /// The target has taken it in a retry that may not be committed yet.
    #[prost(bool, tag = "6")]
    pub accepted: bool,
}

pub(super) struct Stored {
    pub contents: Contents,
    key: String,
    /// Absent if nothing is stored.
    record: Option<Record>,
}

/// `node` is that of the sink's feed.
pub(super) fn key(node: u64) -> String {
    format!("{KEY_PREFIX}{node}")
}

fn unreadable(key: &str) -> Error {
    Error::corrupt(format!("`{key}` in meta's registry is damaged, or of an unknown version"))
}

pub(super) fn uri_in(record: &Record) -> Result<&str> {
    let uri = record.value.strip_prefix(&[VERSION]).and_then(|uri| str::from_utf8(uri).ok());
    uri.ok_or_else(|| unreadable(&record.key))
}

impl Stored {
    pub(super) async fn load(role: &WorkerState, node: u64) -> Result<Self> {
        let (key, mut missing) = (key(node), None);
        loop {
            let lookup = LookupRequest { key: key.clone(), ..LookupRequest::default() };
            let record = role.client.lookup(lookup).await?.records.pop();
            let contents = match &record {
                None => Contents::default(),
                // As after a restore from a backup that is older than the last change to them.
                Some(_) if record == missing => {
                    tracing::warn!(key, "the rows that a sink had set aside are lost");
                    Contents::default()
                }
                Some(found) => match role.results.get(uri_in(found)?).await {
                    // The sink may have replaced it just now.
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        missing = record;
                        continue;
                    }
                    bytes => (bytes?.strip_prefix(&[VERSION]))
                        .and_then(|bytes| Contents::decode(bytes).ok())
                        .ok_or_else(|| unreadable(&key))?,
                },
            };
            return Ok(Self { contents, key, record });
        }
    }

    /// It is an error if someone else has saved since this was loaded.
    pub(super) async fn save(self, role: &WorkerState, contents: Contents) -> Result<Self> {
        let Self { key, record: old, .. } = self;
        let expect = [(key.clone(), old.as_ref().map_or(0, |record| record.revision))].into();
        let mut request = TransactRequest { expect, ..TransactRequest::default() };
        let mut new = None;
        if contents.entries.is_empty() {
            request.delete.push(key.clone());
        } else {
            let options = PutOptions {
                execution: "sinks".to_owned(),
                name: "set_aside".to_owned(),
                scope: Some(Scope::Forever),
                durable: true,
                ..PutOptions::default()
            };
            let bytes = [&[VERSION], &contents.encode_to_vec()[..]].concat();
            let uri = role.results.put(options, bytes.into()).await?.uri;
            let value = Bytes::from([&[VERSION], uri.as_bytes()].concat());
            request.put.insert(key.clone(), value.clone());
            new = Some(Record { key: key.clone(), value, revision: 0 });
        }
        let outcome = role.client.transact(request).await?;
        if let Some(unused) = if outcome.applied { &old } else { &new }
            && let Err(error) = role.results.delete(uri_in(unused)?).await
        {
            tracing::debug!(%error, key, "an old copy of a sink's rows was left behind");
        }
        if !outcome.applied {
            return Err(Error::unavailable("another worker has changed the rows set aside"));
        }
        let record = new.map(|record| Record { revision: outcome.revision, ..record });
        Ok(Self { contents, key, record })
    }
}
