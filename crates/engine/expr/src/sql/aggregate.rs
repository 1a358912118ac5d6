//! Aggregates for ad-hoc queries, where DataFusion's own differ from PostgreSQL's.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, LazyLock},
};

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray},
    datatypes::{DataType, Field, FieldRef},
};
use datafusion::{
    common::{Result as DfResult, ScalarValue},
    functions_aggregate::string_agg::string_agg_udaf,
    logical_expr::{
        Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature,
        Volatility,
        function::{AccumulatorArgs, StateFieldsArgs},
        utils::AggregateOrderSensitivity,
    },
};
use noetl_core::Result;
use noetl_types::Type;

use super::{
    error::external,
    exact_sums::ExactSums,
    key_bytes::keys,
    total::{StatisticCall, Total, encode_all},
};
use crate::aggregate_kind::{AGGREGATES, AggregateKind, Statistic, aggregate_type};

static ONE_ARGUMENT: LazyLock<Signature> =
    LazyLock::new(|| Signature::any(1, Volatility::Immutable));
static TWO_TEXTS: LazyLock<Signature> =
    LazyLock::new(|| Signature::exact(vec![DataType::Utf8; 2], Volatility::Immutable));

pub(super) fn functions() -> Vec<Arc<AggregateUDF>> {
    let own = |(name, kind)| match kind {
        AggregateKind::Statistic(statistic) => {
            Some(Arc::new(StatisticFunction { name, statistic }.into()))
        }
        AggregateKind::Concatenation => Some(Arc::new(StringAgg.into())),
        _ => None,
    };
    AGGREGATES.iter().copied().filter_map(own).collect()
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct StatisticFunction {
    name: &'static str,
    statistic: Statistic,
}

impl StatisticFunction {
    fn measure(&self, input: &DataType) -> DfResult<StatisticCall> {
        let input = if input.is_null() {
            Type::Float8
        } else {
            Type::from_arrow(input).map_err(external)?
        };
        let result = aggregate_type(self.name, std::slice::from_ref(&input)).map_err(external)?;
        Ok(StatisticCall { statistic: self.statistic, input, result })
    }
}

impl AggregateUDFImpl for StatisticFunction {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &ONE_ARGUMENT
    }

    fn return_type(&self, arguments: &[DataType]) -> DfResult<DataType> {
        Ok(self.measure(&arguments[0])?.result.arrow())
    }

    fn state_fields(&self, args: StateFieldsArgs) -> DfResult<Vec<FieldRef>> {
        let measure = self.measure(args.input_fields[0].data_type())?;
        if !args.is_distinct && ExactSums::new(&measure).is_some() {
            return Ok(ExactSums::state_fields(args.name));
        }
        let ty = match args.is_distinct {
            true => DataType::new_list(args.input_fields[0].data_type().clone(), true),
            false => DataType::Binary,
        };
        Ok(vec![Arc::new(Field::new(format!("{}[total]", args.name), ty, true))])
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, args: AccumulatorArgs) -> DfResult<Box<dyn Accumulator>> {
        let input = args.expr_fields[0].data_type().clone();
        let measure = self.measure(&input)?;
        Ok(match args.is_distinct {
            true => Box::new(DistinctValues { measure, input, values: HashMap::new(), bytes: 0 }),
            false => match ExactSums::new(&measure) {
                Some(sums) => sums.of_one_group(),
                None => Box::new(Frame::new(measure, false)),
            },
        })
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> DfResult<Box<dyn Accumulator>> {
        match args.is_distinct {
            true => self.accumulator(args),
            false => Ok(Box::new(Frame::new(self.measure(args.expr_fields[0].data_type())?, true))),
        }
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        !args.is_distinct
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> DfResult<Box<dyn GroupsAccumulator>> {
        let measure = self.measure(args.expr_fields[0].data_type())?;
        Ok(match ExactSums::new(&measure) {
            Some(sums) => Box::new(sums),
            None => Box::new(Groups { measure, totals: Vec::new() }),
        })
    }
}

struct Groups {
    measure: StatisticCall,
    totals: Vec<Total>,
}

fn passes(filter: Option<&BooleanArray>, row: usize) -> bool {
    filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row))
}

impl GroupsAccumulator for Groups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> DfResult<()> {
        self.totals.resize_with(group_count, Total::default);
        let add = |row, one| {
            if passes(filter, row) { self.totals[groups[row]].merge(&one) } else { Ok(()) }
        };
        self.measure.read(&values[0], add).map_err(external)
    }

    fn merge_batch(
        &mut self,
        states: &[ArrayRef],
        groups: &[usize],
        group_count: usize,
    ) -> DfResult<()> {
        self.totals.resize_with(group_count, Total::default);
        let mut states = states[0].as_binary::<i32>().iter().zip(groups);
        let merge = |(state, group): (Option<&[u8]>, &usize)| {
            state.map_or(Ok(()), |state| self.totals[*group].merge(&Total::decode(state)?))
        };
        states.try_for_each(merge).map_err(external)
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> DfResult<Vec<ArrayRef>> {
        let mut alone = Self { measure: self.measure.clone(), totals: Vec::new() };
        let rows = values[0].len();
        alone.update_batch(values, &(0..rows).collect::<Vec<_>>(), filter, rows)?;
        alone.state(EmitTo::All)
    }

    fn state(&mut self, emit: EmitTo) -> DfResult<Vec<ArrayRef>> {
        Ok(vec![encode_all(&emit.take_needed(&mut self.totals))])
    }

    fn evaluate(&mut self, emit: EmitTo) -> DfResult<ArrayRef> {
        self.measure.finish(&emit.take_needed(&mut self.totals)).map_err(external)
    }

    fn size(&self) -> usize {
        self.totals.capacity() * size_of::<Total>()
    }
}

/// One group, or a window frame. A sliding frame is a queue made of two stacks, so that a row leaves
/// without being subtracted and a float total cannot drift.
#[derive(Debug)]
struct Frame {
    measure: StatisticCall,
    sliding: bool,
    /// The oldest rows, oldest last, each with the total of itself and those below it.
    leaving: Vec<Total>,
    arrived: Vec<Total>,
    arrived_total: Total,
}

impl Frame {
    fn new(measure: StatisticCall, sliding: bool) -> Self {
        Self {
            measure,
            sliding,
            leaving: Vec::new(),
            arrived: Vec::new(),
            arrived_total: Total::default(),
        }
    }

    fn value(&self) -> Result<ArrayRef> {
        let mut total = self.leaving.last().cloned().unwrap_or_default();
        total.merge(&self.arrived_total)?;
        self.measure.finish(&[total])
    }
}

impl Accumulator for Frame {
    fn update_batch(&mut self, values: &[ArrayRef]) -> DfResult<()> {
        let add = |_, one: Total| {
            self.arrived_total.merge(&one)?;
            self.arrived.extend(self.sliding.then_some(one));
            Ok(())
        };
        self.measure.read(&values[0], add).map_err(external)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> DfResult<()> {
        for _ in values[0].logical_null_count()..values[0].len() {
            if self.leaving.is_empty() {
                let mut total = Total::default();
                while let Some(one) = self.arrived.pop() {
                    total.merge(&one).map_err(external)?;
                    self.leaving.push(total.clone());
                }
                self.arrived_total = Total::default();
            }
            self.leaving.pop();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        self.sliding
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> DfResult<()> {
        let mut states = states[0].as_binary::<i32>().iter().flatten();
        states
            .try_for_each(|state| self.arrived_total.merge(&Total::decode(state)?))
            .map_err(external)
    }

    fn state(&mut self) -> DfResult<Vec<ScalarValue>> {
        Ok(vec![ScalarValue::Binary(Some(self.arrived_total.encode()))])
    }

    fn evaluate(&mut self) -> DfResult<ScalarValue> {
        ScalarValue::try_from_array(&self.value().map_err(external)?, 0)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + (self.leaving.capacity() + self.arrived.capacity()) * size_of::<Total>()
    }
}

#[derive(Debug)]
struct DistinctValues {
    measure: StatisticCall,
    input: DataType,
    /// By their keys, which equal values share.
    values: HashMap<Vec<u8>, ScalarValue>,
    bytes: usize,
}

impl Accumulator for DistinctValues {
    fn update_batch(&mut self, values: &[ArrayRef]) -> DfResult<()> {
        if self.input.is_null() {
            return Ok(());
        }
        for (row, key) in keys(&values[0]).map_err(external)?.iter().enumerate() {
            if let Some(Entry::Vacant(entry)) = key.map(|key| self.values.entry(key.to_vec())) {
                let value = ScalarValue::try_from_array(&values[0], row)?;
                self.bytes += entry.key().len() + value.size();
                entry.insert(value);
            }
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> DfResult<()> {
        states[0]
            .as_list::<i32>()
            .iter()
            .flatten()
            .try_for_each(|values| self.update_batch(&[values]))
    }

    fn state(&mut self) -> DfResult<Vec<ScalarValue>> {
        let values: Vec<_> = self.values.values().cloned().collect();
        Ok(vec![ScalarValue::List(ScalarValue::new_list_nullable(&values, &self.input))])
    }

    fn evaluate(&mut self) -> DfResult<ScalarValue> {
        let mut frame = Frame::new(self.measure.clone(), false);
        frame.update_batch(&[self.state()?[0].to_array()?.as_list::<i32>().value(0)])?;
        frame.evaluate()
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.bytes
    }
}

/// DataFusion's, but giving text. Its own gives a long string, which here means `jsonb`.
#[derive(Debug, PartialEq, Eq, Hash)]
struct StringAgg;

impl AggregateUDFImpl for StringAgg {
    fn name(&self) -> &str {
        "string_agg"
    }

    fn signature(&self) -> &Signature {
        &TWO_TEXTS
    }

    fn return_type(&self, _: &[DataType]) -> DfResult<DataType> {
        Ok(DataType::Utf8)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> DfResult<Vec<FieldRef>> {
        string_agg_udaf().state_fields(args)
    }

    fn accumulator(&self, args: AccumulatorArgs) -> DfResult<Box<dyn Accumulator>> {
        Ok(Box::new(AsText(string_agg_udaf().accumulator(args)?)))
    }
}

#[derive(Debug)]
struct AsText(Box<dyn Accumulator>);

impl Accumulator for AsText {
    fn update_batch(&mut self, values: &[ArrayRef]) -> DfResult<()> {
        self.0.update_batch(values)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> DfResult<()> {
        self.0.merge_batch(states)
    }

    fn state(&mut self) -> DfResult<Vec<ScalarValue>> {
        self.0.state()
    }

    fn evaluate(&mut self) -> DfResult<ScalarValue> {
        self.0.evaluate()?.cast_to(&DataType::Utf8)
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}
