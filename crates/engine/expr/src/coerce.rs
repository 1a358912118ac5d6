//! Which types mix, and what they become.

use noetl_core::{Error, Result};
use noetl_types::{Type, numeric::shape};

/// What is known of an argument before its function is chosen.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Argument {
    Null,
    /// A quoted literal or a parameter, which takes the type that it is used as.
    Unknown,
    Typed(Type),
}

impl Argument {
    pub(crate) fn ty(&self) -> Option<&Type> {
        match self {
            Self::Typed(ty) => Some(ty),
            _ => None,
        }
    }

    pub(crate) fn or_text(&self) -> Type {
        self.ty().cloned().unwrap_or(Type::Text)
    }

    /// The argument that an element of this array would be.
    pub(crate) fn element(&self) -> Option<Self> {
        match self {
            Self::Typed(ty) => ty.element().cloned().map(Self::Typed),
            untyped => Some(untyped.clone()),
        }
    }

    pub(crate) fn name(&self) -> String {
        self.ty().map_or_else(|| "unknown".to_owned(), Type::to_string)
    }
}

/// The type that holds the values of both.
pub(crate) fn wider(a: &Type, b: &Type) -> Option<Type> {
    use Type::*;
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Array(a), Array(b)) => wider(a, b)?.array(),
        (Date, Timestamp) | (Timestamp, Date) => Timestamp,
        (Date | Timestamp, TimestampTz) | (TimestampTz, Date | Timestamp) => TimestampTz,
        (Time, Interval) | (Interval, Time) => Interval,
        _ if !a.is_number() || !b.is_number() => return None,
        _ if a.is_float() || b.is_float() => Float8,
        _ if a.is_integer() && b.is_integer() => (if shape(a) > shape(b) { a } else { b }).clone(),
        _ => {
            let ((a_digits, a_scale), (b_digits, b_scale)) = (shape(a), shape(b));
            let scale = a_scale.max(b_scale);
            Type::decimal(
                ((a_digits - a_scale).max(b_digits - b_scale) + scale).into(),
                scale.into(),
            )
        }
    })
}

/// The one type that all the arguments take, if there is one.
pub(crate) fn common<'a>(arguments: impl IntoIterator<Item = &'a Argument>) -> Option<Type> {
    let (mut common, mut unknown) = (None::<Type>, false);
    for argument in arguments {
        match (argument, &common) {
            (Argument::Typed(ty), Some(so_far)) => common = Some(wider(so_far, ty)?),
            (Argument::Typed(ty), None) => common = Some(ty.clone()),
            (untyped, _) => unknown |= *untyped == Argument::Unknown,
        }
    }
    // A declared scale would round the untyped value.
    Some(match common.unwrap_or(Type::Text) {
        Type::Decimal { .. } if unknown => Type::Numeric,
        Type::Array(element) if unknown && element.is_decimal() => Type::Numeric.array(),
        other => other,
    })
}

/// As `common`, with an error that names the construct.
pub(crate) fn unify(construct: &str, arguments: &[Argument]) -> Result<Type> {
    common(arguments).ok_or_else(|| {
        let mut names: Vec<_> =
            arguments.iter().filter_map(|a| a.ty().map(Type::to_string)).collect();
        names.dedup();
        Error::invalid(format!("{construct} types {} cannot be matched", names.join(" and ")))
            .with_sqlstate("42804")
    })
}

/// The cost of passing an argument as a type. Among overloads, the least total wins.
pub(crate) fn cost(argument: &Argument, to: &Type, all: &[Argument]) -> Option<u32> {
    use Type::*;
    let Some(from) = argument.ty() else {
        return Some(match to {
            _ if all.iter().any(|other| other.ty() == Some(to)) => 1,
            Text => 2,
            // Costs more than a generic overload, which gives it the type of the other arguments.
            Float8 | TimestampTz | Interval => 6,
            _ => 7,
        });
    };
    Some(match (from, to) {
        _ if from == to => 0,
        (Decimal { .. }, Numeric) => 0,
        (Int2, Int4) | (Date, TimestampTz) => 10,
        (Int2 | Int4, Int8) | (Date, Timestamp) => 11,
        (Timestamp, TimestampTz) | (Time, Interval) => 12,
        (_, Float8) if from.is_number() => 12,
        (_, Numeric) if from.is_integer() => 13,
        // Drivers send small numbers as `bigint`. The cast is checked.
        (Int8, Int4) => 100,
        _ => return None,
    })
}
