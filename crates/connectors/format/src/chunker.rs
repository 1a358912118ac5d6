//! Cuts one input into chunks of whole records. The same input is always cut at the same places.

use std::{collections::HashSet, io::Read, sync::Arc};

use bytes::Bytes;
use noetl_core::{Context, Error, MemoryLimit, Result};
use noetl_options::Path;
use serde::{Deserialize, Serialize};

use crate::{
    Chunk, Format, Reading,
    chunk::{FileContext, Layout, Origin},
    csv, json,
    parquet::RowGroups,
    wanted::loosen,
    window::{CHUNK_BYTES, MAX_RECORD_BYTES, Window},
};

/// A file or an object. Its methods block.
pub trait Input: Send + Sync {
    fn name(&self) -> &str;
    fn size(&self) -> u64;
    fn read_from(&self, offset: u64) -> Result<Box<dyn Read + Send>>;
    fn read_range(&self, offset: u64, length: usize) -> Result<Bytes>;
}

/// A point between two chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// Bytes of text, or rows of Parquet; 0 at the start of an input.
    pub offset: u64,
    /// The lines before it.
    pub lines: u64,
    /// The position of the next record.
    pub position: i64,
}

impl Place {
    /// The start of the input that follows.
    pub fn next_input(self) -> Self {
        Self { position: self.position, ..Self::default() }
    }
}

/// The whole records at the start of some text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cut {
    pub bytes: usize,
    pub records: u64,
    pub lines: u64,
}

pub struct Chunker {
    name: String,
    place: Place,
    reader: Reader,
    file: FileContext,
}

enum Reader {
    Csv(Window, csv::Header),
    Json(Window, json::Framing),
    /// The rows that a JSONPath picked, and their number.
    Picked(Bytes, usize),
    Parquet(Box<RowGroups>),
    Empty,
}

impl Chunker {
    pub fn open(
        input: Arc<dyn Input>,
        format: Format,
        how: &Reading,
        at: Place,
        limit: MemoryLimit,
    ) -> Result<Self> {
        let name = input.name().to_owned();
        let mut place = at;
        let reader = Reader::open(input, format, how, &mut place, limit).context(&name)?;
        let mut file = FileContext { notation: how.notation.clone(), ..FileContext::default() };
        if let Reader::Parquet(groups) = &reader {
            file.parquet = groups.annotations.clone();
        }
        Ok(Self { name, place, reader, file })
    }

    /// Those of these columns that a Parquet file has, in itself or in its folders. `None` for text.
    pub fn present<'a>(&self, columns: &'a [String]) -> Option<Vec<&'a String>> {
        let Reader::Parquet(groups) = &self.reader else { return None };
        let folders = crate::folders::of(&self.name).map(|(key, _)| loosen(&key));
        let own: HashSet<_> = groups.names().map(loosen).chain(folders).collect();
        Some(columns.iter().filter(|name| own.contains(&loosen(name))).collect())
    }

    /// Lets a Parquet file lack some of a source's columns, which are then NULL.
    pub fn allow_missing(&mut self, columns: &[String]) {
        self.file.may_lack_columns = self.present(columns).is_some_and(|own| !own.is_empty());
    }

    /// Where the next chunk starts.
    pub fn place(&self) -> Place {
        self.place
    }

    pub fn next_chunk(&mut self) -> Result<Option<Chunk>> {
        let Place { lines, position, .. } = self.place;
        let next = self.advance().context(&self.name)?;
        let chunk = |(data, layout)| {
            Origin::new(&self.name, lines + 1, layout, Some(self.file.clone()))
                .chunk(data, position)
        };
        next.map(chunk).transpose()
    }

    fn advance(&mut self) -> Result<Option<(Bytes, Layout)>> {
        let line = self.place.lines + 1;
        let (cut, window, layout) = match &mut self.reader {
            Reader::Empty => return Ok(None),
            Reader::Picked(rows, count) => {
                let rows = std::mem::take(rows);
                self.place.offset += rows.len() as u64;
                self.place.position += std::mem::take(count) as i64;
                return Ok((!rows.is_empty()).then_some((rows, Layout::JsonValues)));
            }
            Reader::Parquet(groups) => return groups.next(&mut self.place),
            Reader::Csv(window, header) => {
                let cut = |text: &[u8], last| header.dialect.cut(text, last, line);
                (window.search(CHUNK_BYTES, cut)?, window, Layout::Csv(header.clone()))
            }
            Reader::Json(window, framing) => {
                let cut = |text: &[u8], last| framing.cut(text, last, line);
                (window.search(CHUNK_BYTES, cut)?, window, framing.layout())
            }
        };
        let cut = cut.ok_or_else(|| {
            Error::exhausted(format!(
                "line {line}: a record is longer than the limit of 16 MB; is a quote left open?"
            ))
        })?;
        if cut.bytes == 0 {
            return Ok(None);
        }
        let data = window.take(cut.bytes);
        self.place.offset = window.offset;
        self.place.lines += cut.lines;
        self.place.position += cut.records as i64;
        Ok(Some((data, layout)))
    }
}

impl Reader {
    fn open(
        input: Arc<dyn Input>,
        format: Format,
        how: &Reading,
        at: &mut Place,
        limit: MemoryLimit,
    ) -> Result<Self> {
        if let Some(key) = how.misplaced_key(format) {
            return Err(Error::invalid(format!(
                "`{key}` does not apply to {}",
                format.extension()
            )));
        }
        if let Some(key) = how.unused_key(format) {
            noetl_core::warn_once(&format!("`{key}` has no effect on {}", format.extension()));
        }
        if format == Format::Parquet {
            return Ok(Self::Parquet(Box::new(RowGroups::open(input, limit.decoded_chunk())?)));
        }
        let mut window = Window::open(input.clone(), how.encoding.as_deref())?;
        let path = how.rows.clone().unwrap_or_default();
        if format != Format::Csv && path.steps().is_none() {
            return if at.offset > 0 { Ok(Self::Empty) } else { Self::pick(&mut window, &path) };
        }
        let mut go_on = |window: &mut Window, lines| {
            if at.offset > 0 {
                return window.skip_to(at.offset);
            }
            at.lines = lines;
            Ok(())
        };
        if format != Format::Csv {
            let (framing, lines) = json::Framing::read(&mut window, format, &path)?;
            go_on(&mut window, lines)?;
            return Ok(Self::Json(window, framing));
        }
        let Some((header, lines)) = csv::Header::read(&mut window, how, input.name())? else {
            return Ok(Self::Empty);
        };
        go_on(&mut window, lines)?;
        Ok(Self::Csv(window, header))
    }

    fn pick(window: &mut Window, path: &Path) -> Result<Self> {
        let (text, is_whole) = window.view(MAX_RECORD_BYTES)?;
        if !is_whole {
            return Err(Error::exhausted(
                "a JSONPath takes a file of at most 16 MB; give `rows` the keys that lead to the list",
            ));
        }
        let found = json::Document::parse(Bytes::copy_from_slice(text))?.rows(path, "", 0)?;
        let (chunk, count) = found
            .ok_or_else(|| Error::failed(format!("there is no `{path}`, which `rows` names")))?;
        Ok(Self::Picked(chunk.data, count))
    }
}
