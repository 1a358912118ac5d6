//! Each decoder turns the same messages into the same Arrow columns, a batch at a time, on one core.

use std::{hint::black_box, ops::Range, sync::Arc, time::Instant};

use anyhow::{Context, Result, ensure};
use arrow::{
    array::{ArrayRef, Int64Builder, StringBuilder, TimestampMicrosecondBuilder},
    compute::kernels::cast_utils::string_to_timestamp_nanos,
    datatypes::{DataType, Field, Schema, TimeUnit},
    json::ReaderBuilder,
};
use noetl_format::{DecodeOptions, json::RecordParser};
use noetl_pb::Column;
use simd_json::{Node, StaticNode};

use super::{COLUMNS, bids};
use crate::measure::{MB, median};

const BATCH_MESSAGES: usize = 2000;
const ROUNDS: usize = 7;

type Decode = Box<dyn FnMut(&[u8], &[Range<usize>]) -> Result<Vec<ArrayRef>>>;

fn noetl() -> Result<Decode> {
    let mut parser = RecordParser::new(
        &COLUMNS.map(|(name, of)| Column::new(name, of)),
        &DecodeOptions::default(),
    )?;
    Ok(Box::new(move |text, messages| Ok(parser.parse("bids", text, messages)?.columns)))
}

fn arrow_json() -> Result<Decode> {
    let field = |(name, of): (&str, &str)| match of {
        "bigint" => Field::new(name, DataType::Int64, true),
        "text" => Field::new(name, DataType::Utf8, true),
        _ => Field::new(name, DataType::Timestamp(TimeUnit::Microsecond, None), true),
    };
    let schema = Arc::new(Schema::new(COLUMNS.map(field).to_vec()));
    let mut decoder = ReaderBuilder::new(schema).with_batch_size(BATCH_MESSAGES).build_decoder()?;
    Ok(Box::new(move |text, _| {
        decoder.decode(text)?;
        Ok(decoder.flush()?.context("no rows")?.columns().to_vec())
    }))
}

/// It parses in place, so each message is copied first.
fn simd_json() -> Result<Decode> {
    let (mut buffers, mut copy) = (simd_json::Buffers::default(), Vec::new());
    Ok(Box::new(move |text, messages| {
        let mut numbers = [(); 3].map(|()| Int64Builder::with_capacity(messages.len()));
        let mut texts =
            [(); 3].map(|()| StringBuilder::with_capacity(messages.len(), text.len() / 3));
        let mut times = TimestampMicrosecondBuilder::with_capacity(messages.len());
        copy.clear();
        copy.extend_from_slice(text);
        let (mut rest, mut tape) = (&mut copy[..], simd_json::Tape::null());
        for message in messages {
            simd_json::fill_tape(
                rest.split_off_mut(..message.len()).context("a short batch")?,
                &mut buffers,
                &mut tape,
            )?;
            for member in tape.0[1..].as_chunks().0 {
                let [Node::String(key), value] = member else { continue };
                let number = match value {
                    Node::Static(StaticNode::U64(number)) => Some(*number as i64),
                    Node::Static(StaticNode::I64(number)) => Some(*number),
                    _ => None,
                };
                let string = if let Node::String(string) = value { Some(*string) } else { None };
                match *key {
                    "auction" => numbers[0].append_option(number),
                    "bidder" => numbers[1].append_option(number),
                    "price" => numbers[2].append_option(number),
                    "channel" => texts[0].append_option(string),
                    "url" => texts[1].append_option(string),
                    "extra" => texts[2].append_option(string),
                    _ => times.append_option(
                        string.map(string_to_timestamp_nanos).transpose()?.map(|own| own / 1000),
                    ),
                }
            }
        }
        let [auction, bidder, price] = numbers.map(|mut own| Arc::new(own.finish()) as ArrayRef);
        let [channel, url, extra] = texts.map(|mut own| Arc::new(own.finish()) as ArrayRef);
        Ok(vec![auction, bidder, price, channel, url, Arc::new(times.finish()), extra])
    }))
}

pub(super) fn run(count: usize) -> Result<()> {
    let messages: Vec<_> = bids().take(count).map(|(message, _)| message).collect();
    let batch = |messages: &[String]| {
        let mut end = 0;
        let range = |own: &String| {
            end += own.len();
            end - own.len()..end
        };
        (messages.concat().into_bytes(), messages.iter().map(range).collect::<Vec<_>>())
    };
    let batches: Vec<_> = messages.chunks(BATCH_MESSAGES).map(batch).collect();
    let megabytes = messages.iter().map(String::len).sum::<usize>() as f64 / MB;
    let mut decoders =
        [("NoETL", noetl()?), ("arrow-json", arrow_json()?), ("simd-json", simd_json()?)];
    let (text, ranges) = batches.first().context("there are no messages")?;
    let (expected, mut seconds) = (noetl()?(text, ranges)?, [const { Vec::new() }; 3]);
    for _ in 0..ROUNDS {
        for ((name, decode), seconds) in decoders.iter_mut().zip(&mut seconds) {
            ensure!(decode(text, ranges)? == expected, "{name} gives other columns");
            let started = Instant::now();
            batches.iter().try_for_each(|(text, ranges)| {
                decode(text, ranges).map(|own| drop(black_box(own)))
            })?;
            seconds.push(started.elapsed().as_secs_f64());
        }
    }
    println!("| decoder | messages a second | MB a second |\n|---|--:|--:|");
    for ((name, _), seconds) in decoders.iter().zip(seconds.map(median)) {
        println!("| {name} | {:.0} | {:.0} |", count as f64 / seconds, megabytes / seconds);
    }
    Ok(())
}
