//! Logs on stderr, filtered by `RUST_LOG`, and traces over OTLP when `OTEL_*` names a receiver.

use std::{
    collections::HashMap,
    env,
    io::{IsTerminal, stderr},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use noetl_core::Settings;
use opentelemetry::{propagation::TextMapPropagator, trace::TracerProvider};
use opentelemetry_otlp::{ExporterBuildError, SpanExporter};
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{
    EnvFilter, Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

const TRACEPARENT: &str = "traceparent";

static EXPORTING: AtomicBool = AtomicBool::new(false);

/// Sends the last spans when dropped. Drop it while the runtime still runs.
#[must_use]
pub struct Guard(Option<SdkTracerProvider>);

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(provider) = self.0.take() {
            let _ = provider.shutdown_with_timeout(Duration::from_secs(2));
        }
    }
}

/// Call it once, inside the runtime. `default_level` is for NoETL's own crates, such as `"info"`.
pub fn init_telemetry(
    settings: &Settings,
    role: &str,
    default_level: impl std::fmt::Display,
) -> Guard {
    // Libraries that build their own TLS configuration look for a process-wide provider.
    let _ = crate::tls::cryptography().install_default();

    // Raft logs each missed heartbeat as an error; meta reports what an operator needs.
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new(format!("error,openraft=off,noetl={default_level}")));
    let lines = fmt::layer().with_writer(stderr).with_ansi(stderr().is_terminal());
    let lines = if settings.log_json { lines.json().boxed() } else { lines.boxed() };

    let (provider, problem) = match wants_traces().then(|| provider(role)).transpose() {
        Ok(provider) => (provider, None),
        Err(error) => (None, Some(error)),
    };
    let traces = provider.as_ref().map(|provider| {
        tracing_opentelemetry::layer()
            .with_tracer(provider.tracer("noetl"))
            .with_filter(Targets::new().with_target("noetl", Level::INFO))
    });
    EXPORTING.store(traces.is_some(), Ordering::Relaxed);
    let _ = tracing_subscriber::registry().with(lines.with_filter(filter)).with(traces).try_init();
    if let Some(error) = problem {
        tracing::warn!(%error, "traces are off: check the OTEL_* variables");
    }
    Guard(provider)
}

fn wants_traces() -> bool {
    let is = |name, value| env::var(name).is_ok_and(|set| set.eq_ignore_ascii_case(value));
    let named = |name| env::var(name).is_ok_and(|set| !set.is_empty());
    (named("OTEL_EXPORTER_OTLP_ENDPOINT") || named("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"))
        && !is("OTEL_SDK_DISABLED", "true")
        && !is("OTEL_TRACES_EXPORTER", "none")
}

fn provider(role: &str) -> Result<SdkTracerProvider, ExporterBuildError> {
    let mut resource = Resource::builder();
    if env::var_os("OTEL_SERVICE_NAME").is_none() {
        let name =
            if role.starts_with("noetl") { role.to_owned() } else { format!("noetl-{role}") };
        resource = resource.with_service_name(name);
    }
    let exporter = SpanExporter::builder().with_tonic().build()?;
    let builder = SdkTracerProvider::builder().with_resource(resource.build());
    Ok(builder.with_batch_exporter(exporter).build())
}

/// The current span as a W3C `traceparent`, or nothing if traces are off.
pub fn traceparent() -> String {
    if !EXPORTING.load(Ordering::Relaxed) {
        return String::new();
    }
    let mut fields = HashMap::new();
    TraceContextPropagator::new().inject_context(&Span::current().context(), &mut fields);
    fields.remove(TRACEPARENT).unwrap_or_default()
}

/// Puts a span that has not been entered yet into another process's trace.
pub fn set_parent(span: &Span, traceparent: &str) {
    if EXPORTING.load(Ordering::Relaxed) && !traceparent.is_empty() {
        let fields = HashMap::from([(TRACEPARENT.to_owned(), traceparent.to_owned())]);
        let _ = span.set_parent(TraceContextPropagator::new().extract(&fields));
    }
}
