//! Parses JSON records whose bounds are known already, such as the messages of a stream.

use std::ops::Range;

use arrow::array::ArrayRef;
use noetl_core::Result;
use noetl_pb::Column;

use super::members::cells_of;
use crate::{
    DecodeOptions, Sampled,
    cells::Rows,
    decode::{AbsentKeys, Parsed, without},
    wanted::Wanted,
};

pub struct RecordParser {
    wanted: Vec<Wanted>,
    inferred: bool,
    absent_keys: AbsentKeys,
    sampled: Option<Sampled>,
}

pub struct RecordRows {
    pub columns: Vec<ArrayRef>,
    /// For each row, the number of its record.
    pub numbers: Vec<usize>,
    /// The other records in order, each with the words that follow its place in an error.
    pub rejected: Vec<(usize, String)>,
}

impl RecordParser {
    pub fn new(columns: &[Column], options: &DecodeOptions) -> Result<Self> {
        let (wanted, inferred) = (Wanted::all(columns, options)?, options.inferred);
        Ok(Self {
            wanted,
            inferred,
            absent_keys: AbsentKeys::default(),
            sampled: options.sampled.clone(),
        })
    }

    /// The records must be in order, not empty, and with no space around them. `name` is for warnings.
    pub fn parse(
        &mut self,
        name: &str,
        text: &[u8],
        records: &[Range<usize>],
    ) -> Result<RecordRows> {
        let (mut rows, mut parsed) = (Rows::default(), Parsed::new(self.inferred));
        rows.reserve(records.len());
        let slices = records.iter().map(|record| &text[record.clone()]);
        let (cells, _) = cells_of(text, slices, &self.wanted, self.sampled.as_mut(), &mut rows);
        for (column, cells) in self.wanted.iter().zip(cells) {
            parsed.add(column, cells)?;
        }
        self.absent_keys.warn(name, text, &self.wanted, &parsed.columns);

        let (bad_rows, faults) = parsed.take_faults(&mut rows);
        let number = |start: u32| records.partition_point(|record| record.start < start as usize);
        let rejected = faults.into_iter().map(|(span, why)| (number(span.start), why)).collect();
        let good = without(parsed.columns, rows.numbers.into(), &bad_rows, Vec::new())?;
        let numbers = good.positions.values().iter().map(|number| *number as usize).collect();
        Ok(RecordRows { columns: good.columns, numbers, rejected })
    }
}
