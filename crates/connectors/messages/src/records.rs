//! Turns the messages of a chunk into JSON records, whatever their format and envelope.

use std::{borrow::Cow, collections::BTreeMap, ops::Range};

use chrono::{DateTime, SecondsFormat};
use noetl_types::{Type, json::write_string};
use serde_json::value::RawValue;

use crate::{
    Message, Reading, avro,
    batch::{Context, Schema, range_in},
    debezium,
    options::{Envelope, Format},
    protobuf,
    schemas::unframe,
};

/// The columns that are about a message, and not in it.
pub(crate) const METADATA: [&str; 6] =
    ["_partition", "_offset", "_timestamp", "_key", "_subject", "_headers"];
/// The column of a value that has no fields.
const BARE_VALUE: &str = "value";

/// JSON, or why the message cannot be read.
pub(crate) type Converted = Result<Vec<u8>, String>;

#[derive(Default)]
pub(crate) struct Records<'a> {
    pub text: Cow<'a, [u8]>,
    pub ranges: Vec<Range<usize>>,
    /// For each record: the number of its message, and whether it deletes its key.
    pub origins: Vec<(usize, bool)>,
    /// By number, the messages that cannot be read.
    pub unreadable: Vec<(usize, String)>,
}

pub(crate) struct Converter {
    pub reading: Reading,
    /// The wanted ones of [`METADATA`].
    pub metadata: Vec<&'static str>,
    /// The columns of the table's key. With none, deletes are passed over.
    pub key: Vec<String>,
}

impl Converter {
    pub(crate) fn records<'a>(
        &self,
        context: &Context,
        data: &'a [u8],
        messages: &[Message<'a>],
    ) -> Records<'a> {
        let Reading { format, envelope, .. } = self.reading;
        let is_plain =
            format == Format::Json && envelope == Envelope::None && self.metadata.is_empty();
        let mut records = Records::default();
        if is_plain {
            records.text = data.into();
            for (number, message) in messages.iter().enumerate() {
                match trimmed(message.value.unwrap_or_default()) {
                    [] => records.unreadable.push((number, NO_VALUE.to_owned())),
                    value => {
                        records.ranges.push(range_in(data, value));
                        records.origins.push((number, false));
                    }
                }
            }
            return records;
        }
        let values = self.to_json(context, messages.iter().map(|own| own.value).collect());
        let wants_keys = envelope != Envelope::None || self.metadata.contains(&"_key");
        let is_framed =
            |key: &&[u8]| wants_keys && self.reading.registry.is_some() && unframe(key).is_some();
        let framed_keys =
            self.to_json(context, messages.iter().map(|own| own.key.filter(is_framed)).collect());
        let mut text = Vec::with_capacity(data.len());
        for (number, ((message, value), framed_key)) in
            messages.iter().zip(values).zip(framed_keys).enumerate()
        {
            let start = text.len();
            let key = framed_key
                .or_else(|| message.key.filter(|_| wants_keys).map(|key| Ok(key_json(key))));
            match self.write(context, message, value, key, &mut text) {
                Ok(Some(is_delete)) => {
                    records.ranges.push(start..text.len());
                    records.origins.push((number, is_delete));
                }
                Ok(None) => {}
                Err(why) => records.unreadable.push((number, why)),
            }
        }
        Records { text: text.into(), ..records }
    }

    fn to_json(&self, context: &Context, parts: Vec<Option<&[u8]>>) -> Vec<Option<Converted>> {
        let each = |convert: &dyn Fn(&[u8]) -> Converted| {
            parts.iter().map(|part| part.map(convert)).collect()
        };
        match self.reading.format {
            Format::Json => each(&|part| Ok(trimmed(part).to_vec())),
            Format::Csv => each(&|part| csv_json(context, part)),
            Format::Text => each(&|part| text_json(context, part)),
            Format::Avro | Format::Protobuf => self.by_schema(context, &parts),
        }
    }

    fn by_schema(&self, context: &Context, parts: &[Option<&[u8]>]) -> Vec<Option<Converted>> {
        let (is_framed, mut converted) = (self.reading.registry.is_some(), vec![None; parts.len()]);
        let mut groups: BTreeMap<u32, (Vec<usize>, Vec<&[u8]>)> = BTreeMap::new();
        for (number, part) in
            parts.iter().enumerate().filter_map(|(number, part)| Some((number, (*part)?)))
        {
            let Some((id, datum)) = (if is_framed { unframe(part) } else { Some((0, part)) })
            else {
                converted[number] =
                    Some(Err("it does not start with the id of a schema".to_owned()));
                continue;
            };
            let (numbers, datums) = groups.entry(id).or_default();
            numbers.push(number);
            datums.push(datum);
        }
        for (id, (numbers, datums)) in groups {
            let Schema { definition, problem } =
                context.schemas.get(&id).cloned().unwrap_or_default();
            let all = match self.reading.format {
                _ if !problem.is_empty() => Err(problem),
                Format::Avro => Ok(avro::to_json(&definition, &datums)),
                _ => protobuf::Reader::new(&definition, self.reading.message_type.as_deref()).map(
                    |reader| datums.iter().map(|datum| reader.to_json(datum, is_framed)).collect(),
                ),
            };
            let all = all.unwrap_or_else(|why| vec![Err(why); numbers.len()]);
            numbers.into_iter().zip(all).for_each(|(number, json)| converted[number] = Some(json));
        }
        converted
    }

    /// Writes one message's record, if it has one, and says whether that is a delete. Of two members
    /// with one name the later counts, so the key comes first and the metadata last.
    fn write(
        &self,
        context: &Context,
        message: &Message<'_>,
        value: Option<Converted>,
        key: Option<Converted>,
        out: &mut Vec<u8>,
    ) -> Result<Option<bool>, String> {
        let mut key = key.transpose().map_err(|why| format!("its key: {why}"))?;
        let is_empty = message.value.is_none_or(<[u8]>::is_empty);
        // No bytes are an empty text, or a Protobuf message with only defaults.
        let may_be_empty = matches!(self.reading.format, Format::Text | Format::Protobuf);
        let value = value.filter(|_| !is_empty || may_be_empty).transpose()?;
        let (row, is_delete) = match (self.reading.envelope, value) {
            (Envelope::None, None) => return Err(NO_VALUE.to_owned()),
            (Envelope::Upsert, None) if key.is_none() => {
                return Err("it has neither a key nor a value".to_owned());
            }
            (Envelope::Upsert, None) => (b"{}".to_vec(), true),
            // It follows a delete, so that the broker may forget the key.
            (Envelope::Debezium, None) => return Ok(None),
            (Envelope::Debezium, Some(value)) => {
                key = key.map(|key| debezium::key(&key)).transpose()?;
                debezium::change(&value)?
            }
            (_, Some(value)) => (value, false),
        };
        if is_delete && self.key.is_empty() {
            return Ok(None);
        }
        let mut members: Vec<Cow<'_, [u8]>> = Vec::new();
        if let Some(key) = key.as_ref().filter(|_| self.reading.envelope != Envelope::None) {
            match (inside(key), &self.key[..]) {
                (Some(fields), _) => members.push(fields.into()),
                (None, [column]) => members.push(member(column, key).into()),
                (None, _) => {}
            }
        }
        members.push(inside(&row).ok_or("the row is not a JSON object")?.into());
        for name in &self.metadata {
            let value = metadata(name, context, message, key.as_deref());
            members.push(member(name, value.as_deref().unwrap_or(b"null")).into());
        }
        members.retain(|members| !members.is_empty());
        out.push(b'{');
        out.extend(members.join(&b','));
        out.push(b'}');
        Ok(Some(is_delete))
    }
}

const NO_VALUE: &str = "it has no value; if that deletes its key, set `envelope: upsert`";

fn trimmed(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii()
}

/// What is between an object's braces.
fn inside(json: &[u8]) -> Option<&[u8]> {
    Some(json.strip_prefix(b"{")?.strip_suffix(b"}")?.trim_ascii())
}

fn string(text: &str) -> Vec<u8> {
    let mut out = Vec::with_capacity(text.len() + 2);
    write_string(text, &mut out);
    out
}

fn member(name: &str, json: &[u8]) -> Vec<u8> {
    [&string(name)[..], b":", json].concat()
}

/// A key with no schema is a JSON object or string, or else text, or else bytes.
fn key_json(key: &[u8]) -> Vec<u8> {
    match str::from_utf8(key) {
        Ok(text)
            if text.starts_with(['{', '"']) && serde_json::from_str::<&RawValue>(text).is_ok() =>
        {
            key.trim_ascii().to_vec()
        }
        Ok(text) if !text.contains('\0') => string(text),
        _ => string(&avro::bytea(key)),
    }
}

fn metadata(
    name: &str,
    context: &Context,
    message: &Message<'_>,
    key: Option<&[u8]>,
) -> Option<Vec<u8>> {
    Some(match name {
        "_partition" => context.partition.to_string().into(),
        "_offset" => message.offset.to_string().into(),
        "_timestamp" => {
            let time = DateTime::from_timestamp_micros(message.time_micros?)?;
            string(&time.to_rfc3339_opts(SecondsFormat::Micros, true))
        }
        "_key" => key?.to_vec(),
        "_subject" => string(&String::from_utf8_lossy(message.subject?)),
        _ => message.headers.unwrap_or(b"{}").to_vec(),
    })
}

/// The source's columns that a message's own fields fill, in their order.
fn own_columns(context: &Context) -> Vec<&noetl_pb::Column> {
    context.columns.iter().filter(|column| !METADATA.contains(&column.name.as_str())).collect()
}

/// Text is parsed as its column's type, so for `jsonb` it is the JSON itself.
fn text_member(column: &noetl_pb::Column, text: &str) -> Converted {
    if column.r#type.parse().ok() != Some(Type::Jsonb) {
        return Ok(member(&column.name, &string(text)));
    }
    let json = serde_json::from_str::<&RawValue>(text);
    let json = json.map_err(|error| format!("column `{}` is not JSON: {error}", column.name))?;
    Ok(member(&column.name, json.get().as_bytes()))
}

fn object(members: &[Vec<u8>]) -> Vec<u8> {
    [b"{", &members.join(&b',')[..], b"}"].concat()
}

fn text_json(context: &Context, value: &[u8]) -> Converted {
    let text = str::from_utf8(value).map_err(|_| "it is not UTF-8")?;
    let columns = own_columns(context);
    let named = columns.iter().find(|column| column.name == BARE_VALUE);
    Ok(object(&[match named.or(columns.last()) {
        Some(column) => text_member(column, text)?,
        None => member(BARE_VALUE, &string(text)),
    }]))
}

fn csv_json(context: &Context, value: &[u8]) -> Converted {
    let mut builder = csv::ReaderBuilder::new();
    let mut reader = builder
        .has_headers(false)
        .flexible(true)
        .buffer_capacity(value.len() + 1)
        .from_reader(value);
    let records: Result<Vec<_>, _> = reader.records().take(2).collect();
    let (records, columns) =
        (records.map_err(|error| format!("it is not CSV: {error}"))?, own_columns(context));
    let [fields] = &records[..] else { return Err("it is not one row of CSV".to_owned()) };
    if fields.len() != columns.len() {
        return Err(format!(
            "it has {} fields, but the `schema` has {} columns",
            fields.len(),
            columns.len()
        ));
    }
    let filled = columns.into_iter().zip(fields).filter(|(_, text)| !text.is_empty());
    Ok(object(
        &filled.map(|(column, text)| text_member(column, text)).collect::<Result<Vec<_>, _>>()?,
    ))
}
