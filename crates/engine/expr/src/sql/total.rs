//! The running total behind an ad-hoc `sum`, `avg`, variance or deviation.

use std::sync::Arc;

use arrow::{array::*, datatypes::*};
use bigdecimal::num_bigint::BigInt;
use noetl_core::{Error, Result};
use noetl_types::{Type, interval, numeric, out_of_range};

use crate::call::{Call, Output};

pub(super) use crate::aggregate_kind::Statistic;

/// Each kind of input uses only its own fields.
#[derive(Clone, Debug, Default)]
pub(super) struct Total {
    count: i64,
    exact: i256,
    squares: BigInt,
    float: f64,
    /// The sum of the squared distances from the mean.
    deviations: f64,
    /// An interval's months and days. Its microseconds are in `exact`.
    calendar: [i64; 2],
}

fn big(value: i256) -> BigInt {
    BigInt::from_signed_bytes_le(&value.to_le_bytes())
}

impl Total {
    pub(super) fn of(exact: i256, count: i64) -> Self {
        Self { exact, count, ..Self::default() }
    }

    pub(super) fn merge(&mut self, other: &Self) -> Result<()> {
        if self.count > 0 && other.count > 0 {
            let (a, b) = (self.count as f64, other.count as f64);
            let between = self.float / a - other.float / b;
            self.deviations += a * b * between * between / (a + b);
        }
        self.deviations += other.deviations;
        self.count += other.count;
        self.float += other.float;
        self.exact =
            self.exact.checked_add(other.exact).ok_or_else(|| out_of_range(&Type::Numeric))?;
        self.squares += &other.squares;
        self.calendar = [0, 1].map(|part| self.calendar[part].saturating_add(other.calendar[part]));
        Ok(())
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let [months, days] = self.calendar;
        let words = [
            self.count,
            months,
            days,
            self.float.to_bits() as i64,
            self.deviations.to_bits() as i64,
        ];
        let words = words.map(i64::to_le_bytes);
        [words.as_flattened(), &self.exact.to_le_bytes(), &self.squares.to_signed_bytes_le()]
            .concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        let parts = bytes
            .split_first_chunk::<40>()
            .and_then(|(w, rest)| Some((w, rest.split_first_chunk()?)));
        let (words, (exact, squares)) =
            parts.ok_or_else(|| Error::internal("a total is cut short"))?;
        let word = |index: usize| i64::from_le_bytes(words.as_chunks().0[index]);
        Ok(Self {
            count: word(0),
            calendar: [word(1), word(2)],
            float: f64::from_bits(word(3) as u64),
            deviations: f64::from_bits(word(4) as u64),
            exact: i256::from_le_bytes(*exact),
            squares: BigInt::from_signed_bytes_le(squares),
        })
    }
}

/// One aggregate call.
#[derive(Clone, Debug)]
pub(super) struct StatisticCall {
    pub(super) statistic: Statistic,
    pub(super) input: Type,
    pub(super) result: Type,
}

impl StatisticCall {
    /// Hands over each value that is not NULL as a total of one.
    pub(super) fn read(
        &self,
        values: &ArrayRef,
        mut take: impl FnMut(usize, Total) -> Result<()>,
    ) -> Result<()> {
        let carrier = match &self.input {
            ty if ty.is_integer() => &Type::Int8,
            ty if ty.is_float() => &Type::Float8,
            ty => ty,
        };
        let values = noetl_types::cast(values, carrier)?;
        let one = || Total { count: 1, ..Total::default() };
        let exact = |exact: i256| match self.statistic {
            Statistic::Spread { .. } => Total { exact, squares: big(exact).pow(2), ..one() },
            _ => Total { exact, ..one() },
        };
        let total: &dyn Fn(usize) -> Total = match carrier {
            Type::Int8 => {
                let values = values.as_primitive::<Int64Type>();
                &|row| exact(i256::from_i128(values.value(row).into()))
            }
            Type::Decimal { .. } => {
                let values = values.as_primitive::<Decimal128Type>();
                &|row| exact(i256::from_i128(values.value(row)))
            }
            Type::Numeric => {
                let values = values.as_primitive::<Decimal256Type>();
                &|row| exact(values.value(row))
            }
            Type::Float8 => {
                let values = values.as_primitive::<Float64Type>();
                &|row| {
                    let float = values.value(row);
                    Total {
                        float,
                        deviations: if float.is_finite() { 0.0 } else { f64::NAN },
                        ..one()
                    }
                }
            }
            _ => {
                let values = values.as_primitive::<IntervalMonthDayNanoType>();
                &|row| {
                    let (months, days, micros) = interval::parts(values.value(row));
                    Total { calendar: [months, days], ..exact(i256::from_i128(micros.into())) }
                }
            }
        };
        (0..values.len())
            .filter(|row| values.is_valid(*row))
            .try_for_each(|row| take(row, total(row)))
    }

    pub(super) fn finish(&self, totals: &[Total]) -> Result<ArrayRef> {
        let scale = numeric::shape(&self.input).1;
        let narrow = |total: &Total, ty: &Type| {
            total
                .exact
                .to_i128()
                .and_then(|sum| i64::try_from(sum).ok())
                .ok_or_else(|| out_of_range(ty))
        };
        let array = match (&self.result, self.statistic) {
            (Type::Int8, _) => column(totals, &Type::Int8, |total| narrow(total, &Type::Int8)),
            (Type::Interval, statistic) => column(totals, &Type::Interval, |total| {
                let [months, days] = total.calendar;
                let sum = interval::new(months, days, narrow(total, &Type::Interval)?)?;
                let divisor = if statistic == Statistic::Sum { 1 } else { total.count };
                if divisor == 1 {
                    Ok(sum)
                } else {
                    interval::scaled(sum, |part| part / divisor as f64)
                }
            }),
            (Type::Float4 | Type::Float8, _) => {
                column(totals, &Type::Float8, |total| Ok(self.of_floats(total)))
            }
            (Type::Decimal { .. }, _) => column(totals, &self.result, |total| {
                Ok(numeric::checked(Some(total.exact), &self.result)?.as_i128())
            }),
            (_, statistic) => column(totals, &Type::Numeric, |total| match statistic {
                Statistic::Sum => numeric::from_scaled(total.exact, scale).map(Some),
                Statistic::Average => numeric::average(total.exact, scale, total.count).map(Some),
                Statistic::Spread { sample, root } => numeric::variance(
                    total.count,
                    &big(total.exact),
                    &total.squares,
                    scale,
                    sample,
                    root,
                ),
            }),
        };
        noetl_types::cast(&array?, &self.result)
    }

    fn of_floats(&self, total: &Total) -> Option<f64> {
        let value = match self.statistic {
            Statistic::Sum => total.float,
            Statistic::Average => total.float / total.count as f64,
            Statistic::Spread { sample: true, .. } if total.count == 1 => return None,
            Statistic::Spread { sample, root } => {
                let variance = total.deviations / (total.count - i64::from(sample)) as f64;
                if root { variance.sqrt() } else { variance }
            }
        };
        Some(if value.is_nan() { f64::NAN } else { value })
    }
}

/// A value for each total, and NULL for one of no rows.
fn column<O: Output>(
    totals: &[Total],
    ty: &Type,
    value: impl Fn(&Total) -> Result<O>,
) -> Result<ArrayRef> {
    let call = Call { args: &[], rows: totals.len(), result: ty };
    call.each_row(|row| (totals[row].count > 0).then(|| value(&totals[row])).transpose())
}

pub(super) fn encode_all(totals: &[Total]) -> ArrayRef {
    Arc::new(BinaryArray::from_iter_values(totals.iter().map(Total::encode)))
}
