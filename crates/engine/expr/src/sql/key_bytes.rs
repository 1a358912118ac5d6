//! The functions that `keys` writes into a plan: from values to bytes that compare as they do, and
//! back.

use std::{
    collections::HashSet,
    slice,
    sync::{Arc, LazyLock},
};

use arrow::{
    array::{Array, ArrayRef, AsArray, BinaryArray, BinaryBuilder, UInt32Array},
    compute::take,
    datatypes::{DataType, Field, FieldRef},
};
use datafusion::{
    common::Result as DfResult,
    logical_expr::{
        ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
        Signature, Volatility,
    },
};
use noetl_codec::{KeyCodec, RowCodec};
use noetl_core::{Error, Result};
use noetl_types::Type;

use super::error::external;
use crate::{call::lists, functions::jsonb_sort_keys};

static ONE_ARGUMENT: LazyLock<Signature> =
    LazyLock::new(|| Signature::any(1, Volatility::Immutable));

/// Each gives NULL for NULL.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Conversion {
    /// Bytes that sort as the value does, and are the same for equal values.
    Key,
    /// The key, the exact value, and the key's length.
    Pack,
    Unpack {
        ty: Type,
        nullable: bool,
    },
    /// From an array of packed values, the first with each key.
    UnpackDistinct(Type),
}

impl Conversion {
    pub(super) fn call(self, value: Expr) -> Expr {
        ScalarUDF::from(self).call(vec![value])
    }

    fn convert(&self, values: &ArrayRef) -> Result<ArrayRef> {
        match self {
            Self::Key => Ok(Arc::new(keys(values)?)),
            Self::Pack => pack(values),
            Self::Unpack { ty, .. } => unpack(values.as_binary::<i32>().iter(), ty),
            Self::UnpackDistinct(ty) => {
                let arrays = values.as_list::<i32>();
                let (elements, mut kept) = (arrays.values().as_binary::<i32>(), Vec::new());
                let keep_distinct = |row| {
                    let (mut seen, before) = (HashSet::new(), kept.len());
                    let packed = noetl_types::element_range(arrays, row)
                        .map(|at| elements.is_valid(at).then(|| elements.value(at)));
                    kept.extend(packed.filter(|packed| seen.insert(packed.map(|p| split(p).0))));
                    arrays.is_valid(row).then_some(kept.len() - before)
                };
                let lengths: Vec<_> = (0..arrays.len()).map(keep_distinct).collect();
                lists(unpack(kept.into_iter(), ty)?, &lengths)
            }
        }
    }
}

pub(super) fn keys(values: &ArrayRef) -> Result<BinaryArray> {
    match Type::from_arrow(values.data_type())? {
        Type::Jsonb => Ok(jsonb_sort_keys(values)),
        ty => {
            // Some of DataFusion's results, such as a rank, have an Arrow type of their own.
            let column = [noetl_types::cast(values, &ty)?];
            let codec = KeyCodec::new(slice::from_ref(&ty));
            let encoder = codec.encoder(&column)?;
            encode(values, |row, out| encoder.write(row, out))
        }
    }
}

fn encode(values: &ArrayRef, write: impl Fn(usize, &mut Vec<u8>)) -> Result<BinaryArray> {
    let (mut encoded, mut bytes) = (BinaryBuilder::with_capacity(values.len(), 0), Vec::new());
    for row in 0..values.len() {
        bytes.clear();
        let value = values.is_valid(row).then(|| write(row, &mut bytes));
        if encoded.values_slice().len() + bytes.len() > i32::MAX as usize {
            return Err(Error::exhausted("one batch of keys takes more than 2 GB"));
        }
        encoded.append_option(value.map(|()| &bytes));
    }
    Ok(encoded.finish())
}

fn pack(values: &ArrayRef) -> Result<ArrayRef> {
    let (keys, column) = (keys(values)?, [values.clone()]);
    let codec = RowCodec::new(&[Type::from_arrow(values.data_type())?]);
    let exact = codec.encoder(&column)?;
    Ok(Arc::new(encode(values, |row, out| {
        out.extend_from_slice(keys.value(row));
        exact.write(row, out);
        out.extend(keys.value_length(row).to_be_bytes());
    })?))
}

/// The key and the exact value.
fn split(packed: &[u8]) -> (&[u8], &[u8]) {
    let (both, length) = packed.split_last_chunk().expect("`pack` ends it with a length");
    both.split_at(u32::from_be_bytes(*length) as usize)
}

fn unpack<'a>(packed: impl Iterator<Item = Option<&'a [u8]>>, ty: &Type) -> Result<ArrayRef> {
    let mut present = Vec::new();
    let position = |packed: Option<&'a [u8]>| {
        present.push(split(packed?).1);
        Some(present.len() as u32 - 1)
    };
    let positions: UInt32Array = packed.map(position).collect();
    let values = RowCodec::new(slice::from_ref(ty)).decode(&mut present)?.swap_remove(0);
    Ok(take(&values, &positions, None)?)
}

impl ScalarUDFImpl for Conversion {
    fn name(&self) -> &str {
        match self {
            Self::Key => "key",
            Self::Pack => "pack",
            Self::Unpack { .. } => "unpack",
            Self::UnpackDistinct(_) => "unpack_distinct",
        }
    }

    fn signature(&self) -> &Signature {
        &ONE_ARGUMENT
    }

    fn return_type(&self, _: &[DataType]) -> DfResult<DataType> {
        Ok(match self {
            Self::Key | Self::Pack => DataType::Binary,
            Self::Unpack { ty, .. } => ty.arrow(),
            Self::UnpackDistinct(element) => DataType::new_list(element.arrow(), true),
        })
    }

    fn return_field_from_args(&self, _: ReturnFieldArgs) -> DfResult<FieldRef> {
        let nullable = !matches!(self, Self::Unpack { nullable: false, .. });
        Ok(Arc::new(Field::new(self.name(), self.return_type(&[])?, nullable)))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> DfResult<ColumnarValue> {
        let values = args.args[0].to_array(args.number_rows)?;
        self.convert(&values).map(ColumnarValue::Array).map_err(external)
    }
}
