//! An ad-hoc `sum` or `avg` of integers or `numeric(p,s)`, which needs only a sum and a count.

use std::sync::Arc;

use arrow::{
    array::{
        Array, ArrayRef, ArrowPrimitiveType, AsArray, BooleanArray, Decimal256Array, Int64Array,
    },
    datatypes::{
        DataType, Decimal128Type, Decimal256Type, Field, FieldRef, Int16Type, Int32Type, Int64Type,
        i256,
    },
};
use datafusion::{
    common::{Result, ScalarValue},
    logical_expr::{Accumulator, EmitTo, GroupsAccumulator},
};
use noetl_types::Type;

use super::{
    error::external,
    total::{Statistic, StatisticCall, Total},
};

/// How many totals are turned into results at a time, since a `Total` is large.
const FINISHED_AT_ONCE: usize = 4096;

/// The sum and count of each group. Fewer than 2^63 values of 128 bits cannot overflow a sum.
#[derive(Debug)]
pub(super) struct ExactSums {
    call: StatisticCall,
    groups: Vec<(i256, i64)>,
}

impl ExactSums {
    /// `None` for a call that needs more.
    pub(super) fn new(call: &StatisticCall) -> Option<Self> {
        let is_exact = call.input.is_integer() || matches!(call.input, Type::Decimal { .. });
        (is_exact && matches!(call.statistic, Statistic::Sum | Statistic::Average))
            .then(|| Self { call: call.clone(), groups: Vec::new() })
    }

    pub(super) fn state_fields(name: &str) -> Vec<FieldRef> {
        let parts = [("sum", Decimal256Type::DATA_TYPE), ("count", DataType::Int64)];
        parts.map(|(part, ty)| Arc::new(Field::new(format!("{name}[{part}]"), ty, true))).into()
    }

    fn add(
        &mut self,
        values: &ArrayRef,
        filter: Option<&BooleanArray>,
        groups: impl Fn(usize) -> usize,
    ) -> Result<()> {
        // DataFusion's own functions, such as `row_number`, give Arrow types that are not ours.
        let values = &noetl_types::cast(values, &self.call.input).map_err(external)?;
        match self.call.input {
            Type::Int2 => self.add_typed::<Int16Type>(values, filter, groups),
            Type::Int4 => self.add_typed::<Int32Type>(values, filter, groups),
            Type::Int8 => self.add_typed::<Int64Type>(values, filter, groups),
            _ => self.add_typed::<Decimal128Type>(values, filter, groups),
        }
        Ok(())
    }

    fn add_typed<T: ArrowPrimitiveType<Native: Into<i128>>>(
        &mut self,
        values: &ArrayRef,
        filter: Option<&BooleanArray>,
        groups: impl Fn(usize) -> usize,
    ) {
        let values = values.as_primitive::<T>();
        let takes_all = filter.is_none() && values.null_count() == 0;
        let passes = |row| filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row));
        for (row, value) in values.values().iter().enumerate() {
            if takes_all || values.is_valid(row) && passes(row) {
                let (sum, count) = &mut self.groups[groups(row)];
                *sum = sum.wrapping_add(i256::from_i128((*value).into()));
                *count += 1;
            }
        }
    }

    fn merge(&mut self, states: &[ArrayRef], groups: impl Fn(usize) -> usize) {
        let sums = states[0].as_primitive::<Decimal256Type>().values();
        let counts = states[1].as_primitive::<Int64Type>().values();
        for (row, (more, rows)) in sums.iter().zip(counts).enumerate() {
            let (sum, count) = &mut self.groups[groups(row)];
            (*sum, *count) = (sum.wrapping_add(*more), *count + rows);
        }
    }

    fn states(groups: &[(i256, i64)]) -> Vec<ArrayRef> {
        vec![
            Arc::new(Decimal256Array::from_iter_values(groups.iter().map(|group| group.0))),
            Arc::new(Int64Array::from_iter_values(groups.iter().map(|group| group.1))),
        ]
    }

    fn results(&self, groups: &[(i256, i64)]) -> Result<ArrayRef> {
        let finish = |groups: &[(i256, i64)]| {
            let totals: Vec<_> = groups.iter().map(|&(sum, count)| Total::of(sum, count)).collect();
            self.call.finish(&totals).map_err(external)
        };
        if groups.len() <= FINISHED_AT_ONCE {
            return finish(groups);
        }
        let parts = groups.chunks(FINISHED_AT_ONCE).map(finish).collect::<Result<Vec<_>>>()?;
        Ok(arrow::compute::concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
    }

    /// For a query with no `GROUP BY`.
    pub(super) fn of_one_group(self) -> Box<dyn Accumulator> {
        Box::new(Self { groups: vec![Default::default()], ..self })
    }
}

impl GroupsAccumulator for ExactSums {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.groups.resize(group_count, Default::default());
        self.add(&values[0], filter, |row| groups[row])
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.groups.resize(count, Default::default());
        self.merge(states, |row| groups[row]);
        Ok(())
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let groups = vec![Default::default(); values[0].len()];
        let mut alone = Self { call: self.call.clone(), groups };
        alone.add(&values[0], filter, |row| row)?;
        Ok(Self::states(&alone.groups))
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(Self::states(&emit.take_needed(&mut self.groups)))
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let groups = emit.take_needed(&mut self.groups);
        self.results(&groups)
    }

    fn size(&self) -> usize {
        self.groups.capacity() * size_of::<(i256, i64)>()
    }
}

impl Accumulator for ExactSums {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.add(&values[0], None, |_| 0)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.merge(states, |_| 0);
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Self::states(&self.groups).iter().map(|part| ScalarValue::try_from_array(part, 0)).collect()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.results(&self.groups)?, 0)
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}
