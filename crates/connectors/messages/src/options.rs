//! The options that say how messages are read.

use arrow::{array::AsArray, datatypes::TimestampMicrosecondType};
use noetl_connect::{Discovery, Environment, Replay, SourceCapabilities};
use noetl_core::{Error, Result};
use noetl_options::{Options, Report, template::is_template};
use noetl_types::Type;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Options, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    /// How a message is encoded.
    pub format: Format,
    /// What a message means.
    pub envelope: Envelope,
    /// The URL of the schema registry, for Avro and Protobuf.
    #[option(shape = Template, retune)]
    pub registry: Option<String>,
    /// The .avsc or .proto file, where there is no registry.
    #[option(shape = Template, retune)]
    pub schema_file: Option<String>,
    /// The type of the messages in a .proto file; else its first.
    pub message_type: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    #[default]
    Json,
    Csv,
    Text,
    Avro,
    Protobuf,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Envelope {
    #[default]
    None,
    Upsert,
    Debezium,
}

#[derive(Clone, Copy, Debug, Default, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SinkFormat {
    #[default]
    Json,
}

/// Those of a stream that is read in this way.
pub fn capabilities(reading: &Reading) -> SourceCapabilities {
    SourceCapabilities {
        endless: true,
        resumable: true,
        envelope: match reading.envelope {
            Envelope::None => noetl_connect::Envelope::Rows,
            Envelope::Upsert | Envelope::Debezium => noetl_connect::Envelope::Upserts,
        },
        replay: Replay::Unsupported,
        discovery: Discovery::Sample,
        ..SourceCapabilities::default()
    }
}

impl Reading {
    pub(crate) fn needs_schema(&self) -> bool {
        matches!(self.format, Format::Avro | Format::Protobuf)
    }

    pub fn check(&self, report: &mut Report<'_>) {
        let keys = ["registry", "schema_file"];
        let given: Vec<_> = keys.into_iter().filter(|key| report.has(key)).collect();
        match given[..] {
            [key, ..] if !self.needs_schema() => {
                let message = format!("`{key}` applies only to Avro and Protobuf");
                report.error(key, message, "set `format`, or remove it");
            }
            [] | [_, _] if self.needs_schema() => {
                report.error(
                    "format",
                    "this format needs one schema",
                    "give `registry` or `schema_file`",
                );
            }
            _ => {}
        }
        let has_proto_file = self.format == Format::Protobuf && self.schema_file.is_some();
        if self.message_type.is_some() && !has_proto_file {
            let message = "`message_type` applies only to Protobuf with a `schema_file`";
            report.error("message_type", message, "remove it");
        }
        if self.envelope == Envelope::Debezium && matches!(self.format, Format::Csv | Format::Text)
        {
            report.error("envelope", "Debezium writes no CSV or plain text", "change `format`");
        }
    }
}

#[derive(Clone, Debug, Default, Options, Serialize, Deserialize)]
pub struct StartOption {
    /// Where the first read begins: earliest, latest or a time.
    #[option(shape = Template)]
    pub start: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Earliest,
    Latest,
    /// The first message that was written at these microseconds or later.
    Time(i64),
}

impl Position {
    fn parse(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "earliest" => Ok(Self::Earliest),
            "latest" => Ok(Self::Latest),
            _ => {
                let unknown = |_| Error::invalid(format!("`start` cannot be `{text}`"));
                let time = noetl_types::literal(&Type::TimestampTz, Some(text)).map_err(unknown)?;
                Ok(Self::Time(time.as_primitive::<TimestampMicrosecondType>().value(0).max(0)))
            }
        }
    }
}

impl StartOption {
    pub fn check(&self, report: &mut Report<'_>) {
        if let Some(Err(error)) =
            self.start.as_deref().filter(|text| !is_template(text)).map(Position::parse)
        {
            report.error(
                "start",
                error,
                "use earliest, latest, or a time such as 2026-01-31T09:00:00Z",
            );
        }
    }

    pub fn position(&self, environment: &Environment) -> Result<Position> {
        match &self.start {
            Some(text) => Position::parse(&environment.workload_scope().text(text)?),
            None => Ok(Position::Earliest),
        }
    }
}
