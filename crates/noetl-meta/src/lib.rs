//! The catalog and barrier coordinator, on Raft.
