//! The compactor: merges state and collects garbage.
