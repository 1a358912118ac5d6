//! The options that say how a file is read or written.

use noetl_options::Options;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Options, Serialize, Deserialize)]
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
#[derive(Clone, Debug, Default, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    /// The file format.
    pub format: Option<Format>,
    /// What separates CSV fields; else it is recognised.
    #[option(shape = Delimiter)]
    pub delimiter: Option<char>,
    /// CSV fields that mean NULL, besides an empty one.
    #[option(shape = Texts)]
    pub null_values: Vec<String>,
    /// The text's encoding, if not UTF-8 or UTF-16.
    pub encoding: Option<String>,
    /// The number of lines above the CSV header.
    #[option(shape = Count(0, 10_000))]
    pub skip_lines: Option<u32>,
    /// The dotted path to the rows in a JSON document.
    pub rows: Option<String>,
}
