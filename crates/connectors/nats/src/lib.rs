//! NATS JetStream, as a source and a sink.

mod consumer;
mod server;
mod sink;
mod source;

use std::sync::Arc;

use noetl_connect::Registry;

pub fn register(registry: &mut Registry) {
    registry.sources.add("nats", |options: source::NatsSource| Arc::new(options));
    registry.sinks.add("nats", |options: sink::NatsSink| Arc::new(options));
}
