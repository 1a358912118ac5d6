//! Local files, as a source and as a sink.

mod append;
mod folder;
mod sink;
mod source;

use std::sync::Arc;

use noetl_connect::{
    DefaultMode, Discovery, Environment, Mode, Roll, Sink, SinkCapabilities, SinkConnector,
    SinkSetup, Source, SourceCapabilities, SourceConnector,
};
use noetl_core::{Error, Result};
use noetl_format::{Format, Reading};
use noetl_options::{Options, Report, template::is_template};
use serde::{Deserialize, Serialize};

use self::{sink::FileTarget, source::Files};
use crate::{dataset::Splitting, encoding::Encoding, inputs::InputSource};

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
            has_inputs: true,
            has_many_inputs: self.path.contains(source::WILDCARDS),
            discovery: Discovery::LocalSample,
            ..Default::default()
        }
    }

    fn check(&self, report: &mut Report<'_>) {
        self.reading.check(report);
    }

    fn source(&self, environment: &Environment) -> Result<Arc<dyn Source>> {
        let listing = Files { path: self.path.clone(), environment: environment.clone().into() };
        Ok(Arc::new(InputSource::new(listing, &self.reading, environment)))
    }
}

#[derive(Options, Serialize, Deserialize)]
pub(crate) struct FileSink {
    /// A path, from the playbook's folder.
    #[option(shape = Template)]
    path: String,
    /// The file format; else the one that the name tells.
    format: Option<Format>,
    #[serde(flatten)]
    splitting: Splitting,
}

impl FileSink {
    fn name_and_encoding(&self, environment: &Environment) -> Result<(String, Encoding)> {
        let name = environment.workload_scope().text(&self.path)?;
        let encoding = Encoding::of(&name, self.format).ok_or_else(|| {
            Error::invalid(format!("the name `{name}` does not tell its format; add `format`"))
        })?;
        Ok((name, encoding))
    }
}

impl SinkConnector for FileSink {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            // The files of several folders cannot be swapped at once.
            exactly_once: if self.splitting.is_set() { &[Mode::Append] } else { Mode::ALL },
            default_mode: self.splitting.roll.map_or(DefaultMode::Upsert, |_| DefaultMode::Append),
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
        Ok(match self.splitting.is_set() {
            true => Box::new(folder::dataset(self, setup, environment)?),
            false => Box::new(FileTarget::new(self, setup, environment)?),
        })
    }

    fn roll(&self) -> Option<Roll> {
        self.splitting.roll
    }
}
