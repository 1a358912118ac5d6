//! Finds the place in a statement that an error is about, for clients to mark.

use datafusion::sql::sqlparser::tokenizer::{Location, Token};
use noetl_core::Error;

use super::{
    sqlstate,
    tokens::{Place, Tokens},
};

/// Longer texts are not searched.
const MAX_BYTES: usize = 1 << 20;

/// The number of a character of `sql`, from 1. The statement that failed starts at byte `start`.
///
/// A syntax error says where it is. Another is placed at the first word that its message quotes,
/// or that it spells as a keyword.
pub(crate) fn error_position(sql: &str, start: usize, error: &Error) -> Option<usize> {
    let (message, state) = (error.message(), sqlstate(error));
    if sql.len() > MAX_BYTES || !state.starts_with("42") && state != "0A000" {
        return None;
    }
    let offset = match stated_location(message) {
        Some(location) => { Place::START }.seek(sql, location),
        None => {
            let text = sql.get(start..)?;
            let tokens = Tokens::new(text, Place::START)
                .map_while(Result::ok)
                .take_while(|token| token.token != Token::SemiColon);
            let words: Vec<_> = tokens
                .filter_map(|token| {
                    if let Token::Word(word) = token.token {
                        Some((word.value, token.span.start))
                    } else {
                        None
                    }
                })
                .collect();
            let find = |name: &str| {
                words.iter().find(|word| word.0.eq_ignore_ascii_case(name)).map(|word| word.1)
            };
            let quoted = message
                .split(['"', '`'])
                .skip(1)
                .step_by(2)
                .filter_map(|name| name.rsplit('.').next());
            let all = || message.split([' ', ',', ':']);
            let called = all().filter_map(|word| Some(word.split_once('(')?.0));
            let keywords = all().filter(|word| {
                word.len() > 2 && word.bytes().all(|byte| byte.is_ascii_uppercase())
            });
            start + { Place::START }
                .seek(text, quoted.chain(called).chain(keywords).find_map(find)?)
        }
    };
    Some(sql[..offset].chars().count() + 1)
}

fn stated_location(message: &str) -> Option<Location> {
    let (line, column) = message.rsplit_once("at Line: ")?.1.split_once(", Column: ")?;
    Some(Location::new(line.parse().ok()?, column.parse().ok()?))
}
