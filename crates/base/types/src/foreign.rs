//! Converts the Arrow types that Parquet files and DataFusion use, but that are no SQL type's own.

use std::sync::Arc;

use arrow::{
    array::*,
    buffer::OffsetBuffer,
    compute::{self, CastOptions},
    datatypes::*,
};
use noetl_core::{Error, Result};

use crate::{Type, cast, element_range, json};

pub(crate) fn arrow_cast(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    compute::cast_with_options(array, to, &CastOptions { safe: false, ..Default::default() })
        .map_err(|error| Error::from(error).with_sqlstate("22000"))
}

/// Converts any kind of list array to a `ListArray` with no unreferenced values. `None` for other
/// arrays.
pub(crate) fn as_lists(array: &ArrayRef) -> Result<Option<ListArray>> {
    let (DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _)) =
        array.data_type()
    else {
        return Ok(None);
    };
    let array = arrow_cast(array, &DataType::List(item.clone()))?;
    let lists = array.as_list::<i32>();
    let range = |row| if lists.is_null(row) { 0..0 } else { element_range(lists, row) };
    let used: UInt32Array = (0..lists.len()).flat_map(range).map(|index| index as u32).collect();
    let offsets = OffsetBuffer::from_lengths((0..lists.len()).map(|row| range(row).len()));
    let values = compute::take(lists.values(), &used, None)?;
    Ok(Some(ListArray::try_new(item.clone(), offsets, values, lists.nulls().cloned())?))
}

/// Converts an array towards `nearest`, the SQL type closest to its Arrow type. The result may need
/// converting again. `goal` is the type that the caller will cast it to.
pub(crate) fn normalize(array: &ArrayRef, nearest: &Type, goal: &Type) -> Result<ArrayRef> {
    match array.data_type() {
        DataType::Dictionary(_, values) => arrow_cast(array, values),
        DataType::UInt64 if !goal.is_integer() => arrow_cast(array, &DataType::Decimal128(20, 0)),
        // Only the label differs: the values are in UTC already.
        DataType::Timestamp(unit, Some(_)) => {
            let bare = DataType::Timestamp(*unit, None);
            let bare = make_array(array.to_data().into_builder().data_type(bare).build()?);
            cast(&cast(&bare, &Type::Timestamp)?, nearest)
        }
        _ if *nearest == Type::Jsonb => nested_to_json(array),
        _ if nearest.element().is_some() => cast(array, nearest),
        _ => arrow_cast(array, &nearest.arrow()),
    }
}

fn to_json(array: &ArrayRef) -> Result<LargeStringArray> {
    let array = cast(array, &Type::from_arrow(array.data_type())?)?;
    let Some(texts) = array.as_string_opt::<i32>() else {
        return Ok(cast(&array, &Type::Jsonb)?.as_string().clone());
    };
    Ok(texts
        .iter()
        .map(|text| text.map(|text| serde_json::Value::from(text).to_string()))
        .collect())
}

fn stored(values: &LargeStringArray, row: usize) -> &[u8] {
    if values.is_null(row) { b"null" } else { values.value(row).as_bytes() }
}

fn nested_to_json(array: &ArrayRef) -> Result<ArrayRef> {
    let build = |write: &dyn Fn(usize, &mut Vec<u8>)| -> ArrayRef {
        let row_json = |row| {
            array.is_valid(row).then(|| {
                let mut text = Vec::new();
                write(row, &mut text);
                String::from_utf8_lossy(&text).into_owned()
            })
        };
        Arc::new((0..array.len()).map(row_json).collect::<LargeStringArray>())
    };
    if let Some(structs) = array.as_struct_opt() {
        let fields = structs.columns().iter().map(to_json).collect::<Result<Vec<_>>>()?;
        let names = structs.column_names();
        return Ok(build(&|row, out| {
            let members = names.iter().zip(&fields);
            let members = members.map(|(name, field)| ((*name).into(), stored(field, row)));
            json::write_object(members.collect(), out);
        }));
    }
    if let Some(maps) = array.as_map_opt() {
        let (keys, values) = (cast(maps.keys(), &Type::Text)?, to_json(maps.values())?);
        return Ok(build(&|row, out| {
            let entries = maps.offsets()[row] as usize..maps.offsets()[row + 1] as usize;
            let member =
                |entry| (keys.as_string::<i32>().value(entry).into(), stored(&values, entry));
            json::write_object(entries.map(member).collect(), out);
        }));
    }
    let lists = as_lists(array)?.ok_or_else(|| Error::internal("a nested type is not known"))?;
    let values = to_json(lists.values())?;
    Ok(build(&|row, out| {
        json::write_array(element_range(&lists, row).map(|index| stored(&values, index)), out);
    }))
}
