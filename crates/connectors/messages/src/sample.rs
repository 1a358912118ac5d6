//! Infers a stream's columns from its first messages.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use noetl_connect::{Discovered, Source, Start, Subscription};
use noetl_core::{Error, Result};

use crate::{Reading, batch::Context, options::Format, records::Converter};

const SAMPLED_RECORDS: usize = 1000;

pub async fn discover(source: &dyn Source, reading: &Reading) -> Result<Discovered> {
    let needs_schema =
        |why: &str| Error::failed(format!("{why}; give the source, or its table, a `schema`"));
    if reading.format == Format::Csv {
        return Err(needs_schema("a message of CSV does not name its columns"));
    }
    let mut behind: BTreeSet<u32> = (0..source.partitions().await?).collect();
    let partitions = behind.iter().map(|partition| (*partition, Start::Beginning)).collect();
    let mut fetches =
        source.subscribe(Subscription { partitions, ..Subscription::default() }).await?;
    let converter = Converter { reading: reading.clone(), metadata: Vec::new(), key: Vec::new() };
    let (mut sample, mut first_problem) = (Vec::new(), None);
    while !behind.is_empty()
        && sample.len() < SAMPLED_RECORDS
        && let Some(fetched) = fetches.try_next().await?
    {
        if fetched.caught_up {
            behind.remove(&fetched.partition);
        }
        let Some(chunk) = fetched.chunk else { continue };
        let context = Context::of(&chunk)?;
        let messages: Vec<_> = context.messages(&chunk.data).collect();
        let records = converter.records(&context, &chunk.data, &messages);
        sample.extend(records.ranges.iter().map(|range| records.text[range.clone()].to_vec()));
        if let Some((number, why)) = records.unreadable.first() {
            first_problem.get_or_insert(format!(
                "{}, offset {}: {why}",
                context.place, messages[*number].offset
            ));
        }
    }
    let columns = noetl_format::infer_records(sample.iter().map(Vec::as_slice))?;
    match first_problem {
        _ if !columns.is_empty() => Ok(columns.into()),
        Some(problem) => Err(Error::failed(problem)),
        None => Err(needs_schema("the stream has no readable message to infer columns from")),
    }
}
