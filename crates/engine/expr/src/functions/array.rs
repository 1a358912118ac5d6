//! Arrays of one dimension, indexed from 1.

use std::ops::Range;

use arrow::{
    array::{Array, ArrayRef, AsArray, UInt32Array, new_empty_array},
    compute,
};
use noetl_core::Result;
use noetl_types::{
    ColumnWriter,
    Type::{self, Bool, Int4, Text},
};

use super::compare::{comparator, value_and_array};
use crate::{
    call::{Call, Elements, List, check_text_size, lists},
    coerce::{self, Argument},
    registry::{Registry, Signature},
};

pub(super) fn register(registry: &mut Registry) {
    registry.generic("make_array", of_elements, join);
    registry.generic("||", |a| a.iter().find_map(|a| a.ty()?.element()).and(joined(a, None)), join);
    registry.generic("array_cat", |a| joined(a, Some([true, true])), join);
    registry.generic("array_append", |a| joined(a, Some([true, false])), join);
    registry.generic("array_prepend", |a| joined(a, Some([false, true])), join);

    registry.generic(
        "subscript",
        |a| then(a, &[Int4], |ty| ty.element().cloned()),
        |call| {
            let (list, index) = (call.reader::<List>(0), call.reader::<i32>(1));
            let element =
                |row| list(row)?.range.nth(usize::try_from(index(row)?).ok()?.checked_sub(1)?);
            let indices: UInt32Array =
                (0..call.rows).map(|row| element(row).map(|i| i as u32)).collect();
            Ok(compute::take(elements(call, 0), &indices, None)?)
        },
    );
    registry.generic(
        "slice",
        |a| then(a, &[Int4, Int4], |ty| Some(ty.clone())),
        |call| {
            let (list, low, high) =
                (call.reader::<List>(0), call.reader::<i32>(1), call.reader::<i32>(2));
            select(call, |row| {
                let (skipped, end) = (low(row)?.max(1) as usize - 1, high(row)?.max(0) as usize);
                Some(list(row)?.range.take(end).skip(skipped))
            })
        },
    );
    registry.generic(
        "cardinality",
        |a| then(a, &[], |_| Some(Int4)),
        |c| c.map(|list: List| Ok(list.range.len() as i32)),
    );
    for (names, most) in [("array_length,array_upper", i32::MAX), ("array_lower", 1)] {
        registry.generic(
            names,
            |a| then(a, &[Int4], |_| Some(Int4)),
            move |c| {
                c.map(|(list, dimension): (List, i32)| {
                    Ok(Some(most.min(list.range.len() as i32)).filter(|n| *n > 0 && dimension == 1))
                })
            },
        );
    }

    registry.generic(
        "array_position",
        |a| searched(a, |_| Int4),
        |call| {
            let (list, matches) = (call.reader::<List>(0), matcher(call)?);
            call.each_row(|row| {
                let position =
                    list(row).and_then(|mut list| list.range.position(|e| matches(e, row)));
                Ok(position.map(|position| position as i32 + 1))
            })
        },
    );
    registry.generic(
        "array_remove",
        |a| searched(a, Type::clone),
        |call| {
            let (list, matches) = (call.reader::<List>(0), &matcher(call)?);
            select(call, |row| {
                Some(list(row)?.range.filter(move |element| !matches(*element, row)))
            })
        },
    );
    for (name, container, all) in [("@>", 0, true), ("<@", 1, true), ("&&", 0, false)] {
        registry.generic(name, two_arrays, move |call| contains(call, container, all));
    }

    registry.generic(
        "array_bounds",
        |a| then(a, &[], |_| Some(Text)),
        |call| {
            call.map(|list: List| {
                Ok((!list.range.is_empty())
                    .then(|| std::borrow::Cow::from(format!("[1:{}]", list.range.len()))))
            })
        },
    );
    registry.generic(
        "array_dimensions",
        |a| then(a, &[], |_| Some(Int4)),
        |call| call.map(|list: List| Ok((!list.range.is_empty()).then_some(1_i32))),
    );
    registry.generic("array_replace_each", |a| with_new_element(a, None), replace_each);
    registry.generic("set_subscript", |a| with_new_element(a, Some(Int4)), set_element);

    for texts in [&[Text][..], &[Text, Text]] {
        registry.generic("array_to_string", move |a| then(a, texts, |_| Some(Text)), to_string);
    }
    for texts in [&[Text, Text][..], &[Text, Text, Text]] {
        registry.fixed("string_to_array", texts, Text.array(), split);
    }
}

fn elements<'a>(call: Call<'a>, argument: usize) -> &'a ArrayRef {
    call.args[argument].array.as_list::<i32>().values()
}

fn of_elements(arguments: &[Argument]) -> Option<Signature> {
    let ty = coerce::common(arguments).filter(|ty| ty.element().is_none())?;
    Some((vec![ty.clone(); arguments.len()], ty.array()))
}

/// Two arguments, each an array or an element. Where that is not given, only a typed one is an element.
fn joined(arguments: &[Argument], arrays: Option<[bool; 2]>) -> Option<Signature> {
    let [left, right] = arguments else { return None };
    let arrays = arrays.unwrap_or([left, right].map(|argument| argument.element().is_some()));
    let element = |a: &Argument, array| if array { a.element() } else { Some(a.clone()) };
    let (_, ty) = of_elements(&[element(left, arrays[0])?, element(right, arrays[1])?])?;
    let types = arrays.map(|array| if array { Some(&ty) } else { ty.element() }.cloned());
    Some((types.into_iter().collect::<Option<_>>()?, ty))
}

/// Any array, followed by arguments of fixed types.
fn then(
    arguments: &[Argument],
    rest: &[Type],
    result: fn(&Type) -> Option<Type>,
) -> Option<Signature> {
    let (array, others) = arguments.split_first()?;
    let array = array.ty().filter(|ty| ty.element().is_some())?;
    let fits = others.len() == rest.len()
        && others.iter().zip(rest).all(|(other, ty)| coerce::cost(other, ty, &[]).is_some());
    fits.then_some(([std::slice::from_ref(array), rest].concat(), result(array)?))
}

fn searched(arguments: &[Argument], result: fn(&Type) -> Type) -> Option<Signature> {
    let (mut types, _) = value_and_array(&arguments.iter().rev().cloned().collect::<Vec<_>>())?;
    types.reverse();
    let result = result(&types[0]);
    Some((types, result))
}

/// An array, an argument of the type `place` or else an element, and a new element.
fn with_new_element(arguments: &[Argument], place: Option<Type>) -> Option<Signature> {
    let [array, _, _] = arguments else { return None };
    let (array, element) = (array.ty()?.clone(), array.ty()?.element()?.clone());
    Some((vec![array.clone(), place.unwrap_or(element.clone()), element], array))
}

fn replace_each(call: Call) -> Result<ArrayRef> {
    let (list, is_old, mut picks) = (call.reader::<List>(0), matcher(call)?, Vec::new());
    let length = |row| {
        let pick = |element| {
            if is_old(element, row) { (1, call.args[2].index(row)) } else { (0, element) }
        };
        let range = list(row)?.range;
        picks.extend(range.clone().map(pick));
        Some(range.len())
    };
    let lengths: Vec<_> = (0..call.rows).map(length).collect();
    lists(compute::interleave(&[elements(call, 0), &call.args[2].array], &picks)?, &lengths)
}

/// `SET a[i] = value`, where `i` is an element's place or the one after the last.
fn set_element(call: Call) -> Result<ArrayRef> {
    let (list, index, mut picks) = (call.reader::<List>(0), call.reader::<i32>(1), Vec::new());
    let length = |row| {
        let range = list(row).map_or(0..0, |list| list.range);
        let place = index(row).and_then(|index| usize::try_from(index).ok()?.checked_sub(1));
        let Some(place) = place.filter(|place| *place <= range.len()) else {
            let message = format!("the subscript to set must be from 1 to {}", range.len() + 1);
            return Err(super::data_error("2202E", message));
        };
        let length = range.len().max(place + 1);
        picks.extend((0..length).map(|at| {
            if at == place { (1, call.args[2].index(row)) } else { (0, range.start + at) }
        }));
        Ok(Some(length))
    };
    let lengths: Vec<_> = (0..call.rows).map(length).collect::<Result<_>>()?;
    lists(compute::interleave(&[elements(call, 0), &call.args[2].array], &picks)?, &lengths)
}

fn two_arrays(arguments: &[Argument]) -> Option<Signature> {
    let ty =
        coerce::common(arguments).filter(|ty| ty.element().is_some() && arguments.len() == 2)?;
    Some((vec![ty; 2], Bool))
}

/// Whether an element of the first argument is the second argument, where NULL is NULL.
fn matcher(call: Call<'_>) -> Result<impl Fn(usize, usize) -> bool> {
    let order = comparator(elements(call, 0), &call.args[1].array)?;
    Ok(move |element, row| order(element, call.args[1].index(row)).is_eq())
}

/// Arrays of some of the first argument's elements.
fn select<I: Iterator<Item = usize>>(
    call: Call,
    kept: impl Fn(usize) -> Option<I>,
) -> Result<ArrayRef> {
    let mut indices = Vec::new();
    let mut push = |kept: I| kept.map(|element| indices.push(element as u32)).count();
    let lengths: Vec<_> = (0..call.rows).map(|row| kept(row).map(&mut push)).collect();
    lists(compute::take(elements(call, 0), &UInt32Array::from(indices), None)?, &lengths)
}

/// The arguments end to end, whether arrays or elements. A NULL array counts as an empty one.
fn join(call: Call) -> Result<ArrayRef> {
    if call.args.is_empty() {
        return lists(new_empty_array(&Text.arrow()), &[Some(0)]);
    }
    let arrays: Vec<_> = call.args.iter().map(|arg| arg.array.as_list_opt::<i32>()).collect();
    let mut picks = Vec::new();
    let row_length = |row| {
        let ranges = call.args.iter().zip(&arrays).map(|(arg, array)| match array {
            Some(_) if arg.is_null(row) => None,
            Some(array) => Some(noetl_types::element_range(array, arg.index(row))),
            None => Some(arg.index(row)..arg.index(row) + 1),
        });
        ranges.enumerate().fold(None, |length, (source, range): (usize, Option<Range<usize>>)| {
            let Some(range) = range else { return length };
            picks.extend(range.clone().map(|element| (source, element)));
            Some(length.unwrap_or(0) + range.len())
        })
    };
    let lengths: Vec<_> = (0..call.rows).map(row_length).collect();
    let sources = call.args.iter().zip(&arrays);
    let sources = sources.map(|(arg, array)| array.map_or(&arg.array, |a| a.values()).as_ref());
    lists(compute::interleave(&sources.collect::<Vec<_>>(), &picks)?, &lengths)
}

/// Whether one argument holds all, or any, of the other's elements.
fn contains(call: Call, container: usize, all: bool) -> Result<ArrayRef> {
    let order = comparator(elements(call, container), elements(call, 1 - container))?;
    call.map(|(a, b): (List, List)| {
        let (held, mut sought) = if container == 0 { (a, b) } else { (b, a) };
        let found = |one| {
            sought.elements.is_valid(one) && held.range.clone().any(|h| order(h, one).is_eq())
        };
        Ok(if all { sought.range.all(found) } else { sought.range.any(found) })
    })
}

fn to_string(call: Call) -> Result<ArrayRef> {
    let (list, separator) = (call.reader::<List>(0), call.reader::<&str>(1));
    let for_null = (call.args.len() > 2).then(|| call.reader::<&str>(2));
    let writer = ColumnWriter::new(elements(call, 0))?;
    call.each_row(|row| {
        let (Some(list), Some(separator)) = (list(row), separator(row)) else { return Ok(None) };
        let for_null = for_null.as_ref().and_then(|for_null| for_null(row));
        let mut text = Vec::new();
        let shown = list.range.filter(|element| for_null.is_some() || !writer.is_null(*element));
        for (index, element) in shown.enumerate() {
            text.extend_from_slice(if index > 0 { separator.as_bytes() } else { b"" });
            match for_null.filter(|_| writer.is_null(element)) {
                Some(for_null) => text.extend_from_slice(for_null.as_bytes()),
                None => writer.text(element, &mut text),
            }
            check_text_size(text.len())?;
        }
        Ok(Some(text))
    })
}

fn split(call: Call) -> Result<ArrayRef> {
    let (text, separator) = (call.reader::<&str>(0), call.reader::<&str>(1));
    let for_null = (call.args.len() > 2).then(|| call.reader::<&str>(2));
    call.each_row(|row| {
        let for_null = for_null.as_ref().and_then(|for_null| for_null(row));
        Ok(text(row).map(|text| {
            let parts: Vec<_> = match separator(row) {
                _ if text.is_empty() => Vec::new(),
                None => text.split_inclusive(|_| true).collect(),
                Some("") => vec![text],
                Some(separator) => text.split(separator).collect(),
            };
            Elements(
                parts.into_iter().map(move |part| Some(part).filter(|_| Some(part) != for_null)),
            )
        }))
    })
}
