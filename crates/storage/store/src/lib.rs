//! The result store: bytes under a `noetl://` ref, kept in one of eight tiers.
//!
//! A put stores the bytes first and then registers the ref with meta, so any worker can resolve a
//! ref from the moment that its put returns. A ref that meta does not know may be one that the
//! Python NoETL wrote, and is looked for where that kept it.

mod blobs;
mod envelope;
mod grpc;
mod http;
mod legacy;
mod lifecycle;
mod manifest;
mod migrate;
mod payload;
mod preview;
mod read;
mod records;
mod registry;
mod router;
mod store;
mod sweep;
#[cfg(test)]
mod tests;
mod tiers;
mod uploader;
mod uri;
mod write;

pub use envelope::{Envelope, EnvelopeMeta};
pub use http::stats_json;
pub use legacy::{find_legacy_uris, rewrite_legacy_uris};
pub use payload::ByteStream;
pub use registry::{LocalRegistry, Peer, Registry};
pub use router::{Scope, Tier, parse_ttl};
pub use store::{OpenedResult, PutOptions, ResultStore, StoreOptions};
