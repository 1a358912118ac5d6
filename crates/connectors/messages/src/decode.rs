//! Parses a chunk of messages into columns, and names each message that cannot be read.

use std::sync::Arc;

use arrow::array::{Int16Array, Int64Array};
use noetl_connect::{Chunk, DecodeOptions, Decoded, Decoder, Operation};
use noetl_core::{Error, Result};
use noetl_format::json::{RecordParser, RecordRows};
use noetl_pb::Column;

use crate::{
    Reading, avro,
    batch::Context,
    records::{Converter, METADATA, Records},
};

pub fn decoder(
    reading: &Reading,
    columns: &[Column],
    options: DecodeOptions,
) -> Result<Box<dyn Decoder>> {
    let is_wanted = |name: &&str| columns.iter().any(|column| column.name == *name);
    let metadata = METADATA.into_iter().filter(is_wanted).collect();
    let parser = RecordParser::new(columns, &options)?;
    let converter = Converter { reading: reading.clone(), metadata, key: options.key };
    Ok(Box::new(Messages { converter, parser }))
}

struct Messages {
    converter: Converter,
    parser: RecordParser,
}

impl Decoder for Messages {
    fn decode(&mut self, chunk: &Chunk) -> Result<Decoded> {
        let context = Context::of(chunk)?;
        let messages: Vec<_> = context.messages(&chunk.data).collect();
        let Records { text, ranges, origins, unreadable } =
            self.converter.records(&context, &chunk.data, &messages);
        let RecordRows { mut columns, numbers, rejected } =
            self.parser.parse(&context.place, &text, &ranges)?;

        let position = |record: &usize| context.position(messages[origins[*record].0].offset);
        let positions = Int64Array::from_iter_values(numbers.iter().map(position));
        if !self.converter.key.is_empty() {
            let operation = |record: &usize| match origins[*record] {
                (_, true) => Operation::Delete as i16,
                (_, false) => Operation::Upsert as i16,
            };
            columns.push(Arc::new(Int16Array::from_iter_values(numbers.iter().map(operation))));
        }

        let shown = |bytes: &[u8]| {
            str::from_utf8(bytes)
                .ok()
                .filter(|text| !text.contains('\0'))
                .map_or_else(|| avro::bytea(bytes), str::to_owned)
        };
        let unreadable = unreadable.into_iter().map(|(number, why)| {
            (number, format!(": {why}"), shown(messages[number].value.unwrap_or_default()))
        });
        let unfit = rejected
            .into_iter()
            .map(|(record, why)| (origins[record].0, why, shown(&text[ranges[record].clone()])));
        let mut bad: Vec<_> = unreadable.chain(unfit).collect();
        bad.sort_by_key(|(number, ..)| *number);
        let named = |(number, why, text): (usize, String, String)| {
            (
                Error::failed(format!(
                    "{}, offset {}{why}",
                    context.place, messages[number].offset
                )),
                text,
            )
        };
        Ok(Decoded {
            columns,
            rows: numbers.len(),
            positions,
            rejected: bad.into_iter().map(named).collect(),
        })
    }
}
