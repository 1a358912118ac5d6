//! The columns and rows of a chunk of Parquet.

use arrow::{
    array::{Array, ArrayRef, RecordBatch, RecordBatchReader, new_empty_array, new_null_array},
    compute::{concat, concat_batches},
    datatypes::Schema,
    util::display::array_value_to_string,
};
use noetl_core::{Context, Error, Result};
use noetl_types::{Type, cast, ipc};
use parquet::arrow::ProjectionMask;

use super::{ReaderBuilder, guarded, input::Shifted, options, unreadable, values::Conversion};
use crate::{
    Chunk, Decoded, Sampled,
    chunk::{Layout, Origin},
    decode::without,
    wanted::{Found, Wanted},
};

const MAX_GROUP_ROWS: usize = 1 << 20;

/// Each with its type, unless all its values are NULL.
pub(crate) fn columns(chunk: &Chunk, origin: &Origin) -> Result<Vec<(String, Option<Type>)>> {
    let schema = guarded(|| match origin.layout {
        Layout::RowGroup { offset } => Ok(row_group(chunk, offset)?.schema().clone()),
        _ => Ok(ipc::decode(chunk.data.clone())?.schema()),
    });
    let schema = schema.context(&origin.name)?;
    let columns = schema.fields().iter().map(|field| {
        let name = field.name();
        let noted = origin.file.as_ref().and_then(|file| file.parquet.columns.get(name));
        let ty = match noted.and_then(|own| own.sql_type.as_ref()?.parse().ok()) {
            Some(ty) => Ok(ty),
            None => convert(&new_empty_array(field.data_type()), name, origin, None)
                .and_then(|empty| Type::from_arrow(empty.data_type())),
        };
        let ty = ty.with_context(|| format!("{}: column `{name}`", origin.name))?;
        Ok((name.clone(), Some(ty).filter(|_| !field.data_type().is_null())))
    });
    columns.collect()
}

fn convert(array: &ArrayRef, name: &str, origin: &Origin, goal: Option<&Type>) -> Result<ArrayRef> {
    let Some(file) = &origin.file else { return Ok(array.clone()) };
    let noted = file.parquet.columns.get(name);
    if let Some(unknown) =
        noted.and_then(|own| own.unknown.as_ref()).filter(|_| goal != Some(&Type::Bytea))
    {
        return Err(Error::failed(format!(
            "its logical type, {unknown}, cannot be read; leave it out of a `schema`"
        )));
    }
    let leaves = noted.map_or(&[][..], |own| &own.leaves);
    Conversion { leaves, is_julian: file.parquet.is_julian }.convert(array, goal)
}

fn row_group(chunk: &Chunk, offset: u64) -> Result<ReaderBuilder<Shifted>> {
    let file = Shifted { offset, data: chunk.data.clone() };
    ReaderBuilder::try_new_with_options(file, options()).map_err(unreadable)
}

fn names(schema: &Schema) -> Vec<String> {
    schema.fields().iter().map(|field| field.name().clone()).collect()
}

/// A batch with at least the wanted columns, and the names of all.
fn batch(chunk: &Chunk, origin: &Origin, wanted: &[Wanted]) -> Result<(RecordBatch, Vec<String>)> {
    let Layout::RowGroup { offset } = origin.layout else {
        return ipc::decode(chunk.data.clone())
            .map(|batch| (batch.clone(), names(&batch.schema())));
    };
    let builder = row_group(chunk, offset)?;
    let (names, mut places) = (names(builder.schema()), Vec::new());
    for column in wanted {
        if let Found::At(place) = column.find(&names, origin)? {
            places.push(place);
        }
    }
    let rows: i64 = builder.metadata().row_groups().iter().map(|group| group.num_rows()).sum();
    let mask = ProjectionMask::roots(builder.parquet_schema(), places);
    let reader = builder
        .with_projection(mask)
        .with_batch_size(MAX_GROUP_ROWS)
        .build()
        .map_err(unreadable)?;
    let schema = reader.schema();
    let mut batches = reader.collect::<Result<Vec<_>, _>>()?;
    let batch =
        if batches.len() == 1 { batches.remove(0) } else { concat_batches(&schema, &batches)? };
    if batch.num_rows() as i64 != rows {
        return Err(Error::failed("a row group does not have the rows that its footer says"));
    }
    Ok((batch, names))
}

pub(crate) fn decode(
    chunk: &Chunk,
    origin: &Origin,
    wanted: &[Wanted],
    is_inferred: bool,
    sampled: Option<&mut Sampled>,
) -> Result<Decoded> {
    let (batch, all) = guarded(|| batch(chunk, origin, wanted))?;
    sampled.into_iter().for_each(|own| all.iter().for_each(|name| own.meet(name)));
    let (names, mut columns, mut faults) = (names(&batch.schema()), Vec::new(), Vec::new());
    for column @ Wanted { name, ty, .. } in wanted {
        let place = match column.find(&names, origin)? {
            Found::At(place) => place,
            Found::Constant(value) => {
                columns.push(column.repeated(value.as_deref(), batch.num_rows())?);
                continue;
            }
        };
        let read = |stored: &ArrayRef| {
            let values = convert(stored, &names[place], origin, Some(ty))?;
            let converted = cast(&values, ty)?;
            if is_inferred && origin.file.is_some() {
                check_exact(&values, &converted, ty)?;
            }
            Ok(converted)
        };
        let stored = batch.column(place);
        read(&stored.slice(0, 0)).with_context(|| format!("column `{name}`"))?;
        columns.push(read_what_fits(stored, ty, &read, 0, &mut |row, error| {
            let line = origin.line + row as u64;
            let error = error.context(format!("{}: row {line}, column `{name}`", origin.name));
            faults.push((row, (error, array_value_to_string(stored, row).unwrap_or_default())));
        })?);
    }
    faults.sort_by_key(|fault| fault.0);
    faults.dedup_by_key(|fault| fault.0);
    let (bad_rows, rejected): (Vec<usize>, _) = faults.into_iter().unzip();
    let positions = (chunk.position..chunk.position + batch.num_rows() as i64).collect();
    without(columns, positions, &bad_rows, rejected)
}

/// A file that was not sampled may have a wider type, which a cast would round.
fn check_exact(values: &ArrayRef, converted: &ArrayRef, ty: &Type) -> Result<()> {
    let own = Type::from_arrow(values.data_type())?;
    let (from, to) = (own.element().unwrap_or(&own), ty.element().unwrap_or(ty));
    let may_round = from.is_number() && to.is_number() || *to == Type::Date;
    if may_round && own != *ty && *cast(converted, &own)? != *cast(values, &own)? {
        return Err(Error::failed(format!(
            "this {own} does not fit {ty}, the type inferred from other files; declare the column's \
             type in `schema`"
        )));
    }
    Ok(())
}

/// Halves the array until it finds the values that do not fit, which become NULL.
fn read_what_fits(
    array: &ArrayRef,
    ty: &Type,
    read: &dyn Fn(&ArrayRef) -> Result<ArrayRef>,
    first_row: usize,
    fault: &mut dyn FnMut(usize, Error),
) -> Result<ArrayRef> {
    match read(array) {
        Ok(converted) => Ok(converted),
        Err(error) if array.len() <= 1 => {
            fault(first_row, error);
            Ok(new_null_array(&ty.arrow(), array.len()))
        }
        Err(_) => {
            let half = array.len() / 2;
            let low = read_what_fits(&array.slice(0, half), ty, read, first_row, fault)?;
            let high = array.slice(half, array.len() - half);
            Ok(concat(&[&low, &read_what_fits(&high, ty, read, first_row + half, fault)?])?)
        }
    }
}
