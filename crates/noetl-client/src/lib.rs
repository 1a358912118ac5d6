//! The typed gRPC client, which finds the leader.
