//! Local files, as a source and as a sink.

mod append;
mod sink;
mod source;

use std::sync::Arc;

use noetl_connect::{
    DefaultMode, Discovery, Environment, Mode, Sink, SinkCapabilities, SinkConnector, SinkSetup,
    Source, SourceCapabilities, SourceConnector,
};
use noetl_core::Result;
use noetl_format::{Format, Reading};
use noetl_options::{Options, Report, template::is_template};
use serde::{Deserialize, Serialize};

use self::{sink::FileTarget, source::Files};
use crate::inputs::InputSource;

#[derive(Options, Serialize, Deserialize)]
pub(crate) struct FileSource {
    /// A path or a glob, from the playbook's folder.
    #[option(shape = Template)]
    path: String,
    #[serde(flatten)]
    reading: Reading,
}

impl SourceConnector for FileSource {
    fn capabilities(&self) -> SourceCapabilities {
        SourceCapabilities {
            resumable: true,
            discovery: Discovery::LocalSample,
            ..Default::default()
        }
    }

    fn source(&self, environment: &Environment) -> Result<Arc<dyn Source>> {
        let listing = Files { path: self.path.clone(), environment: environment.clone().into() };
        Ok(Arc::new(InputSource {
            listing,
            reading: self.reading.clone(),
            limit: environment.settings.memory_limit(),
        }))
    }
}

#[derive(Options, Serialize, Deserialize)]
pub(crate) struct FileSink {
    /// A path, from the playbook's folder.
    #[option(shape = Template)]
    path: String,
    /// The file format; else the one that the name tells.
    format: Option<Format>,
}

impl SinkConnector for FileSink {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            exactly_once: Mode::ALL,
            default_mode: DefaultMode::Upsert,
            rewrites: true,
            ..Default::default()
        }
    }

    fn check(&self, report: &mut Report<'_>) {
        let path = &self.path;
        if !report.has("format") && !is_template(path) && Format::of_name(path).is_none() {
            let message = format!("the name `{path}` does not tell its format");
            report.error("path", message, "add `format`, such as `csv`");
        }
    }

    fn target_keys(&self) -> &'static [&'static str] {
        &["path"]
    }

    fn sink(&self, setup: SinkSetup, environment: &Environment) -> Result<Box<dyn Sink>> {
        Ok(Box::new(FileTarget::new(self, setup, environment)?))
    }
}
