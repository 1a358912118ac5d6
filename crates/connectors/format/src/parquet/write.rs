//! Writes Parquet that other readers take exactly.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, ListArray, RecordBatch},
    datatypes::{DataType, Date32Type, Field, Schema, SchemaRef, TimestampMicrosecondType},
};
use noetl_core::{Error, Result};
use noetl_types::{Type, cast};
use parquet::{
    arrow::{ArrowSchemaConverter, ArrowWriter, arrow_writer::ArrowWriterOptions},
    basic::{Compression, LogicalType},
    errors::ParquetError,
    file::{metadata::KeyValue, properties::WriterProperties},
    schema::types::SchemaDescriptor,
};

use super::{
    SQL_TYPES_KEY,
    schema::{bare, map_nodes},
};
use crate::Survey;

const ROW_GROUP_ROWS: usize = 128 << 10;
const ROW_GROUP_BYTES: usize = 32 << 20;

pub(crate) struct ParquetWriter {
    writer: ArrowWriter<Vec<u8>>,
    schema: SchemaRef,
    /// As they are stored.
    types: Vec<Type>,
}

impl ParquetWriter {
    pub(crate) fn new(schema: &Schema, survey: &Survey) -> Result<Self> {
        let (mut types, mut fields, mut sql_types) = (Vec::new(), Vec::new(), BTreeMap::new());
        for (index, field) in schema.fields().iter().enumerate() {
            let own = Type::from_arrow(field.data_type())?;
            let scalar = match own.element().unwrap_or(&own) {
                // Parquet's own interval holds no microseconds and no negative parts.
                Type::Interval => Type::Text,
                Type::Numeric => survey.decimal_for(index),
                other => other.clone(),
            };
            let stored = if own.element().is_some() { scalar.array() } else { scalar };
            sql_types.extend((stored != own).then(|| (field.name(), own.to_string())));
            fields.push(Field::new(field.name(), stored.arrow(), true));
            types.push(stored);
        }
        let note =
            KeyValue::new(SQL_TYPES_KEY.to_owned(), serde_json::json!(sql_types).to_string());
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_key_value_metadata(Some(vec![note]));
        let schema = Arc::new(Schema::new(fields));
        let options = ArrowWriterOptions::new()
            .with_properties(properties.build())
            .with_parquet_schema(annotated(&schema, &types).map_err(Error::failed)?)
            .with_skip_arrow_metadata(true);
        let writer = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options);
        Ok(Self { writer: writer.map_err(Error::failed)?, schema, types })
    }

    /// The next part of the file.
    pub(crate) fn write(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        let columns = batch.columns().iter().zip(&self.types);
        let columns =
            columns.map(|(column, ty)| cast(column, ty).map(|own| with_usual_infinity(&own)));
        let batch = RecordBatch::try_new(self.schema.clone(), columns.collect::<Result<_>>()?)?;
        self.writer.write(&batch).map_err(Error::failed)?;
        if self.writer.in_progress_rows() >= ROW_GROUP_ROWS || self.held_bytes() >= ROW_GROUP_BYTES
        {
            self.writer.flush().map_err(Error::failed)?;
        }
        Ok(std::mem::take(self.writer.inner_mut()))
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.writer.in_progress_size()
    }

    pub(crate) fn finish(self) -> Result<Vec<u8>> {
        self.writer.into_inner().map_err(Error::failed)
    }
}

/// Each column has one leaf.
fn annotated(schema: &Schema, types: &[Type]) -> Result<SchemaDescriptor, ParquetError> {
    let (root, mut types) =
        (ArrowSchemaConverter::new().convert(schema)?.root_schema_ptr(), types.iter());
    let root = map_nodes(&root, &mut |node| {
        let ty = node.is_primitive().then(|| types.next()).flatten();
        let logical = match ty.map(|ty| ty.element().unwrap_or(ty)) {
            Some(Type::Uuid) => LogicalType::Uuid,
            Some(Type::Jsonb) => LogicalType::Json,
            _ => return Ok(None),
        };
        bare(node).with_logical_type(Some(logical)).build().map(Some)
    });
    root.map(SchemaDescriptor::new)
}

/// Parquet has no infinity. DuckDB's is the greatest integer, and its negative.
fn with_usual_infinity(array: &ArrayRef) -> ArrayRef {
    match array.data_type() {
        DataType::Date32 => Arc::new(
            array.as_primitive::<Date32Type>().unary::<_, Date32Type>(|day| day.max(-i32::MAX)),
        ),
        ty @ DataType::Timestamp(..) => {
            let instants = array.as_primitive::<TimestampMicrosecondType>();
            let instants = instants.unary::<_, TimestampMicrosecondType>(|at| at.max(-i64::MAX));
            Arc::new(instants.with_data_type(ty.clone()))
        }
        DataType::List(_) => {
            let (item, offsets, values, nulls) = array.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::new(item, offsets, with_usual_infinity(&values), nulls))
        }
        _ => array.clone(),
    }
}
