//! The LSM against a model.
