//! Tokenizes SQL a window at a time, since tokens take many times the memory of their text.

use std::vec;

use datafusion::sql::sqlparser::{
    dialect::PostgreSqlDialect,
    tokenizer::{Location, Token, TokenWithSpan, Tokenizer},
};
use noetl_core::Result;

use super::syntax_error;

const WINDOW_BYTES: usize = if cfg!(test) { 16 } else { 32 << 10 };
/// So many tokens at the end of a window may be parts of one that was cut.
const DOUBTFUL_TOKENS: usize = 4;

/// A place in SQL text, which can only move forward.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub offset: usize,
    location: Location,
}

impl Place {
    pub(super) const START: Self = Self { offset: 0, location: Location { line: 1, column: 1 } };

    /// Moves to a line and column, and returns its byte offset.
    pub(super) fn seek(&mut self, sql: &str, to: Location) -> usize {
        for character in sql[self.offset..].chars() {
            if self.location >= to {
                break;
            }
            let Location { line, column } = self.location;
            self.offset += character.len_utf8();
            self.location = match character {
                '\n' => Location::new(line + 1, 1),
                _ => Location::new(line, column + 1),
            };
        }
        self.offset
    }

    /// The same place, in a text that starts at byte `start` of this one.
    pub(super) fn within(self, start: usize) -> Self {
        Self { offset: self.offset - start, ..self }
    }

    /// Where a location that counts from here is in the whole text.
    fn resolve(self, Location { line, column }: Location) -> Location {
        let column = if line == 1 { self.location.column + column - 1 } else { column };
        Location::new(self.location.line + line - 1, column)
    }
}

/// The tokens of a text, less whitespace and comments.
#[derive(Clone)]
pub(super) struct Tokens<'a> {
    sql: &'a str,
    /// The end of those that are ready.
    place: Place,
    ready: vec::IntoIter<TokenWithSpan>,
}

impl<'a> Tokens<'a> {
    pub(super) fn new(sql: &'a str, from: Place) -> Self {
        Self { sql, place: from, ready: Vec::new().into_iter() }
    }

    fn read_window(&mut self) -> Result<()> {
        let (start, rest, mut bytes) = (self.place, &self.sql[self.place.offset..], WINDOW_BYTES);
        let mut tokens = loop {
            let (window, mut tokens) = (&rest[..rest.floor_char_boundary(bytes)], Vec::new());
            let mut tokenizer = Tokenizer::new(&PostgreSqlDialect {}, window);
            let outcome = tokenizer.tokenize_with_location_into_buf(&mut tokens);
            if window.len() == rest.len() {
                self.place.offset = self.sql.len();
                if let Err(mut error) = outcome {
                    error.location = start.resolve(error.location);
                    return Err(syntax_error(format!("syntax error: {error}")));
                }
                break tokens;
            }
            tokens.truncate(tokens.len().saturating_sub(DOUBTFUL_TOKENS));
            // What follows a word is read differently from the start of a text.
            while tokens.pop_if(|last| matches!(last.token, Token::Word(_))).is_some() {}
            if let Some(last) = tokens.last() {
                self.place.seek(self.sql, start.resolve(last.span.end));
                break tokens;
            }
            bytes += bytes / 2;
        };
        tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
        for TokenWithSpan { span, .. } in &mut tokens {
            (span.start, span.end) = (start.resolve(span.start), start.resolve(span.end));
        }
        self.ready = tokens.into_iter();
        Ok(())
    }
}

impl Iterator for Tokens<'_> {
    type Item = Result<TokenWithSpan>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.len() == 0 && self.place.offset < self.sql.len() {
            if let Err(error) = self.read_window() {
                return Some(Err(error));
            }
        }
        self.ready.next().map(Ok)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_give_the_tokens_of_the_whole_text() {
        let sql = "SELECT 1e+5, t.é ->> 'a;''b', $x$ , $y$ ; $x$ -- c, d\n, /* e /* f */ ' */ U&'g',\n\
                   E'\\'h', \"i\"\"\".j::int[], 1.5, .5, a<=b, x'1f', $12, 'a string longer than a window'";
        let with_spans = |tokens: Vec<TokenWithSpan>| {
            Vec::from_iter(tokens.into_iter().map(|t| (t.token, t.span)))
        };
        for padding in 0..2 * WINDOW_BYTES {
            let sql = format!("{}{sql}", " ".repeat(padding));
            let mut whole = noetl_plan::tokenize(&sql).unwrap();
            whole.retain(|token| !matches!(token.token, Token::Whitespace(_)));
            let windowed = Tokens::new(&sql, Place::START).collect::<Result<_>>().unwrap();
            assert_eq!(with_spans(windowed), with_spans(whole), "after {padding} spaces");

            let open = format!("{sql},\n 'open");
            let error = Tokens::new(&open, Place::START).find_map(Result::err).unwrap();
            assert_eq!(error.message(), noetl_plan::tokenize(&open).unwrap_err().message());
        }
    }
}
