//! What a writer has to know of all a file's rows before it writes the first.

use arrow::{
    array::{Array, AsArray, RecordBatch},
    datatypes::{DataType, Decimal256Type, Schema, i256},
};
use noetl_types::{MAX_DECIMAL_PRECISION, NUMERIC_SCALE, Type, element_range, numeric::wide_pow10};

use crate::Format;

/// It holds a quotient, and leaves room for 18 whole digits. Readers give a folder's files the types of
/// the first, so a column keeps this scale for as long as its values allow.
const USUAL_SCALE: u8 = 20;

#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// By column, for a `numeric`.
    digits: Vec<Digits>,
    /// As CSV, a row would be blank, or a value would look like rows of its own.
    pub(crate) is_misleading: bool,
}

/// The most that any value has.
#[derive(Clone, Copy, Debug, Default)]
struct Digits {
    whole: u8,
    fraction: u8,
}

impl Digits {
    fn observe(&mut self, array: &dyn Array) {
        if let Some(lists) = array.as_list_opt::<i32>().filter(|own| has_numeric(own.data_type())) {
            for range in (0..lists.len())
                .filter(|row| lists.is_valid(*row))
                .map(|row| element_range(lists, row))
            {
                self.observe(&lists.values().slice(range.start, range.len()));
            }
        }
        for value in array.as_primitive_opt::<Decimal256Type>().into_iter().flatten().flatten() {
            while value.wrapping_abs() >= wide_pow10(NUMERIC_SCALE + self.whole) {
                self.whole += 1;
            }
            while value.wrapping_rem(wide_pow10(NUMERIC_SCALE - self.fraction)) != i256::ZERO {
                self.fraction += 1;
            }
        }
    }
}

fn has_numeric(ty: &DataType) -> bool {
    Type::from_arrow(ty).is_ok_and(|ty| *ty.element().unwrap_or(&ty) == Type::Numeric)
}

impl Survey {
    /// If not, the default will do.
    pub fn is_needed(format: Format, schema: &Schema) -> bool {
        format == Format::Csv
            || format == Format::Parquet
                && schema.fields().iter().any(|own| has_numeric(own.data_type()))
    }

    pub fn observe(&mut self, batch: &RecordBatch) {
        let columns = batch.columns();
        self.digits.resize(columns.len(), Digits::default());
        self.digits.iter_mut().zip(columns).for_each(|(digits, column)| digits.observe(column));
        let is_blank = |row| columns.iter().all(|column| column.is_null(row));
        let mut texts = columns.iter().filter_map(|column| column.as_string_opt::<i32>());
        self.is_misleading = self.is_misleading
            || (0..batch.num_rows()).any(is_blank)
            || texts.any(|own| {
                own.iter().flatten().any(|text| text.contains('\t') && text.contains('\n'))
            });
    }

    /// Most readers stop at 38 digits, so a wider type is only for values that need it.
    pub(crate) fn decimal_for(&self, column: usize) -> Type {
        let Digits { whole, fraction } = self.digits.get(column).copied().unwrap_or_default();
        match MAX_DECIMAL_PRECISION.checked_sub(whole).filter(|room| *room >= fraction) {
            Some(room) => Type::Decimal {
                precision: MAX_DECIMAL_PRECISION,
                scale: USUAL_SCALE.clamp(fraction, room),
            },
            None => Type::Numeric,
        }
    }
}
