//! Protobuf messages as JSON, through `protox` and `prost-reflect`.

use std::collections::BTreeMap;

use bytes::Bytes;
use noetl_core::{Error, Result};
use prost::encoding::decode_varint;
use prost_reflect::{
    DescriptorPool, DynamicMessage, FileDescriptor, Kind, MapKey, MessageDescriptor,
    ReflectMessage, Value,
};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};
use serde_json::{Map, Value as Json, json};

use crate::{avro::bytea, records::Converted};

/// The start of the names of the files that the compiler has itself.
const WELL_KNOWN: &str = "google/protobuf/";

fn invalid(error: protox::Error) -> Error {
    Error::invalid(format!("it is not a Protobuf schema: {error:?}"))
}

struct Texts(BTreeMap<String, String>);

impl FileResolver for Texts {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        File::from_source(
            name,
            self.0.get(name).ok_or_else(|| protox::Error::file_not_found(name))?,
        )
    }
}

/// The files that have to be supplied with this one.
pub(crate) fn imports(name: &str, text: &str) -> Result<Vec<String>> {
    let mut names =
        File::from_source(name, text).map_err(invalid)?.file_descriptor_proto().dependency.clone();
    names.retain(|name| !name.starts_with(WELL_KNOWN));
    Ok(names)
}

pub(crate) fn compile(main: &str, files: BTreeMap<String, String>) -> Result<Bytes> {
    let mut resolver = ChainFileResolver::new();
    resolver.add(GoogleFileResolver::new());
    resolver.add(Texts(files));
    let mut compiler = protox::Compiler::with_file_resolver(resolver);
    Ok(compiler
        .include_imports(true)
        .open_file(main)
        .map_err(invalid)?
        .encode_file_descriptor_set()
        .into())
}

pub(crate) struct Reader {
    file: FileDescriptor,
    /// The type of a message with no frame.
    default: MessageDescriptor,
}

impl Reader {
    pub(crate) fn new(definition: &[u8], type_name: Option<&str>) -> Result<Self, String> {
        let pool = DescriptorPool::decode(definition).map_err(|error| error.to_string())?;
        let file = pool.files().last().ok_or("it has no file")?;
        let default = match type_name {
            None => file.messages().next().ok_or("it declares no message")?,
            Some(name) => (pool.get_message_by_name(name))
                .or_else(|| file.messages().find(|own| own.name() == name))
                .ok_or_else(|| format!("it has no message `{name}`"))?,
        };
        Ok(Self { file, default })
    }

    /// After the registry's id comes the way to the message's type: a count, then that many indexes.
    fn type_of(&self, bytes: &mut &[u8]) -> Option<MessageDescriptor> {
        let mut next = || decode_varint(bytes).ok().map(|zigzag| zigzag as usize >> 1);
        let count = next()?;
        let outer = self.file.messages().nth(if count == 0 { 0 } else { next()? })?;
        (1..count).try_fold(outer, |outer, _| outer.child_messages().nth(next()?))
    }

    pub(crate) fn to_json(&self, mut bytes: &[u8], is_framed: bool) -> Converted {
        let descriptor =
            if is_framed { self.type_of(&mut bytes) } else { Some(self.default.clone()) };
        let descriptor = descriptor.ok_or("it names a message type that its schema lacks")?;
        let message = DynamicMessage::decode(descriptor, bytes)
            .map_err(|error| format!("it is not Protobuf of its schema: {error}"))?;
        Ok(message_json(&message)?.to_string().into_bytes())
    }
}

/// Protobuf's own JSON, but with the fields' declared names, and numbers and bytes as SQL reads them.
fn message_json(message: &DynamicMessage) -> Result<Json, String> {
    let descriptor = message.descriptor();
    let is_wrapper = descriptor.parent_file().name() == "google/protobuf/wrappers.proto";
    if descriptor.parent_file().name().starts_with(WELL_KNOWN) && !is_wrapper {
        return serde_json::to_value(message).map_err(|error| error.to_string());
    }
    let mut members = Map::new();
    for field in descriptor.fields() {
        let value = match field.supports_presence() && !message.has_field(&field) {
            true => Json::Null,
            false => value_json(&message.get_field(&field), &field.kind())?,
        };
        if is_wrapper {
            return Ok(value);
        }
        members.insert(field.name().to_owned(), value);
    }
    Ok(members.into())
}

fn value_json(value: &Value, kind: &Kind) -> Result<Json, String> {
    let float = |wide: f64| match wide.is_finite() {
        true => json!(wide),
        false => json!(wide.to_string().replace("inf", "Infinity")),
    };
    Ok(match value {
        Value::Bool(own) => json!(own),
        Value::I32(own) => json!(own),
        Value::I64(own) => json!(own),
        Value::U32(own) => json!(own),
        Value::U64(own) => json!(own),
        // By its shortest digits, so that 0.1 stays 0.1.
        Value::F32(own) => float(own.to_string().parse().unwrap_or(f64::NAN)),
        Value::F64(own) => float(*own),
        Value::String(own) => json!(own),
        Value::Bytes(own) => json!(bytea(own)),
        Value::EnumNumber(number) => {
            let known = kind.as_enum().and_then(|own| own.get_value(*number));
            known.map_or(json!(number), |known| json!(known.name()))
        }
        Value::Message(own) => message_json(own)?,
        Value::List(items) => {
            items.iter().map(|item| value_json(item, kind)).collect::<Result<_, _>>()?
        }
        Value::Map(entries) => {
            let kind =
                kind.as_message().ok_or("a map has no entries")?.map_entry_value_field().kind();
            let entry = |(key, value): (&MapKey, &Value)| {
                let key = value_json(&key.clone().into(), &kind)?;
                Ok((
                    key.as_str().map_or_else(|| key.to_string(), str::to_owned),
                    value_json(value, &kind)?,
                ))
            };
            Json::Object(entries.iter().map(entry).collect::<Result<_, String>>()?)
        }
    })
}
