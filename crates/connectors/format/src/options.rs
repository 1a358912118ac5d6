//! The options that say how a file is read or written.

use noetl_options::{Options, Path, Report};
use serde::{Deserialize, Serialize};

use crate::Notation;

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
    /// The path to the rows in a JSON document.
    pub rows: Option<Path>,
    /// How a CSV field holds a delimiter or a line break; else as in CSV, or for tabs as recognised.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quoting: Option<Quoting>,
    /// Whether a CSV record with no value in it is a row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub empty_rows: Option<EmptyRows>,
    /// Infers a column for each key=value folder too.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub partitions: bool,
    #[serde(flatten)]
    pub notation: Notation,
}

impl Reading {
    pub fn check(&self, report: &mut Report<'_>) {
        self.notation.check(report);
    }

    /// As [`Self::misplaced_key`], for the options that 0.1.0 accepted with any format.
    pub(crate) fn unused_key(&self, format: Format) -> Option<&'static str> {
        let is_csv = format == Format::Csv;
        let keys = [
            ("delimiter", self.delimiter.is_some(), is_csv),
            ("null_values", !self.null_values.is_empty(), is_csv),
            ("skip_lines", self.skip_lines.is_some(), is_csv),
            ("encoding", self.encoding.is_some(), format != Format::Parquet),
            ("rows", self.rows.is_some(), matches!(format, Format::Json | Format::Ndjson)),
        ];
        first_misplaced(keys)
    }

    /// An option that is set, and that means nothing for this format.
    pub(crate) fn misplaced_key(&self, format: Format) -> Option<&'static str> {
        let Notation { date_format, decimal, thousands } = &self.notation;
        let (is_csv, is_text) = (format == Format::Csv, format != Format::Parquet);
        let keys = [
            ("quoting", self.quoting.is_some(), is_csv),
            ("empty_rows", self.empty_rows.is_some(), is_csv),
            ("date_format", date_format.is_some(), is_text),
            ("decimal", decimal.is_some(), is_text),
            ("thousands", thousands.is_some(), is_text),
        ];
        first_misplaced(keys)
    }
}

/// Each key comes with whether it is set, and whether it applies.
fn first_misplaced(keys: [(&'static str, bool, bool); 5]) -> Option<&'static str> {
    keys.into_iter().find(|(_, is_set, applies)| *is_set && !applies).map(|key| key.0)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quoting {
    /// Inside double quotes, as spreadsheets write it.
    #[default]
    Csv,
    /// After a backslash, as databases write it.
    Backslash,
    /// It cannot, and a quote is like any other character.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EmptyRows {
    Skip,
    Keep,
}
