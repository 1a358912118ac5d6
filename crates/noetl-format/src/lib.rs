//! CSV, JSON, NDJSON and Parquet, read and written.
