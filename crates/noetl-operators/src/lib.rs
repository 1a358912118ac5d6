//! Incremental relational operators.
