//! The worker: runs pipelines and drives executions.
