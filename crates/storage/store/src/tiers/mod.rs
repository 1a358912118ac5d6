//! The tiers that keep a result under its own ref. The disk tier, which shares bytes, is `blobs`.

pub(crate) mod bucket;
pub(crate) mod duckdb;
pub(crate) mod kv;
pub(crate) mod memory;
pub(crate) mod postgres;
