//! Operators that store relations, and their readers.
