//! Scalar expressions with PostgreSQL's meaning.
