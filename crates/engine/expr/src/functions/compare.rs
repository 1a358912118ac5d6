//! Comparisons, and the functions that pick among values by comparing them.

use std::{cmp::Ordering, sync::Arc};

use arrow::{
    array::*,
    compute::{self, SortOptions, kernels::cmp},
    datatypes::*,
    error::ArrowError,
};
use noetl_core::Result;
use noetl_types::{Type, interval};

use super::jsonb_sort_keys;
use crate::{
    call::{Call, List, Value},
    coerce::{self, Argument},
    registry::{Registry, Signature},
};

pub(super) type Comparison = fn(&dyn Datum, &dyn Datum) -> Result<BooleanArray, ArrowError>;

/// From this many candidates on, `IN` sorts them and searches.
const SEARCHED_CANDIDATES: usize = 16;

pub(crate) const COMPARISONS: [&str; 8] =
    ["=", "<>", "<", "<=", ">", ">=", "is_distinct", "is_not_distinct"];

const KERNELS: [Comparison; 8] =
    [cmp::eq, cmp::neq, cmp::lt, cmp::lt_eq, cmp::gt, cmp::gt_eq, cmp::distinct, cmp::not_distinct];

pub(super) fn register(registry: &mut Registry) {
    for (name, kernel) in COMPARISONS.into_iter().zip(KERNELS) {
        let typing =
            |arguments: &[Argument]| alike(arguments, 2, 2).map(|(to, _)| (to, Type::Bool));
        registry
            .generic(name, typing, move |c| Ok(Arc::new(compare(&c.args[0], &c.args[1], kernel)?)));
        for (quantifier, decisive) in [("any", true), ("all", false)] {
            registry.generic(&format!("{name} {quantifier}"), value_and_array, move |call| {
                quantified(call, decisive, &|a, b| compare(a, b, kernel))
            });
        }
    }
    let test = |arguments: &[Argument]| alike(arguments, 1, 1).map(|(to, _)| (to, Type::Bool));
    registry.generic("is_null", test, |c| Ok(Arc::new(compute::is_null(&c.args[0].array)?)));
    registry
        .generic("is_not_null", test, |c| Ok(Arc::new(compute::is_not_null(&c.args[0].array)?)));
    registry.fixed("not", &[Type::Bool], Type::Bool, |c| {
        Ok(Arc::new(compute::not(c.args[0].array.as_boolean())?))
    });
    let typing =
        |arguments: &[Argument]| alike(arguments, 2, usize::MAX).map(|(to, _)| (to, Type::Bool));
    registry.generic("in", typing, is_in);
    registry.generic(
        "nullif",
        |arguments| alike(arguments, 2, 2),
        |call| {
            let equal = compare(&call.args[0], &call.args[1], cmp::eq)?;
            Ok(compute::nullif(&call.args[0].expand(call.rows)?, &equal)?)
        },
    );
    for (name, wanted) in
        [("greatest", Some(Ordering::Greater)), ("least", Some(Ordering::Less)), ("coalesce", None)]
    {
        registry.generic(
            name,
            |arguments| alike(arguments, 1, usize::MAX),
            move |c| pick(c, wanted, ArrayRef::clone),
        );
    }
    for (name, wanted) in [("jsonb_greatest", Ordering::Greater), ("jsonb_least", Ordering::Less)] {
        registry.generic(
            name,
            |arguments| alike(arguments, 1, usize::MAX).filter(|(_, ty)| *ty == Type::Jsonb),
            move |c| pick(c, Some(wanted), |values| Arc::new(jsonb_sort_keys(values))),
        );
    }
}

fn alike(arguments: &[Argument], least: usize, most: usize) -> Option<Signature> {
    let ty = coerce::common(arguments).filter(|_| (least..=most).contains(&arguments.len()))?;
    Some((vec![ty.clone(); arguments.len()], ty))
}

pub(super) fn value_and_array(arguments: &[Argument]) -> Option<Signature> {
    let [value, array] = arguments else { return None };
    let ty = coerce::common([value, &array.element()?]).filter(|ty| ty.element().is_none())?;
    Some((vec![ty.clone(), ty.array()], Type::Bool))
}

/// Values whose Arrow order is their SQL order: one zero, one NaN, and intervals by their length.
fn comparable(array: &ArrayRef) -> ArrayRef {
    match array.data_type() {
        DataType::Float32 => Arc::new(
            array
                .as_primitive::<Float32Type>()
                .unary::<_, Float32Type>(|x| if x.is_nan() { f32::NAN } else { x + 0.0 }),
        ),
        DataType::Float64 => Arc::new(
            array
                .as_primitive::<Float64Type>()
                .unary::<_, Float64Type>(|x| if x.is_nan() { f64::NAN } else { x + 0.0 }),
        ),
        DataType::Interval(_) => Arc::new(
            array
                .as_primitive::<IntervalMonthDayNanoType>()
                .unary::<_, Decimal128Type>(interval::span),
        ),
        DataType::List(_) => {
            let (_, offsets, values, nulls) = array.as_list::<i32>().clone().into_parts();
            let values = comparable(&values);
            let field = Field::new_list_field(values.data_type().clone(), true);
            Arc::new(ListArray::new(Arc::new(field), offsets, values, nulls))
        }
        _ => array.clone(),
    }
}

/// Orders values of two arrays, with NULL last.
pub(super) fn comparator(left: &ArrayRef, right: &ArrayRef) -> Result<DynComparator> {
    let options = SortOptions { descending: false, nulls_first: false };
    Ok(make_comparator(&comparable(left), &comparable(right), options)?)
}

fn compare(left: &Value, right: &Value, kernel: Comparison) -> Result<BooleanArray> {
    if !left.array.data_type().is_nested() {
        let [left, right] = [left, right].map(|v| Value { array: comparable(&v.array), ..*v });
        return Ok(kernel(&left, &right)?);
    }
    // Arrow's kernels take no lists, so each pair becomes its ordering and zero.
    let order = comparator(&left.array, &right.array)?;
    let rows = 0..if left.scalar { right.array.len() } else { left.array.len() };
    let signs = rows
        .clone()
        .map(|row| (!left.is_null(row)).then(|| order(left.index(row), right.index(row)) as i8));
    let zeros = rows.map(|row| (!right.is_null(row)).then_some(0));
    Ok(kernel(&signs.collect::<Int8Array>(), &zeros.collect::<Int8Array>())?)
}

/// `value op ANY (array)`, which one true pair decides, or `ALL`, which one false pair decides.
pub(super) fn quantified(
    call: Call,
    decisive: bool,
    test: &dyn Fn(&Value, &Value) -> Result<BooleanArray>,
) -> Result<ArrayRef> {
    const PAIRS_AT_ONCE: usize = 1 << 16;
    let (values, list) = (&call.args[0], call.reader::<List>(1));
    let elements = call.args[1].array.as_list::<i32>().values();
    let mut verdicts: Vec<_> = (0..call.rows).map(|row| list(row).map(|_| !decisive)).collect();
    let ranges = (0..call.rows).filter_map(|row| Some((row, list(row)?.range)));
    let mut pairs = ranges.flat_map(|(row, range)| range.map(move |element| (row, element)));
    loop {
        let pairs: Vec<_> = pairs.by_ref().take(PAIRS_AT_ONCE).collect();
        if pairs.is_empty() {
            return Ok(Arc::new(BooleanArray::from(verdicts)));
        }
        let gather = |array: &ArrayRef, index: &dyn Fn(&(usize, usize)) -> usize| {
            let indices =
                UInt32Array::from_iter_values(pairs.iter().map(|pair| index(pair) as u32));
            compute::take(array, &indices, None).map(Value::column)
        };
        let left = gather(&values.array, &|pair| values.index(pair.0))?;
        let outcomes = test(&left, &gather(elements, &|pair| pair.1)?)?;
        for ((row, _), outcome) in pairs.iter().zip(&outcomes) {
            if verdicts[*row] != Some(decisive) && outcome != Some(!decisive) {
                verdicts[*row] = outcome;
            }
        }
    }
}

fn is_in(call: Call) -> Result<ArrayRef> {
    let (value, candidates) = (&Value::column(call.args[0].expand(call.rows)?), &call.args[1..]);
    if candidates.len() < SEARCHED_CANDIDATES || candidates.iter().any(|c| !c.scalar) {
        let mut found = compare(value, &candidates[0], cmp::eq)?;
        for candidate in &candidates[1..] {
            found = compute::or_kleene(&found, &compare(value, candidate, cmp::eq)?)?;
        }
        return Ok(Arc::new(found));
    }
    let candidates =
        compute::concat(&candidates.iter().map(|c| c.array.as_ref()).collect::<Vec<_>>())?;
    let (among, against) =
        (comparator(&candidates, &candidates)?, comparator(&candidates, &value.array)?);
    let mut sorted: Vec<_> = (0..candidates.len()).collect();
    sorted.sort_unstable_by(|a, b| among(*a, *b));
    call.each_row(|row| {
        let found = sorted.binary_search_by(|candidate| against(*candidate, row)).is_ok();
        Ok((!value.is_null(row) && (found || candidates.null_count() == 0)).then_some(found))
    })
}

/// Among the arguments that are not NULL: the first, or the one whose key is furthest in the wanted
/// direction.
fn pick(call: Call, wanted: Option<Ordering>, key: fn(&ArrayRef) -> ArrayRef) -> Result<ArrayRef> {
    let mut best = call.args[0].expand(call.rows)?;
    for next in &call.args[1..] {
        let order = comparator(&key(&next.array), &key(&best))?;
        let choose = |row| {
            let index = next.index(row);
            let better = !next.is_null(row) && Some(order(index, row)) == wanted;
            if better || best.is_null(row) { (1, index) } else { (0, row) }
        };
        let picks: Vec<_> = (0..call.rows).map(choose).collect();
        best = compute::interleave(&[&best, &next.array], &picks)?;
    }
    Ok(best)
}
