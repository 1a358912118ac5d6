//! The sink that discards its rows, for measuring a pipeline without a target.

use std::sync::Arc;

use noetl_connect::{
    Environment, Mode, Registry, Sink, SinkCapabilities, SinkConnector, SinkSetup,
};
use noetl_core::{Error, Result};
use noetl_options::Options;
use serde::{Deserialize, Serialize};

pub fn register(registry: &mut Registry) {
    registry.sinks.add("blackhole", |options: Blackhole| Arc::new(options));
}

#[derive(Options, Serialize, Deserialize)]
struct Blackhole {}

impl SinkConnector for Blackhole {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities { discards: true, exactly_once: Mode::ALL, ..Default::default() }
    }

    fn sink(&self, _: SinkSetup, _: &Environment) -> Result<Box<dyn Sink>> {
        Err(Error::internal("a sink that discards its rows has nothing to open"))
    }
}
