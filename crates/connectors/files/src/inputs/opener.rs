//! Opens a source's inputs in their format, and learns their columns. All of it blocks.

use std::sync::Arc;

use noetl_connect::Environment;
use noetl_core::{Error, MemoryLimit, Result};
use noetl_format::{Chunker, Format, Place, Reading};
use noetl_pb::Column;

use super::Versioned;

/// Types are inferred from the first chunk of this many inputs.
const SAMPLED_INPUTS: usize = 4;

pub(super) struct Opener {
    reading: Reading,
    limit: MemoryLimit,
    /// A Parquet file may lack any of these, once `check_columns` has found each in some file.
    columns: Vec<String>,
}

impl Opener {
    pub(super) fn new(reading: &Reading, environment: &Environment) -> Self {
        let (limit, columns) = (environment.settings.memory_limit(), environment.columns.clone());
        Self { reading: reading.clone(), limit, columns }
    }

    fn format(&self, name: &str) -> Option<Format> {
        self.reading.format.or_else(|| Format::of_name(name))
    }

    fn is_parquet(&self, input: &Arc<dyn Versioned>) -> bool {
        self.format(input.name()) == Some(Format::Parquet)
    }

    pub(super) fn open(&self, input: &Arc<dyn Versioned>, place: Place) -> Result<Chunker> {
        let name = input.name();
        let format = self.format(name).ok_or_else(|| {
            Error::invalid(format!(
                "the name `{name}` does not tell its format; add `format`, such as `csv`"
            ))
        })?;
        let mut chunker = Chunker::open(input.clone(), format, &self.reading, place, self.limit)?;
        chunker.allow_missing(&self.columns);
        Ok(chunker)
    }

    pub(super) fn infer(&self, inputs: &[Arc<dyn Versioned>]) -> Result<Vec<Column>> {
        let first_chunk = |input: &Arc<dyn Versioned>| {
            let opened = self.open(&input.reopened(), Place::default());
            opened.and_then(|mut chunker| chunker.next_chunk()).transpose()
        };
        let firsts = inputs.iter().filter_map(first_chunk).take(SAMPLED_INPUTS);
        // Columns are added over time, so the newest file is likeliest to have them all.
        let last =
            inputs.iter().skip(SAMPLED_INPUTS).next_back().filter(|own| self.is_parquet(own));
        let chunks = firsts.chain(last.and_then(first_chunk)).collect::<Result<Vec<_>>>()?;
        let mut columns = noetl_format::infer(&chunks)?;
        if self.reading.partitions && !columns.is_empty() {
            let mut folders = noetl_format::infer_folders(inputs.iter().map(|input| input.name()))?;
            if folders.is_empty() {
                return Err(Error::failed(
                    "it has `partitions: true`, but no file is in a folder named `key=value`",
                ));
            }
            folders.retain(|folder| columns.iter().all(|own| own.name != folder.name));
            columns.extend(folders);
        }
        Ok(columns)
    }

    /// Refuses a column that no Parquet file has, which is most likely misspelt.
    pub(super) fn check_columns(&self, inputs: &[Arc<dyn Versioned>]) -> Result<()> {
        let files: Vec<_> = inputs.iter().filter(|input| self.is_parquet(input)).collect();
        let Some((first, others)) = files.split_first() else { return Ok(()) };
        let mut missing = self.columns.clone();
        for file in [first].into_iter().chain(others.iter().rev()) {
            if missing.is_empty() {
                break;
            }
            let present = self.open(&file.reopened(), Place::default())?.present(&self.columns);
            missing.retain(|name| !present.iter().flatten().any(|own| *own == name));
        }
        missing.first().map_or(Ok(()), |name| {
            let others = if others.is_empty() { "" } else { ", nor in any other file" };
            Err(Error::failed(format!("there is no column `{name}` in {}{others}", first.name())))
        })
    }
}
