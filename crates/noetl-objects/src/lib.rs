//! The object store: S3, GCS or a durable directory.
