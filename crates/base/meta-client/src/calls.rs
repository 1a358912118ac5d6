//! One method for each of meta's calls. `proto/` describes them.

use noetl_core::Result;
use noetl_net::MAX_MESSAGE_BYTES;
use noetl_pb::{
    catalog_client::CatalogClient, cluster_client::ClusterClient,
    compaction_client::CompactionClient, executions_client::ExecutionsClient,
    monitor_client::MonitorClient, objects_client::ObjectsClient, raft_client::RaftClient,
    registry_client::RegistryClient, schedules_client::SchedulesClient, views_client::ViewsClient,
    *,
};
use tonic::Streaming;

use crate::{CallKind, Client};

macro_rules! calls {
    ($($service:ident {
        $($visibility:vis $kind:ident $name:ident $(= $rpc:ident)? ($request:ty) -> $response:ty;)*
    })*) => {
        impl Client {$($(
            $visibility async fn $name(&self, request: $request) -> Result<$response> {
                self.call(CallKind::$kind, request, |channel, request| {
                    let mut client =
                        $service::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
                    Box::pin(async move { calls!(@send client request $($rpc)? $name).await })
                })
                .await
            }
        )*)*}
    };
    (@send $client:ident $request:ident $rpc:ident $($method:ident)?) => { $client.$rpc($request) };
}

calls! {
    CatalogClient {
        pub Quick list_pipelines(ListPipelinesRequest) -> ListPipelinesResponse;
        pub Quick allocate_ids(AllocateIdsRequest) -> AllocateIdsResponse;
        pub Quick apply(ApplyRequest) -> ApplyResponse;
    }
    ObjectsClient {
        pub Quick list_objects(ListObjectsRequest) -> ObjectList;
        pub Quick reserve_block(ReserveBlockRequest) -> ReserveBlockResponse;
        pub Quick change_catalog(CatalogChange) -> ApplyResponse;
    }
    ClusterClient {
        pub Quick register(RegisterRequest) -> RegisterResponse;
        pub Quick heartbeat(HeartbeatRequest) -> HeartbeatResponse;
        pub LongPoll leave(LeaveRequest) -> LeaveResponse;
        pub(crate) Quick open_views = watch_view(WatchViewRequest) -> Streaming<View>;
        pub Quick request_barrier(RequestBarrierRequest) -> RequestBarrierResponse;
        pub LongPoll flush(FlushRequest) -> FlushResponse;
        pub Quick get_revision(GetRevisionRequest) -> FlushResponse;
        pub Quick status(StatusRequest) -> ClusterStatus;
    }
    MonitorClient {
        pub Quick list_steps(ListStepsRequest) -> StepList;
        pub Quick list_versions(ListVersionsRequest) -> VersionList;
        pub Quick request_retry(RetryRequest) -> RetryResponse;
    }
    RegistryClient {
        pub Quick lookup(LookupRequest) -> LookupResponse;
        pub Quick transact(TransactRequest) -> TransactResponse;
    }
    ExecutionsClient {
        pub Quick submit(SubmitRequest) -> SubmitResponse;
        pub Quick refresh(RefreshRequest) -> Execution;
        pub Quick get(ExecutionRequest) -> Execution;
        pub Quick list(ListExecutionsRequest) -> ListExecutionsResponse;
        pub(crate) Quick open_execution = watch(ExecutionRequest) -> Streaming<Execution>;
        pub LongPoll pause(ExecutionRequest) -> Execution;
        pub Quick resume(ExecutionRequest) -> Execution;
        pub Quick cancel(ExecutionRequest) -> Execution;
        pub Quick history(HistoryRequest) -> HistoryResponse;
        pub Quick drive(DriveRequest) -> DriveResponse;
    }
    SchedulesClient {
        pub Quick submit_detached(SubmitRequest) -> SubmitResponse;
        pub Quick list_schedules(ListSchedulesRequest) -> ListSchedulesResponse;
        pub Quick remove_schedule(RemoveScheduleRequest) -> RemoveScheduleResponse;
    }
    ViewsClient {
        pub(crate) Quick open_view_deltas = watch_view_deltas(WatchViewDeltasRequest) -> Streaming<ViewDelta>;
        pub Quick catch_up(CatchUpRequest) -> FlushResponse;
    }
    RaftClient {
        pub(crate) LongPoll open_export = export(ExportRequest) -> Streaming<RaftMessage>;
    }
    CompactionClient {
        pub LongPoll lease_task(LeaseTaskRequest) -> LeaseTaskResponse;
        pub Quick renew_task(RenewTaskRequest) -> RenewTaskResponse;
        pub LongPoll finish_task(FinishTaskRequest) -> FinishTaskResponse;
        pub Quick find_garbage(FindGarbageRequest) -> FindGarbageResponse;
    }
}
