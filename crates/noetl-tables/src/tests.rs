//! The operators against a model.
