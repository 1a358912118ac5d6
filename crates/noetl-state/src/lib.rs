//! The epoch-versioned LSM on the object store.
