//! Parses one column of cells into Arrow. A value that does not fit is NULL, and is reported.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, NullBufferBuilder, PrimitiveArray, StringArray},
    buffer::OffsetBuffer,
    datatypes::*,
};
use noetl_core::Result;
use noetl_types::{ColumnBuilder, Type, numeric};

use crate::{cells::Cells, digits, infer, notation::options_for_number};

pub(crate) const WRONG_ENCODING: &str = "is not UTF-8, or not in the `encoding` given; set the file's `encoding`, such as `windows-1252`";

pub(crate) struct Converter<'a> {
    pub cells: &'a Cells<'a>,
    pub ty: &'a Type,
    pub inferred: bool,
    /// Rows that do not fit, with the reason.
    pub faults: Vec<(usize, String)>,
}

impl Converter<'_> {
    pub(crate) fn convert(&mut self) -> Result<ArrayRef> {
        let dates = &mut digits::LastDate::default();
        Ok(match *self.ty {
            Type::Int2 => {
                self.primitives::<Int16Type>(|b, n| digits::integer(b, n)?.try_into().ok())
            }
            Type::Int4 => {
                self.primitives::<Int32Type>(|b, n| digits::integer(b, n)?.try_into().ok())
            }
            Type::Int8 => self.primitives::<Int64Type>(digits::integer),
            Type::Float8 => self.primitives::<Float64Type>(digits::double),
            Type::Decimal { precision, scale } => {
                let limit = numeric::pow10(precision);
                self.primitives::<Decimal128Type>(|bytes, length| {
                    let (negative, value, given) = digits::decimal(bytes, length)?;
                    let factor = digits::POWERS.get(usize::from(scale).checked_sub(given)?)?;
                    let value = i128::from(value) * i128::from(*factor);
                    (value < limit).then_some(if negative { -value } else { value })
                })
            }
            Type::Numeric => self.primitives::<Decimal256Type>(|bytes, length| {
                let (negative, value, given) = digits::decimal(bytes, length)?;
                let factor = numeric::wide_pow10(noetl_types::NUMERIC_SCALE - given as u8);
                let value = i256::from_i128(value.into()).wrapping_mul(factor);
                Some(if negative { -value } else { value })
            }),
            Type::Date => self.primitives::<Date32Type>(|b, n| digits::date(&b[..n])),
            Type::Timestamp => self
                .primitives::<TimestampMicrosecondType>(|b, n| digits::timestamp(&b[..n], dates)),
            Type::TimestampTz => self.primitives::<TimestampMicrosecondType>(|bytes, length| {
                let text = &bytes[..length];
                let utc = [&b"Z"[..], b"+00", b"+00:00"].iter().find_map(|z| text.strip_suffix(*z));
                digits::timestamp(utc.unwrap_or(text), dates)
            }),
            Type::Text => self.strings().unwrap_or_else(|| self.general()),
            _ => self.general(),
        })
    }

    /// Tries `fast` on each value, and then the general parser on those that it passed over.
    #[inline(never)]
    fn primitives<T: ArrowPrimitiveType>(
        &mut self,
        mut fast: impl FnMut(&[u8], usize) -> Option<T::Native>,
    ) -> ArrayRef {
        let cells = self.cells;
        let mut values = vec![T::Native::default(); cells.spans.len()];
        let mut others = Vec::new();
        for (row, (span, value)) in cells.spans.iter().zip(&mut values).enumerate() {
            if !span.is_null()
                && let Some(parsed) = fast(cells.onwards(*span), span.length as usize)
            {
                *value = parsed;
            } else {
                others.push(row);
            }
        }
        let mut nulls = NullBufferBuilder::new(values.len());
        let mut builder = ColumnBuilder::new(self.ty, others.len());
        others.iter().for_each(|row| self.push(*row, &mut builder));
        for (row, value) in others.into_iter().zip(builder.finish().as_primitive::<T>()) {
            nulls.append_n_non_nulls(row - nulls.len());
            nulls.append(value.is_some());
            values[row] = value.unwrap_or_default();
        }
        nulls.append_n_non_nulls(values.len() - nulls.len());
        Arc::new(
            PrimitiveArray::<T>::new(values.into(), nulls.finish()).with_data_type(self.ty.arrow()),
        )
    }

    /// Nothing if a value is not UTF-8.
    fn strings(&self) -> Option<ArrayRef> {
        const SHORT: usize = 16;
        let spans = &self.cells.spans;
        let mut bytes =
            vec![0; spans.iter().map(|span| span.length as usize).sum::<usize>() + SHORT];
        let mut nulls = NullBufferBuilder::new(spans.len());
        let mut end = 0;
        for (row, span) in spans.iter().enumerate() {
            if span.is_null() {
                nulls.append_n_non_nulls(row - nulls.len());
                nulls.append_null();
                continue;
            }
            let (source, length) = (self.cells.onwards(*span), span.length as usize);
            match source.first_chunk::<SHORT>() {
                // A copy of fixed size is one instruction. The next value covers its excess.
                Some(block) if length <= SHORT => bytes[end..end + SHORT].copy_from_slice(block),
                _ => bytes[end..end + length].copy_from_slice(&source[..length]),
            }
            end += length;
        }
        bytes.truncate(end);
        nulls.append_n_non_nulls(spans.len() - nulls.len());
        let offsets = OffsetBuffer::from_lengths(spans.iter().map(|span| span.length as usize));
        if bytes.is_ascii() {
            // SAFETY: the offsets end at the length of the bytes, any part of which is UTF-8.
            let strings =
                unsafe { StringArray::new_unchecked(offsets, bytes.into(), nulls.finish()) };
            return Some(Arc::new(strings));
        }
        Some(Arc::new(StringArray::try_new(offsets, bytes.into(), nulls.finish()).ok()?))
    }

    fn general(&mut self) -> ArrayRef {
        let mut builder = ColumnBuilder::new(self.ty, self.cells.spans.len());
        (0..self.cells.spans.len()).for_each(|row| self.push(row, &mut builder));
        builder.finish()
    }

    fn push(&mut self, row: usize, builder: &mut ColumnBuilder) {
        let Some(bytes) = self.cells.get(self.cells.spans[row]) else { return builder.push_null() };
        if *self.ty != Type::Text && bytes.trim_ascii().is_empty() {
            return builder.push_null();
        }
        if let Err(why) = self.parse(bytes, builder) {
            builder.push_null();
            self.faults.push((row, why));
        }
    }

    fn parse(&self, bytes: &[u8], builder: &mut ColumnBuilder) -> Result<(), String> {
        let ty = self.ty;
        let text = simdutf8::basic::from_utf8(bytes).map_err(|_| {
            let text = excerpt(&String::from_utf8_lossy(bytes));
            format!("\"{text}\" {WRONG_ENCODING}")
        })?;
        // Some writers give every number a fraction.
        let text = text.strip_suffix(".0").filter(|_| ty.is_integer()).unwrap_or(text);
        if self.inferred && !infer::fits(text, ty) {
            return Err(format!(
                "\"{}\" does not fit {ty}, the type inferred from the first rows; declare the \
                 column's type in `schema`{}",
                excerpt(text),
                hint(text, ty)
            ));
        }
        if matches!(ty, Type::Date | Type::Timestamp | Type::TimestampTz) && starts_with_day(text) {
            return Err(format!(
                "\"{}\" may have the day or the month first; set `date_format`, such as \
                 `DD.MM.YYYY` or `MM/DD/YYYY`",
                excerpt(text)
            ));
        }
        builder
            .push_text(text)
            .map_err(|error| format!("{}{}", excerpt(error.message()), hint(text, ty)))
    }
}

/// Like `01/02/2024` and `1.2.24`.
pub(crate) fn starts_with_day(text: &str) -> bool {
    let text = text.trim_start().as_bytes();
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    matches!((digits, &text[digits..]), (1 | 2, [b'/' | b'.' | b'-', b'0'..=b'9', ..]))
}

fn hint(text: &str, ty: &Type) -> String {
    let is_date = matches!(ty, Type::Date | Type::Timestamp | Type::TimestampTz);
    match options_for_number(text).filter(|_| ty.is_number()) {
        _ if infer::may_mean_null(text.as_bytes()) => {
            "; if it means NULL in CSV, add it to `null_values`".to_owned()
        }
        Some(options) => format!("; set {options}"),
        None if is_date => "; for dates in another form, set `date_format`".to_owned(),
        None => String::new(),
    }
}

pub(crate) fn excerpt(text: &str) -> String {
    const MAX_BYTES: usize = 200;
    let more = if text.len() > MAX_BYTES { "…" } else { "" };
    format!("{}{more}", &text[..text.floor_char_boundary(MAX_BYTES)])
}
