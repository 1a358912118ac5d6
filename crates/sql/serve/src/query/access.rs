//! What a query's filters say about the rows that it needs: a list of keys, ranges of the key, or
//! ranges of any column.
//!
//! Each answer holds every row that can pass, and perhaps more. The filters are still applied.

use std::{collections::HashSet, ops::RangeInclusive};

use arrow::{array::ArrayRef, datatypes::DataType};
use datafusion::{
    common::{DFSchema, ScalarValue},
    logical_expr::{BinaryExpr, Expr, Operator},
};
use noetl_expr::Evaluator;
use noetl_tables::KeyRanges;
use noetl_types::Type;

use crate::catalog::Stored;

/// With more keys than this, a scan is as good.
const MAX_KEYS: usize = 100_000;
/// Up to this many keys, a range of integers is looked up one by one. That beats searching every
/// vnode for it.
const MAX_COUNTED_KEYS: usize = 1024;

/// The values that filters leave one column. `None` is no limit.
#[derive(Clone, Default)]
struct Allowed {
    values: Option<HashSet<ScalarValue>>,
    /// Both are inclusive.
    least: Option<ScalarValue>,
    greatest: Option<ScalarValue>,
}

fn lesser(a: ScalarValue, b: ScalarValue) -> ScalarValue {
    if b < a { b } else { a }
}

fn greater(a: ScalarValue, b: ScalarValue) -> ScalarValue {
    if b > a { b } else { a }
}

impl Allowed {
    fn one(value: ScalarValue) -> Self {
        let bound = Some(value.clone());
        Self { values: Some([value].into()), least: bound.clone(), greatest: bound }
    }

    fn and(self, other: Self) -> Self {
        Self {
            values: self.values.into_iter().chain(other.values).min_by_key(HashSet::len),
            least: self.least.into_iter().chain(other.least).reduce(greater),
            greatest: self.greatest.into_iter().chain(other.greatest).reduce(lesser),
        }
    }

    fn or(self, other: Self) -> Self {
        let values = self.values.zip(other.values).map(|(mut values, more)| {
            values.extend(more);
            values
        });
        Self {
            values,
            least: self.least.zip(other.least).map(|(a, b)| lesser(a, b)),
            greatest: self.greatest.zip(other.greatest).map(|(a, b)| greater(a, b)),
        }
    }

    fn by(filter: &Expr, name: &str, of: &DataType) -> Self {
        let is_column = |expr: &Expr| matches!(expr, Expr::Column(column) if column.name == name);
        let value = |expr| constant(expr).filter(|v| v.data_type() == *of && !v.is_null());
        let compared = |op, expr| {
            Some(match op {
                Operator::Eq => Self::one(value(expr)?),
                Operator::Gt | Operator::GtEq => Self { least: value(expr), ..Self::default() },
                Operator::Lt | Operator::LtEq => Self { greatest: value(expr), ..Self::default() },
                _ => return None,
            })
        };
        let allowed = match filter {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
                Operator::And => Some(Self::by(left, name, of).and(Self::by(right, name, of))),
                Operator::Or => Some(Self::by(left, name, of).or(Self::by(right, name, of))),
                _ if is_column(left) => compared(*op, right),
                _ if is_column(right) => op.swap().and_then(|op| compared(op, left)),
                _ => None,
            },
            Expr::InList(list) if !list.negated && is_column(&list.expr) => {
                let each = list.list.iter().map(|item| value(item).map(Self::one));
                each.reduce(|all, one| Some(all?.or(one?))).flatten()
            }
            _ => None,
        };
        allowed.unwrap_or_default()
    }

    fn integer_range(&self) -> Option<RangeInclusive<i64>> {
        let integer = |bound: &Option<ScalarValue>| {
            Some(noetl_state::as_integers(&bound.as_ref()?.to_array().ok()?)?.value(0))
        };
        match (integer(&self.least), integer(&self.greatest)) {
            (None, None) => None,
            (least, greatest) => Some(least.unwrap_or(i64::MIN)..=greatest.unwrap_or(i64::MAX)),
        }
    }

    /// Every integer between the bounds, if they are at most `most`.
    fn counted(&self, most: usize) -> Option<Vec<ScalarValue>> {
        let (least, _) = self.least.as_ref().zip(self.greatest.as_ref())?;
        let value: fn(i64) -> ScalarValue = match least {
            ScalarValue::Int16(_) => |n| ScalarValue::Int16(Some(n as i16)),
            ScalarValue::Int32(_) => |n| ScalarValue::Int32(Some(n as i32)),
            ScalarValue::Int64(_) => |n| ScalarValue::Int64(Some(n)),
            ScalarValue::Date32(_) => |n| ScalarValue::Date32(Some(n as i32)),
            _ => return None,
        };
        let range = self.integer_range()?;
        let count = range.end().checked_sub(*range.start())?.checked_add(1)?;
        (1..=most as i64).contains(&count).then(|| range.map(value).collect())
    }
}

/// The value of an expression that uses no column and is the same each time.
fn constant(expr: &Expr) -> Option<ScalarValue> {
    if let Some(literal) = expr.as_literal() {
        return Some(literal.clone());
    }
    let lowered =
        noetl_expr::lower(Some(expr).filter(|e| !e.any_column_refs())?, &DFSchema::empty());
    let value = Evaluator::new(&lowered.ok()?).ok()?.evaluate(&[], 1).ok()?;
    ScalarValue::try_from_array(&value, 0).ok()
}

/// Every way to take one value from each list, as columns.
fn combinations(lists: &[Vec<ScalarValue>]) -> Option<Vec<ArrayRef>> {
    let (count, mut stride) = (lists.iter().map(Vec::len).product(), 1);
    let columns = lists.iter().map(|list| {
        let values = (0..count).map(|row| list[row / stride % list.len()].clone());
        let column = ScalarValue::iter_to_array(values).ok();
        stride *= list.len();
        column
    });
    columns.collect()
}

/// DataFusion does not compare values of the other types as their keys sort.
pub(crate) fn is_searchable(ty: &Type) -> bool {
    !ty.is_float() && !matches!(ty, Type::Interval | Type::Array(_))
}

pub(super) struct Access<'a> {
    pub stored: &'a Stored,
    pub filters: &'a [Expr],
}

impl Access<'_> {
    fn allowed(&self, column: usize) -> Allowed {
        let ty = &self.stored.types[column];
        if !is_searchable(ty) {
            return Allowed::default();
        }
        let field = self.stored.arrow.field(column);
        let each = self.filters.iter().map(|f| Allowed::by(f, field.name(), field.data_type()));
        let allowed = each.fold(Allowed::default(), Allowed::and);
        match ty {
            Type::Jsonb => Allowed { values: allowed.values, ..Allowed::default() },
            _ => allowed,
        }
    }

    /// The values of as many of the key's leading columns as have few.
    fn leading_values(&self) -> Vec<Vec<ScalarValue>> {
        let (mut lists, mut count) = (Vec::new(), 1);
        for (position, column) in self.stored.key.iter().enumerate() {
            let allowed = self.allowed(*column);
            let list = match allowed.values {
                Some(values) => Some(Vec::from_iter(values)),
                // Counting through an earlier column would only multiply the ranges to search.
                None if position + 1 == self.stored.key.len() => {
                    allowed.counted(MAX_COUNTED_KEYS / count)
                }
                None => None,
            };
            let Some(list) = list.filter(|list| list.len() * count <= MAX_KEYS) else { break };
            count *= list.len();
            lists.push(list);
        }
        lists
    }

    /// Every key that can pass, as the key's columns, if they are few.
    pub(super) fn keys(&self) -> Option<Vec<ArrayRef>> {
        let lists = self.leading_values();
        (lists.len() == self.stored.primary_key()?.len()).then(|| combinations(&lists))?
    }

    pub(super) fn key_ranges(&self) -> Option<KeyRanges> {
        let lists = self.leading_values();
        let next = self
            .stored
            .key
            .get(lists.len())
            .map(|column| self.allowed(*column))
            .unwrap_or_default();
        let [least, greatest] = [next.least, next.greatest].map(|bound| bound?.to_array().ok());
        let narrows = !lists.is_empty() || least.is_some() || greatest.is_some();
        narrows.then(|| Some(KeyRanges { prefixes: combinations(&lists)?, least, greatest }))?
    }

    pub(super) fn column_ranges(&self) -> Vec<(usize, RangeInclusive<i64>)> {
        let named = self.filters.iter().flat_map(Expr::column_refs);
        let columns: HashSet<_> = named.filter_map(|c| self.stored.find_column(&c.name)).collect();
        columns.into_iter().filter_map(|c| Some((c, self.allowed(c).integer_range()?))).collect()
    }
}
