//! Traces over OTLP, and logs as JSON.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use noetl_testkit::{Noetl, wait_until};
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::any_value::Value,
    trace::v1::Span,
};
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

/// An OTLP receiver, which keeps each span with the name of its service.
#[derive(Clone)]
pub(crate) struct Collector {
    spans: Arc<Mutex<Vec<(String, Span)>>>,
    endpoint: String,
}

impl Collector {
    pub(crate) async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let collector = Self { spans: Arc::default(), endpoint };
        let service = TraceServiceServer::new(collector.clone());
        tokio::spawn(Server::builder().serve_with_incoming(service, TcpIncoming::from(listener)));
        collector
    }

    pub(crate) fn env(&self) -> Vec<(String, String)> {
        let endpoint = ("OTEL_EXPORTER_OTLP_ENDPOINT".to_owned(), self.endpoint.clone());
        vec![endpoint, ("OTEL_BSP_SCHEDULE_DELAY".to_owned(), "50".to_owned())]
    }

    pub(crate) fn spans(&self) -> Vec<(String, Span)> {
        self.spans.lock().unwrap().clone()
    }

    /// Whether one trace has all these spans, each as `service/name`.
    fn has_trace(&self, wanted: &[&str]) -> bool {
        let spans = self.spans();
        spans.iter().any(|(_, root)| {
            let trace = spans.iter().filter(|(_, span)| span.trace_id == root.trace_id);
            let names: BTreeSet<_> =
                trace.map(|(service, span)| format!("{service}/{}", span.name)).collect();
            wanted.iter().all(|name| names.contains(*name))
        })
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for batch in request.into_inner().resource_spans {
            let mut attributes = batch.resource.unwrap().attributes.into_iter();
            let name = attributes.find(|attribute| attribute.key == "service.name");
            let Some(Value::StringValue(service)) = name.and_then(|name| name.value?.value) else {
                panic!("the spans name no service");
            };
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.spans.lock().unwrap().extend(spans.map(|span| (service.clone(), span)));
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_trace_follows_a_barrier_through_both_roles_and_another_an_execution() {
    let collector = Collector::start().await;
    let mut noetl = Noetl::new().with(collector.env());
    noetl.set("NOETL_LOG_JSON", true);
    let server = noetl.cluster(1);
    noetl.cli(&["init", "."]);
    noetl.cli(&["run", "playbook.yaml", "--server", &server.address]);
    let barrier = [
        "noetl-meta/barrier",
        "noetl-worker/checkpoint",
        "noetl-worker/upload",
        "noetl-meta/commit",
    ];
    wait_until("a barrier's trace", || collector.has_trace(&barrier));
    wait_until("an execution's trace", || {
        collector.has_trace(&["noetl-meta/submit", "noetl-worker/drive"])
    });

    let log = server.processes[0].log();
    let lines: Vec<serde_json::Value> =
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["fields"]["message"] == "a worker has joined"), "{log}");
}
