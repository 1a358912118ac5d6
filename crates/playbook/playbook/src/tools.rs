//! The `tool` of each kind of step. Text fields are templates unless they say otherwise, and
//! `auth` is the name of a credential.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum SourceTool {
    File(FileSource),
    S3(BucketSource),
    Gcs(BucketSource),
    Postgres(PostgresSource),
    Http(Box<HttpSource>),
}

impl SourceTool {
    pub fn is_cdc(&self) -> bool {
        matches!(self, Self::Postgres(postgres) if postgres.cdc)
    }

    /// Whether its reads are recorded for `--replay`.
    pub fn is_recorded(&self) -> bool {
        matches!(self, Self::Http(_) | Self::Postgres(_)) && !self.is_cdc()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum SinkTool {
    Postgres(PostgresSink),
    Http(Box<HttpSink>),
    S3(BucketSink),
    Gcs(BucketSink),
    File(FileSink),
    Blackhole,
}

impl SinkTool {
    pub fn pop(&self) -> Option<&str> {
        match self {
            Self::Postgres(postgres) => postgres.pop.as_deref(),
            _ => None,
        }
    }

    /// Whether, in upsert mode, the target is written anew from the current rows.
    pub fn rewrites(&self) -> bool {
        matches!(self, Self::File(_) | Self::S3(_) | Self::Gcs(_))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum PlainTool {
    Http(Box<HttpRequest>),
    Postgres(PostgresCommand),
    Duckdb(DuckdbCommand),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Csv,
    Json,
    Ndjson,
    Parquet,
}

impl Format {
    /// By the name's extension, under any `.gz`.
    pub fn of_name(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        match name.strip_suffix(".gz").unwrap_or(&name).rsplit_once('.')?.1 {
            "csv" | "tsv" | "psv" => Some(Self::Csv),
            "json" => Some(Self::Json),
            "ndjson" | "jsonl" => Some(Self::Ndjson),
            "parquet" | "pq" => Some(Self::Parquet),
            _ => None,
        }
    }

    pub fn extension(self) -> &'static str {
        match self {
            Self::Csv => "csv",
            Self::Json => "json",
            Self::Ndjson => "ndjson",
            Self::Parquet => "parquet",
        }
    }
}

/// How files and objects are read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    pub format: Option<Format>,
    pub delimiter: Option<char>,
    /// Besides an unquoted empty field.
    pub null_values: Vec<String>,
    /// Such as `windows-1252`; else UTF-8, or UTF-16 where the first bytes show it.
    pub encoding: Option<String>,
    /// The lines above a CSV header; else title lines are recognised.
    pub skip_lines: Option<u32>,
    /// The dotted path to the rows in a JSON document.
    pub rows: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileSource {
    pub path: String,
    #[serde(flatten)]
    pub reading: Reading,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BucketSource {
    pub auth: Option<String>,
    pub bucket: String,
    #[serde(default)]
    pub prefix: String,
    /// With no `format`, the objects are listed and not read.
    #[serde(flatten)]
    pub reading: Reading,
}

fn default_postgres_auth() -> String {
    "postgres".to_owned()
}

/// It has either a `query`, or a `table` with `cdc`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PostgresSource {
    #[serde(default = "default_postgres_auth")]
    pub auth: String,
    pub query: Option<String>,
    pub table: Option<String>,
    #[serde(default)]
    pub cdc: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PostgresSink {
    #[serde(default = "default_postgres_auth")]
    pub auth: String,
    pub table: String,
    pub pop: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PostgresCommand {
    #[serde(default = "default_postgres_auth")]
    pub auth: String,
    pub command: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DuckdbCommand {
    pub command: String,
    /// A file; else a database in memory.
    pub database: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HttpRequest {
    pub auth: Option<String>,
    pub url: String,
    /// Else `POST` when there is a body, and `GET` when not.
    pub method: Option<String>,
    pub params: Map<String, Value>,
    pub headers: Map<String, Value>,
    /// Text is sent as it is, and anything else as JSON.
    pub body: Option<Value>,
    pub timeout: Option<Duration>,
    pub retry: Retry,
    pub rate: Option<Rate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Retry {
    /// The first try included.
    pub attempts: u32,
    /// The first wait, which doubles.
    pub delay: Duration,
    pub max_delay: Duration,
}

impl Default for Retry {
    fn default() -> Self {
        Self { attempts: 5, delay: Duration::from_millis(200), max_delay: Duration::from_secs(30) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub requests: u32,
    pub per: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HttpSource {
    #[serde(flatten)]
    pub request: HttpRequest,
    /// The dotted path to the rows; else the response is the list of rows, or one row.
    pub rows: Option<String>,
    pub paginate: Option<Paginate>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Paginate {
    pub kind: PageKind,
    /// The query parameter; else the kind's own name.
    pub param: Option<String>,
    pub start: Option<Value>,
    /// The dotted path to a value that is true while there are more pages.
    pub r#while: Option<String>,
    /// The dotted path to the next cursor or link. A `link` without it uses the `Link` header.
    pub next: Option<String>,
    pub max_pages: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PageKind {
    Page,
    Offset,
    Cursor,
    Link,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HttpSink {
    #[serde(flatten)]
    pub request: HttpRequest,
    /// The most rows in one request.
    pub batch_size: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BucketSink {
    pub auth: Option<String>,
    pub bucket: String,
    #[serde(default)]
    pub prefix: String,
    /// Else NDJSON.
    pub format: Option<Format>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileSink {
    pub path: String,
    pub format: Option<Format>,
}
