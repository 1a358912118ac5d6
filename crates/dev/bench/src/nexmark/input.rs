//! The events as CSV files, which every engine reads, and the tables that they make.
//!
//! Flink cannot skip a header, but it skips comments, so each file has an empty first column `#`.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nexmark::{EventGenerator, config::NexmarkConfig, event::Event};

/// 2025-01-01 07:55 UTC, so that ten million events span two of the times of day in q14.
const FIRST_EVENT_MILLIS: u64 = 1_735_718_100_000;
const COMPLETE_MARKER: &str = "complete";

pub(super) struct NexmarkTable {
    pub(super) name: String,
    /// Names and PostgreSQL types.
    pub(super) columns: Vec<(String, String)>,
}

impl NexmarkTable {
    /// The tables of `schema.sql`.
    pub(super) fn parse_all(schema: &str) -> Result<Vec<Self>> {
        let table = |definition: &str| {
            let (name, columns) = definition.split_once('(')?;
            let columns = columns.split_once(')')?.0.split(',').map(|column| {
                let (name, of) = column.trim().split_once(' ')?;
                Some((name.to_owned(), of.to_owned()))
            });
            Some(Self { name: name.trim().to_owned(), columns: columns.collect::<Option<_>>()? })
        };
        let tables = schema.split("CREATE TABLE").skip(1).map(table);
        tables.collect::<Option<_>>().context("schema.sql is not a list of plain tables")
    }

    pub(super) fn describe(&self, column: impl Fn(&str, &str) -> String) -> String {
        self.columns.iter().map(|(name, of)| column(name, of)).collect::<Vec<_>>().join(", ")
    }
}

/// A folder for each table, with files that follow one another in time.
pub(super) struct EventFiles {
    pub(super) dir: PathBuf,
    pub(super) events: u64,
}

impl EventFiles {
    /// Writes the files, unless an earlier run left them under `root`.
    pub(super) fn generate(
        root: &Path,
        tables: &[NexmarkTable],
        events: u64,
        files: u64,
    ) -> Result<Self> {
        let dir = root.join(format!("{events}-events-in-{files}"));
        if !dir.join(COMPLETE_MARKER).exists() {
            eprintln!("writing {events} events to {}", dir.display());
            for file in 0..files {
                write_files(
                    &dir,
                    tables,
                    file,
                    events * file / files..events * (file + 1) / files,
                )?;
            }
            File::create(dir.join(COMPLETE_MARKER))?;
        }
        Ok(Self { dir, events })
    }

    pub(super) fn folder(&self, table: &NexmarkTable) -> String {
        self.dir.join(&table.name).display().to_string()
    }

    /// Reads every file, so that no engine is the one to find them out of the page cache.
    pub(super) fn warm(&self, tables: &[&NexmarkTable]) -> Result<()> {
        for table in tables {
            for file in fs::read_dir(self.folder(table))? {
                std::io::copy(&mut File::open(file?.path())?, &mut std::io::sink())?;
            }
        }
        Ok(())
    }
}

fn write_files(dir: &Path, tables: &[NexmarkTable], number: u64, events: Range<u64>) -> Result<()> {
    let create = |name: &str| -> Result<_> {
        let table = tables.iter().find(|table| table.name == name).context("a table is missing")?;
        fs::create_dir_all(dir.join(name))?;
        let mut file = BufWriter::new(File::create(dir.join(format!("{name}/{number:03}.csv")))?);
        writeln!(file, "#,{}", table.describe(|name, _| name.to_owned()).replace(' ', ""))?;
        Ok(file)
    };
    let (mut people, mut auctions, mut bids) =
        (create("person")?, create("auction")?, create("bid")?);
    let config = NexmarkConfig { base_time: FIRST_EVENT_MILLIS, ..NexmarkConfig::default() };
    let generator = EventGenerator::new(config).with_offset(events.start);
    // No generated text has a comma or a quote.
    for event in generator.take((events.end - events.start) as usize) {
        let time = timestamp(event.timestamp())?;
        match event {
            Event::Person(p) => writeln!(
                people,
                ",{},{},{},{},{},{},{time},{}",
                p.id, p.name, p.email_address, p.credit_card, p.city, p.state, p.extra
            ),
            Event::Auction(a) => {
                let expires = timestamp(a.expires)?;
                write!(auctions, ",{},{},{},{},", a.id, a.item_name, a.description, a.initial_bid)?;
                writeln!(
                    auctions,
                    "{},{time},{expires},{},{},{}",
                    a.reserve, a.seller, a.category, a.extra
                )
            }
            Event::Bid(b) => writeln!(
                bids,
                ",{},{},{},{},{},{time},{}",
                b.auction, b.bidder, b.price, b.channel, b.url, b.extra
            ),
        }?;
    }
    for file in [people, auctions, bids] {
        file.into_inner()?.sync_all()?;
    }
    Ok(())
}

fn timestamp(millis: u64) -> Result<chrono::NaiveDateTime> {
    Ok(chrono::DateTime::from_timestamp_millis(millis as i64)
        .context("time out of range")?
        .naive_utc())
}
