//! `incremental`: the highest value that a column has had, and the `{{ cursor }}` made from it.
//! The value is kept in PostgreSQL's text form.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, make_comparator},
    compute::SortOptions,
    datatypes::TimestampMicrosecondType,
};
use noetl_connect::{
    Chunk, DecodeOptions, Decoder, Lookback, SourceConfig, SourceConnector, row_to_json,
};
use noetl_core::{Context, Error, Result};
use noetl_pb::Column;
use noetl_types::{ColumnBuilder, ColumnWriter, Type, cast};
use serde_json::Value;

pub(crate) struct Cursor {
    decoder: Box<dyn Decoder>,
    column_type: Type,
    initial: Value,
    lookback: Option<Lookback>,
}

impl Cursor {
    pub(crate) fn of(config: &SourceConfig, tool: &dyn SourceConnector) -> Result<Option<Self>> {
        let (Some(spec), Some(type_name)) = (&config.step.incremental, &config.cursor_type) else {
            return Ok(None);
        };
        let column = [Column::new(&spec.column, type_name)];
        Ok(Some(Self {
            decoder: tool.decoder(&column, DecodeOptions::default())?,
            column_type: type_name.parse()?,
            initial: config.first_cursor()?.unwrap_or_default(),
            lookback: spec.lookback,
        }))
    }

    /// Raises `highest` to the chunk's highest value. Unreadable rows are the Decode's to report.
    pub(crate) fn observe(&mut self, chunk: &Chunk, highest: &mut Option<String>) -> Result<()> {
        let values = self.decoder.decode(chunk)?.columns.swap_remove(0);
        let order = make_comparator(&values, &values, SortOptions::default())?;
        let present = (0..values.len()).filter(|row| values.is_valid(*row));
        let Some(top) = present.max_by(|a, b| order(*a, *b)) else { return Ok(()) };
        if let Some(held) = highest {
            let held = parse(held, &self.column_type)?;
            if make_comparator(&values, &held, SortOptions::default())?(top, 0).is_le() {
                return Ok(());
            }
        }
        let mut text = Vec::new();
        ColumnWriter::new(values.as_ref())?.text(top, &mut text);
        *highest = Some(String::from_utf8_lossy(&text).into_owned());
        Ok(())
    }

    pub(crate) fn value(&self, highest: Option<&str>) -> Result<Value> {
        let Some(highest) = highest else { return Ok(self.initial.clone()) };
        look_back(highest, &self.column_type, self.lookback).context("`incremental.lookback`")
    }
}

fn look_back(highest: &str, column_type: &Type, lookback: Option<Lookback>) -> Result<Value> {
    let value = match lookback {
        None => parse(highest, column_type)?,
        Some(Lookback::Count(count)) => {
            return match (highest.parse::<i64>(), highest.parse::<f64>()) {
                (Ok(whole), _) => Ok(whole.saturating_sub_unsigned(count).into()),
                (_, Ok(fraction)) => Ok((fraction - count as f64).into()),
                _ => {
                    Err(Error::failed(format!("`{highest}` is no number; give a time, like `1h`")))
                }
            };
        }
        Some(Lookback::Time(time)) => {
            let micros = i64::try_from(time.as_micros()).unwrap_or(i64::MAX);
            let instant = parse(highest, &Type::TimestampTz)?;
            let earlier = instant
                .as_primitive::<TimestampMicrosecondType>()
                .unary::<_, TimestampMicrosecondType>(|at| at.saturating_sub(micros));
            let earlier: ArrayRef = Arc::new(earlier.with_data_type(Type::TimestampTz.arrow()));
            if *column_type == Type::Text { earlier } else { cast(&earlier, column_type)? }
        }
    };
    let mut row = row_to_json(&[Column::new("cursor", column_type)], &[value], 0)?;
    Ok(row.remove("cursor").unwrap_or_default())
}

fn parse(text: &str, column_type: &Type) -> Result<ArrayRef> {
    let mut builder = ColumnBuilder::new(column_type, 1);
    builder.push_text(text)?;
    Ok(builder.finish())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn lookback_keeps_the_columns_type() {
        let day = Some(Lookback::Time(Duration::from_secs(86_400)));
        assert_eq!(look_back("2024-03-01", &Type::Date, day).unwrap(), "2024-02-29");
        assert_eq!(look_back("10", &Type::Int8, Some(Lookback::Count(3))).unwrap(), 7);
        assert!(look_back("2024-03-01", &Type::Date, Some(Lookback::Count(3))).is_err());
    }
}
