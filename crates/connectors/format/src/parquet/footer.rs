//! Makes a file's footer one that the library reads rightly, and notes what that leaves out.

use std::{collections::BTreeMap, sync::Arc};

use parquet::{
    basic::{ConvertedType, LogicalType, Type as Physical},
    errors::{ParquetError, Result},
    file::metadata::{ColumnChunkMetaData, FileMetaData, ParquetMetaData, RowGroupMetaData},
    schema::types::{ColumnDescPtr, SchemaDescriptor, Type},
};
use serde::{Deserialize, Serialize};

use super::{
    SQL_TYPES_KEY,
    schema::{bare, map_nodes},
};

/// It is part of a chunk's context.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Annotations {
    /// By name, those that have any.
    pub(super) columns: BTreeMap<String, Annotation>,
    /// The writer counted days before October 1582 by the Julian calendar.
    pub(super) is_julian: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Annotation {
    /// In the order of the file.
    pub leaves: Vec<Leaf>,
    /// The name of a type in it that cannot be read.
    pub unknown: Option<String>,
    pub sql_type: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Leaf {
    Plain,
    Int96,
    Interval,
    Json,
    Enum,
    Uuid,
    /// BSON, or a shape in WKB.
    Document,
}

pub(super) fn adapt(stored: &ParquetMetaData) -> Result<(ParquetMetaData, Annotations)> {
    let file = stored.file_metadata();
    let noted = |key: &str| file.key_value_metadata()?.iter().find(|pair| pair.key == key);
    let text_of = |key: &str| noted(key)?.value.as_deref();
    let sql_types = text_of(SQL_TYPES_KEY).and_then(|json| serde_json::from_str(json).ok());
    let mut sql_types: BTreeMap<String, String> = sql_types.unwrap_or_default();
    // Release 0.1.0 wrote a uuid as 16 bytes with no logical type.
    let has_bare_uuids = file.created_by().is_some_and(|writer| writer.starts_with("parquet-rs"));

    let (mut columns, mut fields) = (BTreeMap::new(), Vec::new());
    for field in file.schema().get_fields() {
        let mut own =
            Annotation { sql_type: sql_types.remove(field.name()), ..Annotation::default() };
        fields.push(map_nodes(field, &mut |node| own.take_from(node, has_bare_uuids))?);
        if own.sql_type.is_some()
            || own.unknown.is_some()
            || own.leaves.iter().any(|leaf| *leaf != Leaf::Plain)
        {
            columns.insert(field.name().to_owned(), own);
        }
    }
    let root = Type::group_type_builder(file.schema().name()).with_fields(fields).build()?;
    let schema = Arc::new(SchemaDescriptor::new(Arc::new(root)));
    let group = |group: &RowGroupMetaData| {
        let chunks =
            group.columns().iter().zip(schema.columns()).map(|(old, leaf)| column_chunk(old, leaf));
        RowGroupMetaData::builder(schema.clone())
            .set_num_rows(group.num_rows())
            .set_total_byte_size(group.total_byte_size())
            .set_column_metadata(chunks.collect::<Result<_>>()?)
            .build()
    };
    let groups = stored.row_groups().iter().map(group).collect::<Result<_>>()?;

    let is_julian = ["legacyDateTime", "legacyINT96"]
        .iter()
        .any(|key| noted(&format!("org.apache.spark.{key}")).is_some())
        || text_of("org.apache.spark.version").is_some_and(|version| version.starts_with("2."));
    let writer = file.created_by().map(str::to_owned);
    let file = FileMetaData::new(file.version(), file.num_rows(), writer, None, schema, None);
    Ok((ParquetMetaData::new(file, groups), Annotations { columns, is_julian }))
}

impl Annotation {
    /// Notes what a node is, and returns what the library is to read in its place.
    fn take_from(&mut self, node: &Type, has_bare_uuids: bool) -> Result<Option<Type>> {
        let info = node.get_basic_info();
        let unknown = match info.logical_type_ref() {
            Some(LogicalType::Variant(_)) => Some("VARIANT".to_owned()),
            Some(LogicalType::_Unknown { field_id }) => Some(format!("number {field_id}")),
            _ => None,
        };
        let is_unknown = unknown.is_some();
        self.unknown = self.unknown.take().or(unknown);
        let Type::PrimitiveType { physical_type, type_length, .. } = *node else {
            let group = Type::group_type_builder(node.name()).with_repetition(info.repetition());
            return is_unknown
                .then(|| group.with_fields(node.get_fields().to_vec()).build())
                .transpose();
        };
        let leaf = match (physical_type, info.logical_type_ref(), info.converted_type()) {
            (_, Some(LogicalType::Unknown), _) => Leaf::Plain,
            (Physical::INT96, ..) => Leaf::Int96,
            (.., ConvertedType::INTERVAL) => Leaf::Interval,
            (_, Some(LogicalType::Json), _) | (.., ConvertedType::JSON) => Leaf::Json,
            (_, Some(LogicalType::Enum), _) | (.., ConvertedType::ENUM) => Leaf::Enum,
            (_, Some(LogicalType::Uuid), _) => Leaf::Uuid,
            (Physical::FIXED_LEN_BYTE_ARRAY, None, ConvertedType::NONE)
                if has_bare_uuids && type_length == 16 =>
            {
                Leaf::Uuid
            }
            (
                _,
                Some(LogicalType::Bson | LogicalType::Geometry(_) | LogicalType::Geography(_)),
                _,
            )
            | (.., ConvertedType::BSON) => Leaf::Document,
            _ => Leaf::Plain,
        };
        self.leaves.push(leaf);
        (is_unknown || matches!(leaf, Leaf::Int96 | Leaf::Interval | Leaf::Document))
            .then(|| bare(node).build())
            .transpose()
    }
}

/// Only what reading needs.
fn column_chunk(stored: &ColumnChunkMetaData, leaf: &ColumnDescPtr) -> Result<ColumnChunkMetaData> {
    if let Some(other) = stored.file_path().filter(|path| !path.is_empty()) {
        return Err(ParquetError::General(format!("its rows are in other files, such as {other}")));
    }
    // Some older writers put 0 where there is no dictionary, or where the data's offset leads to it.
    let data = stored.data_page_offset();
    let dictionary =
        stored.dictionary_page_offset().filter(|at| *at > 0 && (*at < data || data == 0));
    ColumnChunkMetaData::builder(leaf.clone())
        .set_encodings_mask(*stored.encodings_mask())
        .set_num_values(stored.num_values())
        .set_compression_codec(stored.compression_codec())
        .set_total_compressed_size(stored.compressed_size())
        .set_total_uncompressed_size(stored.uncompressed_size())
        .set_data_page_offset(data)
        .set_dictionary_page_offset(dictionary)
        .build()
}
