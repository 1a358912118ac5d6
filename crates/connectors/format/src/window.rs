//! A moving window on an input's text: unzipped, in UTF-8, and with no byte-order mark.

use std::{
    io::{self, BufRead, BufReader, Cursor, Read},
    sync::Arc,
};

use bytes::Bytes;
use encoding_rs::{DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};
use flate2::read::MultiGzDecoder;
use noetl_core::{Context, Error, Result};

use crate::Input;

pub(crate) const CHUNK_BYTES: usize = 1 << 20;
pub(crate) const MAX_RECORD_BYTES: usize = 16 << 20;

type Reader = Box<dyn Read + Send>;

pub(crate) struct Window {
    input: Arc<dyn Input>,
    reader: Reader,
    /// Whether offsets in the text are offsets in the input.
    seekable: bool,
    buffer: Vec<u8>,
    /// The bytes of `buffer` that have been passed.
    passed: usize,
    ended: bool,
    /// Where the window starts in the text.
    pub offset: u64,
}

impl Window {
    pub(crate) fn open(input: Arc<dyn Input>, encoding: Option<&str>) -> Result<Self> {
        let (mut start, mut reader) = peek(input.read_from(0)?)?;
        let zipped = start.starts_with(b"\x1f\x8b");
        if zipped {
            (start, reader) = peek(Box::new(MultiGzDecoder::new(reader))).context("bad gzip")?;
        }
        let encoding = match (Encoding::for_bom(&start), encoding, start.as_slice()) {
            (Some((marked, _)), ..) => marked,
            (_, Some(label), _) => Encoding::for_label(label.as_bytes()).ok_or_else(|| {
                Error::invalid(format!("unknown `encoding` `{label}`; one is `windows-1252`"))
            })?,
            (_, _, [1..=255, 0, ..]) => UTF_16LE,
            (_, _, [0, 1..=255, ..]) => UTF_16BE,
            _ => UTF_8,
        };
        if encoding != UTF_8 {
            let (input, decoder) = (BufReader::new(reader), Some(encoding.new_decoder()));
            reader = Box::new(Transcoder { input, decoder, output: Cursor::default() });
        }
        let seekable = !zipped && encoding == UTF_8;
        let buffer = Vec::new();
        let mut window =
            Self { input, reader, seekable, buffer, passed: 0, ended: false, offset: 0 };
        if window.view(3)?.0 == "\u{feff}".as_bytes() {
            window.pass(3);
        }
        Ok(window)
    }

    /// The next `length` bytes, or as many as there are, and whether they are the last.
    pub(crate) fn view(&mut self, length: usize) -> Result<(&[u8], bool)> {
        let held = self.buffer.len() - self.passed;
        if held <= length && !self.ended {
            self.buffer.drain(..self.passed);
            self.passed = 0;
            // One byte more tells whether the text ends here.
            let wanted = length + 1 - held;
            self.buffer.reserve_exact(wanted);
            let read = self.reader.by_ref().take(wanted as u64).read_to_end(&mut self.buffer);
            self.ended = read.map_err(read_error)? < wanted;
        }
        let rest = &self.buffer[self.passed..];
        Ok((&rest[..length.min(rest.len())], self.ended && rest.len() <= length))
    }

    pub(crate) fn pass(&mut self, length: usize) {
        self.passed += length;
        self.offset += length as u64;
    }

    /// Moves past bytes that have been viewed, and hands them over.
    pub(crate) fn take(&mut self, length: usize) -> Bytes {
        let (start, end) = (self.passed, self.passed + length);
        self.pass(length);
        if length < CHUNK_BYTES / 2 {
            return Bytes::copy_from_slice(&self.buffer[start..end]);
        }
        let rest = self.buffer.split_off(end);
        self.passed = 0;
        Bytes::from(std::mem::replace(&mut self.buffer, rest)).slice(start..)
    }

    pub(crate) fn skip_to(&mut self, offset: u64) -> Result<()> {
        if self.seekable {
            self.reader = self.input.read_from(offset)?;
            (self.buffer, self.passed, self.ended, self.offset) = (Vec::new(), 0, false, offset);
        }
        while self.offset < offset {
            match self.view((offset - self.offset).min(CHUNK_BYTES as u64) as usize)?.0.len() {
                0 => return Err(Error::failed("it is shorter than when the read began")),
                length => self.pass(length),
            }
        }
        Ok(())
    }

    /// Shows `find` more and more text, from `length` bytes, until it finds what it looks for.
    /// Nothing means that the record is past the limit.
    pub(crate) fn search<T>(
        &mut self,
        mut length: usize,
        mut find: impl FnMut(&[u8], bool) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        loop {
            let (text, last) = self.view(length)?;
            let found = find(text, last)?;
            if found.is_some() || last || length >= MAX_RECORD_BYTES {
                return Ok(found);
            }
            length *= 2;
        }
    }
}

/// Bytes that the encoding lacks become a byte that UTF-8 lacks, so that their row is refused. The
/// library's own readers would put U+FFFD there in silence.
struct Transcoder {
    input: BufReader<Reader>,
    /// Until the input has ended.
    decoder: Option<encoding_rs::Decoder>,
    output: Cursor<Vec<u8>>,
}

impl Read for Transcoder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let (Some(decoder), []) = (&mut self.decoder, self.output.fill_buf()?) {
            let (bytes, mut text) = (self.input.fill_buf()?, vec![0; 4096]);
            let is_last = bytes.is_empty();
            let (result, read, written) =
                decoder.decode_to_utf8_without_replacement(bytes, &mut text, is_last);
            self.input.consume(read);
            text.truncate(written);
            text.extend(matches!(result, DecoderResult::Malformed(..)).then_some(0xFF));
            self.output = Cursor::new(text);
            self.decoder.take_if(|_| is_last && result == DecoderResult::InputEmpty);
        }
        self.output.read(buffer)
    }
}

fn read_error(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::failed(format!("it is cut short: {error}")),
        _ => error.into(),
    }
}

/// The first bytes, and a reader that still has them.
fn peek(mut reader: Reader) -> Result<(Vec<u8>, Reader)> {
    let mut start = Vec::new();
    reader.by_ref().take(3).read_to_end(&mut start).map_err(read_error)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(reader))))
}

pub(crate) fn count(byte: u8, text: &[u8]) -> u64 {
    memchr::memchr_iter(byte, text).count() as u64
}
