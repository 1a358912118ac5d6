//! The two-pool RocksDB disk cache and its spill.
