//! Declares each aggregate. Planners and operators go by its kind, and never by its name.

use noetl_core::Result;
use noetl_types::{MAX_DECIMAL_PRECISION, Type};

use self::AggregateKind as Kind;
use crate::{coerce::Argument, registry};

/// A sum keeps its input's scale where this many digits are left for it to grow into.
const GROWTH_DIGITS: u8 = 24;

pub(crate) const AGGREGATES: &[(&str, Kind)] = &[
    ("count", Kind::Count),
    ("sum", Kind::Statistic(Statistic::Sum)),
    ("avg", Kind::Statistic(Statistic::Average)),
    ("var_samp", Kind::Statistic(Statistic::Spread { sample: true, root: false })),
    ("var_pop", Kind::Statistic(Statistic::Spread { sample: false, root: false })),
    ("stddev_samp", Kind::Statistic(Statistic::Spread { sample: true, root: true })),
    ("stddev_pop", Kind::Statistic(Statistic::Spread { sample: false, root: true })),
    ("bool_and", Kind::Truths(Combine::All)),
    ("bool_or", Kind::Truths(Combine::Any)),
    ("bit_and", Kind::Bits(Combine::All)),
    ("bit_or", Kind::Bits(Combine::Any)),
    ("bit_xor", Kind::Bits(Combine::Odd)),
    ("min", Kind::Extreme { is_max: false }),
    ("max", Kind::Extreme { is_max: true }),
    ("string_agg", Kind::Concatenation),
    ("array_agg", Kind::List),
    ("single_value", Kind::SingleValue),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AggregateKind {
    Count,
    Statistic(Statistic),
    Truths(Combine),
    Bits(Combine),
    Extreme {
        is_max: bool,
    },
    Concatenation,
    List,
    /// The value of a scalar subquery, which may have only one row.
    SingleValue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Statistic {
    Sum,
    Average,
    Spread { sample: bool, root: bool },
}

/// In how many of the values a bit must be set, to be set in the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    All,
    Any,
    Odd,
}

impl AggregateKind {
    pub fn named(name: &str) -> Option<Self> {
        AGGREGATES.iter().find(|own| own.0 == name).map(|own| own.1)
    }

    /// Whether partial results can be combined.
    pub fn can_split(self, append_only: bool) -> bool {
        match self {
            Self::Count | Self::Statistic(_) | Self::Truths(_) | Self::Bits(_) => true,
            Self::Extreme { .. } => append_only,
            Self::Concatenation | Self::List | Self::SingleValue => false,
        }
    }

    pub fn is_ordered(self) -> bool {
        matches!(self, Self::Concatenation | Self::List)
    }

    pub fn ignores_repeats(self) -> bool {
        matches!(
            self,
            Self::Extreme { .. } | Self::Truths(_) | Self::Bits(Combine::All | Combine::Any)
        )
    }

    fn result_type(self, arguments: &[Type]) -> Option<Type> {
        use Type::{Bool, Decimal, Float4, Float8, Int2, Int4, Int8, Interval, Numeric, Text};
        Some(match (self, arguments) {
            (Self::Count, _) | (Self::Statistic(Statistic::Sum), [Int2 | Int4]) => Int8,
            (Self::Statistic(Statistic::Sum), [Float4]) => Float4,
            (Self::Statistic(Statistic::Sum), [Decimal { scale, .. }])
                if (1..=MAX_DECIMAL_PRECISION - GROWTH_DIGITS).contains(scale) =>
            {
                Decimal { precision: MAX_DECIMAL_PRECISION, scale: *scale }
            }
            (Self::Statistic(Statistic::Sum | Statistic::Average), [Interval]) => Interval,
            (Self::Statistic(_), [Float4 | Float8]) => Float8,
            (Self::Statistic(_), [exact]) if exact.is_number() => Numeric,
            (Self::Truths(_), [Bool]) => Bool,
            (Self::Bits(_), [integer]) if integer.is_integer() => integer.clone(),
            (Self::Concatenation, [Text, Text]) => Text,
            (Self::List, [element]) if element.element().is_none() => element.clone().array(),
            (Self::Extreme { .. } | Self::SingleValue, [value]) => value.clone(),
            _ => return None,
        })
    }
}

/// The type of an aggregate or window function's result.
pub fn aggregate_type(function: &str, arguments: &[Type]) -> Result<Type> {
    let result = match (function, arguments) {
        ("row_number" | "rank" | "dense_rank", _) => Some(Type::Int8),
        ("first_value" | "last_value", [value]) | ("lag" | "lead" | "nth_value", [value, ..]) => {
            Some(value.clone())
        }
        _ => Kind::named(function).and_then(|kind| kind.result_type(arguments)),
    };
    result.ok_or_else(|| {
        registry::no_such_function(
            function,
            &Vec::from_iter(arguments.iter().cloned().map(Argument::Typed)),
        )
    })
}
