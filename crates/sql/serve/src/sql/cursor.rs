//! The syntax of cursors, and of `PREPARE` and `EXECUTE`.

use datafusion::sql::sqlparser::{
    ast::{DataType, Expr, Query},
    parser::Parser,
    tokenizer::Token,
};

use super::{
    Kind,
    words::{Parsed, Words},
};

pub(crate) enum CursorCommand {
    Declare {
        name: String,
        is_held: bool,
        query: Box<Query>,
    },
    /// `MOVE` skips the rows.
    Fetch {
        name: String,
        count: usize,
        skips: bool,
    },
    /// `None` is every cursor.
    Close(Option<String>),
    /// `text` is the statement.
    Prepare {
        name: String,
        types: Vec<DataType>,
        text: String,
    },
    Execute {
        name: String,
        arguments: Vec<Expr>,
    },
}

/// `after_as` is the text after the statement's first `AS`.
pub(super) fn parse(parser: &mut Parser, after_as: &str) -> Parsed<Option<Kind>> {
    let command = if parser.words("declare") {
        let name = parser.name()?;
        if parser.words("binary") || parser.words("scroll") {
            return Ok(Some(Kind::Refused("a BINARY or SCROLL cursor".into())));
        }
        while parser.words("insensitive") || parser.words("asensitive") || parser.words("no scroll")
        {
        }
        parser.expect_words("cursor")?;
        let is_held = parser.one_of(&[("with hold", true), ("without hold", false)]) == Some(true);
        parser.expect_words("for")?;
        CursorCommand::Declare { name, is_held, query: parser.parse_query()? }
    } else if let Some(skips) = parser.one_of(&[("fetch", false), ("move", true)]) {
        let is_forward = ["backward", "prior", "first", "last", "absolute", "relative"]
            .iter()
            .all(|way| !parser.words(way));
        _ = parser.words("next") || parser.words("forward");
        let count = match parser.peek_token().token {
            Token::Number(..) => parser.parse_literal_uint()? as usize,
            Token::Minus => 0,
            _ => {
                if parser.words("all") {
                    usize::MAX
                } else {
                    1
                }
            }
        };
        if !is_forward || count == 0 {
            return Ok(Some(Kind::Refused("moving a cursor any way but forward".into())));
        }
        _ = parser.words("from") || parser.words("in");
        CursorCommand::Fetch { name: parser.name()?, count, skips }
    } else if parser.words("close") {
        CursorCommand::Close(if parser.words("all") { None } else { Some(parser.name()?) })
    } else if parser.words("prepare transaction") {
        return Ok(Some(Kind::Refused("PREPARE TRANSACTION".into())));
    } else if parser.words("prepare") {
        let (name, types) = (parser.name()?, list(parser, Parser::parse_data_type)?);
        parser.expect_words("as")?;
        parser.parse_statement()?;
        CursorCommand::Prepare { name, types, text: after_as.to_owned() }
    } else if parser.words("execute") {
        CursorCommand::Execute {
            name: parser.name()?,
            arguments: list(parser, Parser::parse_expr)?,
        }
    } else {
        return Ok(None);
    };
    Ok(Some(Kind::Cursor(command)))
}

/// Items in parentheses, or none.
pub(super) fn list<'a, T>(
    parser: &mut Parser<'a>,
    item: impl FnMut(&mut Parser<'a>) -> Parsed<T>,
) -> Parsed<Vec<T>> {
    if !parser.consume_token(&Token::LParen) || parser.consume_token(&Token::RParen) {
        return Ok(Vec::new());
    }
    let items = parser.parse_comma_separated(item)?;
    parser.expect_token(&Token::RParen).map(|_| items)
}
