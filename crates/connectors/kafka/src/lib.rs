//! Kafka, as a source and a sink, through librdkafka.

mod brokers;
mod reader;
mod sink;
mod source;

use std::sync::Arc;

use noetl_connect::Registry;

pub fn register(registry: &mut Registry) {
    registry.sources.add("kafka", |options: source::KafkaSource| Arc::new(options));
    registry.sinks.add("kafka", |options: sink::KafkaSink| Arc::new(options));
}
