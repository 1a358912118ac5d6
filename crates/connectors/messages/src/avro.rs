//! Avro datums as JSON, through `arrow-avro` and Arrow's JSON writer.

use std::{io::Write, sync::Arc};

use arrow::{
    array::{Array, AsArray},
    datatypes::{DataType, FieldRef, Float32Type, Float64Type},
    error::ArrowError,
    json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder},
};
use arrow_avro::{
    reader::{Decoder, ReaderBuilder},
    schema::{AvroSchema, Fingerprint, FingerprintAlgorithm, SchemaStore},
};
use bytes::Bytes;
use noetl_core::{Error, Result};
use serde_json::{Value, json};

use crate::records::Converted;

/// The library reads only framed datums. This frame names the one schema that it is given.
const FRAME: [u8; 5] = [0; 5];

/// Checks a schema. The library reads only records, and a record of one field is encoded as the
/// field is, so every schema is put inside one.
pub(crate) fn compile(text: &str) -> Result<Bytes> {
    let invalid = |why: String| Error::invalid(format!("it is not an Avro schema: {why}"));
    let schema: Value = serde_json::from_str(text).map_err(|error| invalid(error.to_string()))?;
    let fields = [json!({"name": "datum", "type": schema})];
    let definition = json!({"type": "record", "name": "NoetlDatum", "fields": fields}).to_string();
    decoder(definition.as_bytes(), 1).map_err(invalid)?;
    Ok(definition.into())
}

fn decoder(definition: &[u8], datums: usize) -> Result<Decoder, String> {
    let mut store = SchemaStore::new_with_type(FingerprintAlgorithm::Id);
    let schema = AvroSchema::new(String::from_utf8_lossy(definition).into_owned());
    store.set(Fingerprint::Id(0), schema).map_err(|error| error.to_string())?;
    let builder = ReaderBuilder::new().with_writer_schema_store(store).with_batch_size(datums + 1);
    builder
        .with_active_fingerprint(Fingerprint::Id(0))
        .build_decoder()
        .map_err(|error| error.to_string())
}

/// A bad datum spoils all that are decoded with it, so it is found by halving.
pub(crate) fn to_json(definition: &[u8], datums: &[&[u8]]) -> Vec<Converted> {
    match all_to_json(definition, datums) {
        Ok(all) => all.into_iter().map(Ok).collect(),
        Err(why) if datums.len() == 1 => vec![Err(format!("it is not Avro of its schema: {why}"))],
        Err(_) => datums
            .chunks(datums.len().div_ceil(2))
            .flat_map(|half| to_json(definition, half))
            .collect(),
    }
}

fn all_to_json(definition: &[u8], datums: &[&[u8]]) -> Result<Vec<Vec<u8>>, String> {
    let (mut decoder, mut framed) = (decoder(definition, datums.len())?, Vec::new());
    for datum in datums {
        framed.clear();
        framed.extend(FRAME.iter().chain(*datum));
        let room = decoder.capacity();
        let used = decoder.decode(&framed).map_err(|error| error.to_string())?;
        if used != framed.len() || decoder.capacity() + 1 != room {
            return Err("its length does not fit".to_owned());
        }
    }
    let Some(batch) = decoder.flush().map_err(|error| error.to_string())? else {
        return Ok(Vec::new());
    };
    let options =
        EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(Exact));
    let encoder = make_encoder(&batch.schema_ref().fields()[0], batch.column(0), &options);
    let mut encoder = encoder.map_err(|error| error.to_string())?;
    let encode = |row| {
        let mut out = Vec::new();
        write_nullable(&mut encoder, row, &mut out);
        out
    };
    Ok((0..batch.num_rows()).map(encode).collect())
}

fn write_nullable(encoder: &mut NullableEncoder<'_>, row: usize, out: &mut Vec<u8>) {
    if encoder.is_null(row) { out.extend(b"null") } else { encoder.encode(row, out) }
}

/// Writes the values that Arrow's own JSON would lose or refuse, as PostgreSQL reads them.
#[derive(Debug)]
struct Exact;

struct With<F>(F);

impl<F: FnMut(usize, &mut Vec<u8>)> Encoder for With<F> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        (self.0)(row, out);
    }
}

pub(crate) fn bytea(bytes: &[u8]) -> String {
    format!("\\x{}", hex::encode(bytes))
}

fn write_float(value: impl Into<f64> + std::fmt::Debug + Copy, out: &mut Vec<u8>) {
    _ = match value.into() {
        wide if wide.is_finite() => write!(out, "{value:?}"),
        wide => write!(out, "\"{}\"", wide.to_string().replace("inf", "Infinity")),
    };
}

impl EncoderFactory for Exact {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        fn with<'a>(write: impl FnMut(usize, &mut Vec<u8>) + 'a) -> Box<dyn Encoder + 'a> {
            Box::new(With(write))
        }
        let text = noetl_types::json::write_string;
        let is_uuid = field.metadata().get("logicalType").is_some_and(|name| name == "uuid");
        let encoder = match array.data_type() {
            DataType::Binary => {
                with(move |row, out| text(&bytea(array.as_binary::<i32>().value(row)), out))
            }
            DataType::FixedSizeBinary(_) => with(move |row, out| {
                let bytes = array.as_fixed_size_binary().value(row);
                text(&if is_uuid { uuid_text(bytes) } else { bytea(bytes) }, out);
            }),
            DataType::Float32 => with(move |row, out| {
                write_float(array.as_primitive::<Float32Type>().value(row), out)
            }),
            DataType::Float64 => with(move |row, out| {
                write_float(array.as_primitive::<Float64Type>().value(row), out)
            }),
            DataType::Union(fields, _) => {
                let union = array.as_union();
                let branches = fields
                    .iter()
                    .map(|(id, field)| Ok((id, make_encoder(field, union.child(id), options)?)));
                let mut branches = branches.collect::<Result<Vec<_>, ArrowError>>()?;
                with(move |row, out| {
                    for (_, branch) in
                        branches.iter_mut().filter(|(id, _)| *id == union.type_id(row))
                    {
                        write_nullable(branch, union.value_offset(row), out);
                    }
                })
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.logical_nulls())))
    }
}

fn uuid_text(bytes: &[u8]) -> String {
    uuid::Uuid::from_slice(bytes).map_or_else(|_| bytea(bytes), |uuid| uuid.to_string())
}
