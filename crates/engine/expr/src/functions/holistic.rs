//! The last step of the aggregates that need all of a group's values, such as a percentile. The
//! planner gives them those values as an array.

use arrow::{
    array::{Array, ArrayRef, AsArray, Float64Array, UInt32Array},
    compute,
    datatypes::{Float64Type, IntervalMonthDayNanoType},
};
use noetl_core::Result;
use noetl_types::{
    Type::{self, Bool, Float8, Int4, Int8, Interval, Jsonb, Text},
    interval,
};

use super::{compare::comparator, data_error, jsonb_sort_keys};
use crate::{
    call::{Call, List, lists},
    coerce::Argument,
    registry::{Registry, Signature},
};

pub(super) fn register(registry: &mut Registry) {
    let is_measurable = |ty: &Type| {
        if ty.is_number() { Some(Float8) } else { (*ty == Interval).then_some(Interval) }
    };
    registry.generic("percentile_cont_of", move |a| percentile_types(a, is_measurable), continuous);
    registry.generic(
        "percentile_disc_of",
        |a| percentile_types(a, |ty| Some(ty.clone())),
        discrete,
    );
    let mode_types = |arguments: &[Argument]| {
        let array = arguments.first()?.ty()?;
        Some((vec![array.clone(), Bool], array.element()?.clone()))
    };
    registry.generic("mode_of", mode_types, mode);
    registry.fixed("regression_of", &[Text, Float8.array(), Float8.array()], Float8, |c| {
        c.map(|(name, ys, xs): (&str, List, List)| Ok(regression(name, &ys, &xs)))
    });
    registry.fixed("ntile_of", &[Int8, Int8, Int4], Int4, |c| c.map(bucket));
    // A recursion would otherwise round each step to the scale of its first rows.
    registry.generic(
        "unconstrained",
        |arguments| {
            let ty = Some(arguments.first()?.or_text())
                .filter(|ty| !ty.is_decimal())
                .unwrap_or(Type::Numeric);
            Some((vec![ty.clone()], ty))
        },
        |c| Ok(c.args[0].array.clone()),
    );
    // Unlike a failed expression, which is NULL in a view, it has a node to itself that it fails.
    registry.fixed("check_recursion", &[Int4, Int4], Bool, |c| {
        c.map(|(depth, most): (i32, i32)| match depth > most {
            true => Err(data_error(
                "54001",
                format!("its recursion goes on for more than {most} steps"),
            )),
            false => Ok(false),
        })
    });
}

/// The values, whether they are sorted downwards, and a fraction or an array of them.
fn percentile_types(
    arguments: &[Argument],
    element: impl Fn(&Type) -> Option<Type>,
) -> Option<Signature> {
    let [values, _, fraction] = arguments else { return None };
    let element = element(values.ty()?.element()?)?;
    Some(match fraction.ty().and_then(Type::element) {
        Some(_) => (vec![element.clone().array(), Bool, Float8.array()], element.array()),
        None => (vec![element.clone().array(), Bool, Float8], element),
    })
}

fn values<'a>(call: Call<'a>) -> &'a ArrayRef {
    call.args[0].array.as_list::<i32>().values()
}

/// Calls `visit` for each row with the places of its values in their order, less the NULLs.
fn for_each_sorted(
    call: Call,
    mut visit: impl FnMut(usize, &[usize], &dyn Fn(usize, usize) -> bool) -> Result<()>,
) -> Result<()> {
    let (list, is_descending, values) =
        (call.reader::<List>(0), call.reader::<bool>(1), values(call));
    let keys = match Type::from_arrow(values.data_type())? {
        Jsonb => std::sync::Arc::new(jsonb_sort_keys(values)),
        _ => values.clone(),
    };
    let order = comparator(&keys, &keys)?;
    for row in 0..call.rows {
        let all = list(row).into_iter().flat_map(|list| list.range);
        let mut places: Vec<_> = all.filter(|at| values.is_valid(*at)).collect();
        places.sort_unstable_by(|a, b| order(*a, *b));
        if is_descending(row) == Some(true) {
            places.reverse();
        }
        visit(row, &places, &|a, b| order(a, b).is_eq())?;
    }
    Ok(())
}

/// What `pick` makes of each fraction, and how many fractions each row has if they are an array.
type Picks<T> = (Vec<Option<T>>, Vec<Option<usize>>);

fn percentiles<T>(call: Call, pick: impl Fn(&[usize], f64) -> T) -> Result<Picks<T>> {
    let (mut picks, mut lengths, given) = (Vec::new(), Vec::new(), &call.args[2]);
    let several = given.array.as_list_opt::<i32>();
    let fractions =
        several.map_or(&given.array, |lists| lists.values()).as_primitive::<Float64Type>();
    for_each_sorted(call, |row, places, _| {
        let at = given.index(row);
        let is_null = places.is_empty() || given.is_null(row);
        let range = several.map_or(at..at + 1, |lists| {
            if is_null { 0..0 } else { noetl_types::element_range(lists, at) }
        });
        lengths.push((!is_null).then_some(range.len()));
        for fraction in range.map(|at| fractions.is_valid(at).then(|| fractions.value(at))) {
            if let Some(wrong) = fraction.filter(|fraction| !(0.0..=1.0).contains(fraction)) {
                return Err(data_error(
                    "22003",
                    format!("percentile value {wrong} is not between 0 and 1"),
                ));
            }
            picks.push(fraction.filter(|_| !is_null).map(|fraction| pick(places, fraction)));
        }
        Ok(())
    })?;
    Ok((picks, lengths))
}

fn shaped(call: Call, results: ArrayRef, lengths: &[Option<usize>]) -> Result<ArrayRef> {
    if call.result.element().is_some() { lists(results, lengths) } else { Ok(results) }
}

fn discrete(call: Call) -> Result<ArrayRef> {
    let pick = |places: &[usize], fraction: f64| {
        places[((fraction * places.len() as f64).ceil() as usize).max(1) - 1] as u32
    };
    let (picks, lengths) = percentiles(call, pick)?;
    shaped(call, compute::take(values(call), &UInt32Array::from(picks), None)?, &lengths)
}

fn continuous(call: Call) -> Result<ArrayRef> {
    let (picks, lengths) = percentiles(call, |places, fraction| {
        let position = fraction * (places.len() - 1) as f64;
        (places[position.floor() as usize], places[position.ceil() as usize], position.fract())
    })?;
    let Some(spans) = values(call).as_primitive_opt::<IntervalMonthDayNanoType>() else {
        let numbers = values(call).as_primitive::<Float64Type>().values();
        let between = |(low, high, share): (usize, usize, f64)| match low == high {
            true => numbers[low],
            false => numbers[low] + (numbers[high] - numbers[low]) * share,
        };
        let results: Float64Array = picks.into_iter().map(|pick| pick.map(between)).collect();
        return shaped(call, std::sync::Arc::new(results), &lengths);
    };
    let between = |(low, high, share): (usize, usize, f64)| {
        let (low, high) = (interval::parts(spans.value(low)), interval::parts(spans.value(high)));
        let gap = interval::new(high.0 - low.0, high.1 - low.1, high.2 - low.2)?;
        let step = interval::parts(interval::scaled(gap, |part| part * share)?);
        interval::new(low.0 + step.0, low.1 + step.1, low.2 + step.2)
    };
    let each = Call { rows: picks.len(), result: &Interval, ..call };
    shaped(call, each.each_row(|at| picks[at].map(between).transpose())?, &lengths)
}

/// Of the commonest values, the first in the order.
fn mode(call: Call) -> Result<ArrayRef> {
    let mut picks = Vec::new();
    for_each_sorted(call, |_, places, is_same| {
        let commonest = places.chunk_by(|a, b| is_same(*a, *b)).rev().max_by_key(|run| run.len());
        picks.push(commonest.map(|run| run[0] as u32));
        Ok(())
    })?;
    Ok(compute::take(values(call), &UInt32Array::from(picks), None)?)
}

/// `corr` and its kin. The two arrays are in the same order.
fn regression(name: &str, ys: &List, xs: &List) -> Option<f64> {
    let [all_y, all_x] = [ys, xs].map(|list| list.elements.as_primitive::<Float64Type>());
    let places = ys
        .range
        .clone()
        .zip(xs.range.clone())
        .filter(|(y, x)| all_y.is_valid(*y) && all_x.is_valid(*x));
    let pairs: Vec<_> = places.map(|(y, x)| (all_y.value(y), all_x.value(x))).collect();
    // Measured from the first pair, so that equal values have no spread at all.
    let (count, origin) = (pairs.len() as f64, *pairs.first()?);
    let sum = |term: &dyn Fn(f64, f64) -> f64| {
        pairs.iter().map(|(y, x)| term(y - origin.0, x - origin.1)).sum::<f64>()
    };
    let (dy, dx) = (sum(&|y, _| y) / count, sum(&|_, x| x) / count);
    let (syy, sxx) = (sum(&|y, _| (y - dy) * (y - dy)), sum(&|_, x| (x - dx) * (x - dx)));
    let (sxy, mean_y, mean_x) = (sum(&|y, x| (y - dy) * (x - dx)), origin.0 + dy, origin.1 + dx);
    let varying = |spread: f64| Some(spread).filter(|spread| *spread != 0.0);
    Some(match name {
        "corr" => sxy / (varying(sxx)? * varying(syy)?).sqrt(),
        "covar_pop" => sxy / count,
        "covar_samp" => sxy / varying(count - 1.0)?,
        "regr_avgx" => mean_x,
        "regr_avgy" => mean_y,
        "regr_sxx" => sxx,
        "regr_syy" => syy,
        "regr_sxy" => sxy,
        "regr_slope" => sxy / varying(sxx)?,
        "regr_intercept" => mean_y - mean_x * sxy / varying(sxx)?,
        _ => varying(sxx).map(|sxx| if syy == 0.0 { 1.0 } else { sxy * sxy / (sxx * syy) })?,
    })
}

/// The first buckets each take one of the rows that are left over.
fn bucket((number, rows, buckets): (i64, i64, i32)) -> Result<i32> {
    if buckets <= 0 {
        return Err(data_error("22014", "argument of ntile must be greater than zero"));
    }
    let (size, larger, before) = (rows / i64::from(buckets), rows % i64::from(buckets), number - 1);
    let in_larger = larger * (size + 1);
    Ok(1 + if before < in_larger {
        before / (size + 1)
    } else {
        larger + (before - in_larger) / size.max(1)
    } as i32)
}
