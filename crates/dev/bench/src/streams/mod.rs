//! Nexmark's bids as JSON messages.

mod decode;
mod live;
mod throughput;

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use nexmark::{
    EventGenerator,
    event::{Event, EventType},
};
use serde_json::json;

const COLUMNS: [(&str, &str); 7] = [
    ("auction", "bigint"),
    ("bidder", "bigint"),
    ("price", "bigint"),
    ("channel", "text"),
    ("url", "text"),
    ("date_time", "timestamp"),
    ("extra", "text"),
];

#[derive(Subcommand)]
pub(crate) enum Case {
    /// NoETL's JSON decoder, beside arrow-json and simd-json
    Decode {
        #[arg(long, default_value_t = 500_000)]
        messages: usize,
    },
    /// JetStream through an aggregate, beside a consumer that only counts, and Pathway
    Throughput {
        #[arg(long, default_value_t = 2_000_000)]
        messages: usize,
        /// A Python that has Pathway
        #[arg(long)]
        pathway: Option<std::path::PathBuf>,
    },
    /// The time from publishing to the sink's message, with `freshness: 50ms`
    Delay {
        #[arg(long, default_value_t = 50_000)]
        rate: u64,
        #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
        duration: Duration,
    },
    /// Memory and stored bytes under windowed work
    Level {
        #[arg(long, default_value_t = 5_000)]
        rate: u64,
        #[arg(long, default_value = "20m", value_parser = humantime::parse_duration)]
        duration: Duration,
    },
}

pub(crate) fn run(case: Case) -> Result<()> {
    match case {
        Case::Decode { messages } => decode::run(messages),
        Case::Throughput { messages, pathway } => throughput::run(messages, pathway.as_deref()),
        Case::Delay { rate, duration } => live::delay(rate, duration),
        Case::Level { rate, duration } => live::level(rate, duration),
    }
}

/// Each with its price.
fn bids() -> impl Iterator<Item = (String, u64)> {
    EventGenerator::default().with_type_filter(EventType::Bid).filter_map(|event| {
        let Event::Bid(bid) = event else { return None };
        let time = chrono::DateTime::from_timestamp_millis(bid.date_time as i64)?.naive_utc();
        let message = json!({
            "auction": bid.auction, "bidder": bid.bidder, "price": bid.price, "channel": bid.channel,
            "url": bid.url, "date_time": time, "extra": bid.extra,
        });
        Some((message.to_string(), bid.price as u64))
    })
}
