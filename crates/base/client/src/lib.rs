//! The typed gRPC client for meta, for users' programs. It finds the leader from any member's
//! address, and repeats a call until it gets an answer; meta applies each call once.
//!
//! This is NoETL's own client, with the stable types of `noetl-proto`.

use std::time::Duration;

use futures::{StreamExt, stream::BoxStream};
use noetl_core::{Error, Result};
use noetl_net::Security;
use noetl_proto::*;
use prost::Message;

/// The level of `noetl-proto`'s types. Meta then refuses a change to a plan that they cannot hold
/// whole, which would lose the rest of it.
const FEATURE_LEVEL: u32 = 1;

/// A connection to the meta cluster. Each call goes to the current leader. Clones share channels.
#[derive(Clone)]
pub struct Client(noetl_meta_client::Client);

impl Client {
    pub fn new(addresses: &[String], security: Security) -> Self {
        Self(noetl_meta_client::Client::new(addresses, security.with_feature_level(FEATURE_LEVEL)))
    }

    /// A client on the same connections that looks for a leader this long before it gives up.
    pub fn with_patience(&self, patience: Duration) -> Self {
        Self(self.0.with_patience(patience))
    }

    pub fn security(&self) -> &Security {
        self.0.security()
    }

    /// Streams the cluster's committed [`View`], now and after each change. The stream ends only
    /// after an error, such as finding no leader.
    pub async fn watch_view(
        &self,
        request: WatchViewRequest,
    ) -> Result<BoxStream<'static, Result<View>>> {
        Ok(self.0.watch_view(convert(request)?).await?.map(|view| convert(view?)).boxed())
    }

    /// Streams an execution, now and after each change, until its status is final.
    pub async fn watch(
        &self,
        request: ExecutionRequest,
    ) -> Result<BoxStream<'static, Result<Execution>>> {
        Ok(self.0.watch(convert(request)?).await?.map(|execution| convert(execution?)).boxed())
    }

    /// Meta's whole state, for a backup.
    pub async fn export(&self) -> Result<Vec<u8>> {
        self.0.export().await
    }
}

macro_rules! calls {
    ($($name:ident($request:ty) -> $response:ty;)*) => {
        impl Client {$(
            pub async fn $name(&self, request: $request) -> Result<$response> {
                convert(self.0.$name(convert(request)?).await?)
            }
        )*}
    };
}

calls! {
    list_pipelines(ListPipelinesRequest) -> ListPipelinesResponse;
    allocate_ids(AllocateIdsRequest) -> AllocateIdsResponse;
    apply(ApplyRequest) -> ApplyResponse;
    register(RegisterRequest) -> RegisterResponse;
    heartbeat(HeartbeatRequest) -> HeartbeatResponse;
    leave(LeaveRequest) -> LeaveResponse;
    request_barrier(RequestBarrierRequest) -> RequestBarrierResponse;
    flush(FlushRequest) -> FlushResponse;
    get_revision(GetRevisionRequest) -> FlushResponse;
    status(StatusRequest) -> ClusterStatus;
    lookup(LookupRequest) -> LookupResponse;
    transact(TransactRequest) -> TransactResponse;
    submit(SubmitRequest) -> SubmitResponse;
    get(ExecutionRequest) -> Execution;
    list(ListExecutionsRequest) -> ListExecutionsResponse;
    pause(ExecutionRequest) -> Execution;
    resume(ExecutionRequest) -> Execution;
    cancel(ExecutionRequest) -> Execution;
    history(HistoryRequest) -> HistoryResponse;
    drive(DriveRequest) -> DriveResponse;
    lease_task(LeaseTaskRequest) -> LeaseTaskResponse;
    renew_task(RenewTaskRequest) -> RenewTaskResponse;
    finish_task(FinishTaskRequest) -> FinishTaskResponse;
    find_garbage(FindGarbageRequest) -> FindGarbageResponse;
}

/// Turns a message into the other crate's type of the same name.
fn convert<T: Message + Default>(message: impl Message) -> Result<T> {
    T::decode(message.encode_to_vec().as_slice()).map_err(Error::internal)
}
