//! The gRPC server: a role's services behind the token check, with health and reflection.

use axum::{
    extract::{Request, State},
    middleware::{self, Next},
    response::Response,
};
use noetl_core::{Error, Result};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::{Status, service::Routes};

use crate::{
    Security,
    listener::{Peer, Server},
};

const HEALTH: &str = "/grpc.health.v1.Health/";

/// What only another role has reason to call. With TLS on, these need a client certificate.
const INTERNAL_METHODS: [&str; 13] = [
    "/noetl.v1.Links/",
    "/noetl.v1.Views/",
    "/noetl.v1.Raft/",
    "/noetl.v1.Worker/",
    "/noetl.v1.Compaction/",
    "/noetl.v1.Catalog/AllocateIds",
    "/noetl.v1.Catalog/Apply",
    "/noetl.v1.Cluster/Register",
    "/noetl.v1.Cluster/Heartbeat",
    "/noetl.v1.Cluster/Leave",
    "/noetl.v1.Cluster/RequestBarrier",
    "/noetl.v1.Executions/Drive",
    "/noetl.v1.Registry/Transact",
];

/// All that a role may call. Those that reach any rows check its privileges.
const ROLE_METHODS: [&str; 4] = [
    "/noetl.v1.Sql/Execute",
    "/noetl.v1.Changes/Subscribe",
    "/noetl.v1.Cluster/Status",
    "/noetl.v1.Cluster/GetRevision",
];

/// Serves until `stop`. Each service sets its own `max_decoding_message_size`.
pub async fn serve_grpc(
    listener: TcpListener,
    routes: Routes,
    security: Security,
    stop: CancellationToken,
) -> Result<()> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(noetl_pb::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (_, health) = tonic_health::server::health_reporter();
    let tls = security.tls.as_ref().and_then(|tls| Some(tls.server.as_ref()?.grpc.clone()));
    let router = routes
        .add_service(health)
        .add_service(reflection().build_v1().map_err(Error::internal)?)
        .add_service(reflection().build_v1alpha().map_err(Error::internal)?)
        .into_axum_router()
        .layer(middleware::from_fn_with_state(security, guard))
        .with_state(());
    Server { router, tls, http2_only: true }.serve(listener, stop).await;
    Ok(())
}

async fn guard(State(security): State<Security>, mut request: Request, next: Next) -> Response {
    let path = request.uri().path();
    if path.starts_with(HEALTH) {
        return next.run(request).await;
    }
    let Some(caller) = security.caller(request.headers()) else {
        return Status::unauthenticated("the token is missing or wrong: set NOETL_API_TOKEN")
            .into_http();
    };
    if !caller.is_administrator() && !ROLE_METHODS.contains(&path) {
        return Status::permission_denied(
            "this needs the API token: a role can run SQL and subscribe",
        )
        .into_http();
    }
    let certified = request.extensions().get::<Peer>().is_some_and(|peer| peer.certified);
    let internal = || INTERNAL_METHODS.iter().any(|prefix| path.starts_with(prefix));
    if security.tls.is_some() && !certified && internal() {
        return Status::permission_denied(
            "this call needs a client certificate: set NOETL_TLS_CERT and NOETL_TLS_KEY",
        )
        .into_http();
    }
    request.extensions_mut().insert(caller);
    next.run(request).await
}
