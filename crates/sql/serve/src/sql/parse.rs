//! Parses one statement. It keeps its own text, since a view stores it and a write may be forwarded.

use std::ops::ControlFlow;

use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::sql::sqlparser::{
    ast::{self, Expr, Query, visit_relations},
    parser::{Parser, ParserError},
    tokenizer::{Token, TokenWithSpan},
};
use noetl_core::Result;
use noetl_proto::ObjectKind;

use super::{SessionCommand, script::RowChunk, tokens::Place};

pub(crate) struct Statement {
    pub text: String,
    pub kind: Kind,
    pub(super) leading_rows: Vec<RowChunk>,
    pub(super) _memory: Option<MemoryReservation>,
}

impl Statement {
    pub(crate) fn parameter_count(&self) -> usize {
        if let Kind::Other(tree) = &self.kind { super::bind::parameter_count(&**tree) } else { 0 }
    }

    pub(crate) fn is_query(&self) -> bool {
        matches!(&self.kind, Kind::Other(tree) if matches!(**tree, ast::Statement::Query(_)))
    }

    /// Whatever is not known to change nothing counts as a write.
    pub(crate) fn is_read_only(&self) -> bool {
        match &self.kind {
            Kind::SessionCommand(_) | Kind::Flush | Kind::CreateView { explain: true, .. } => true,
            Kind::Other(tree) => matches!(
                **tree,
                ast::Statement::Query(_)
                    | ast::Statement::Explain { .. }
                    | ast::Statement::Copy { to: true, .. }
            ),
            _ => false,
        }
    }

    /// Whether it answers with the rows of some relation, and writes nothing.
    pub(crate) fn reads_relations(&self) -> bool {
        let Kind::Other(tree) = &self.kind else { return false };
        match &**tree {
            ast::Statement::Query(query) => {
                visit_relations(query, |_| ControlFlow::Break(())).is_break()
            }
            other => matches!(other, ast::Statement::Copy { to: true, .. }),
        }
    }

    pub(crate) fn may_return_rows(&self) -> bool {
        let Kind::Other(tree) = &self.kind else { return true };
        match &**tree {
            ast::Statement::Insert(insert) => insert.returning.is_some(),
            ast::Statement::Update(update) => update.returning.is_some(),
            ast::Statement::Delete(delete) => delete.returning.is_some(),
            _ => true,
        }
    }
}

pub(crate) enum Kind {
    SessionCommand(SessionCommand),
    Flush,
    CreateTable {
        table: Box<ast::CreateTable>,
        append_only: bool,
    },
    /// `query` is the text after `AS`.
    CreateView {
        view: Box<ast::CreateView>,
        query: String,
        explain: bool,
    },
    CreateConnector(Box<super::CreateConnector>),
    /// `DROP SOURCE` or `DROP SINK`.
    DropConnector {
        kind: ObjectKind,
        names: Vec<ast::ObjectName>,
        if_exists: bool,
        cascade: bool,
    },
    Other(Box<ast::Statement>),
}

pub(crate) fn parse_query(sql: &str) -> Result<Box<Query>> {
    parse_whole(tokenize(sql)?, |parser| parser.parse_query())
}

pub(crate) fn parse_expression(sql: &str) -> Result<Expr> {
    parse_whole(tokenize(sql)?, |parser| parser.parse_expr())
}

pub(crate) fn parse_name(sql: &str) -> Result<ast::ObjectName> {
    parse_whole(tokenize(sql)?, |parser| parser.parse_object_name(false))
}

fn tokenize(sql: &str) -> Result<Vec<TokenWithSpan>> {
    let mut tokens = noetl_plan::tokenize(sql)?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    Ok(tokens)
}

/// Returns what the tokens say, and the offset at which their text ends.
pub(super) fn statement(
    mut tokens: Vec<TokenWithSpan>,
    sql: &str,
    place: &mut Place,
) -> Result<(Kind, usize)> {
    let creates = tokens.iter().take(2).any(|token| is_word(token, "create"));
    let append_only = creates && strip_suffix(&mut tokens, ["append", "only"]);
    if creates {
        strip_suffix(&mut tokens, ["with", "data"]);
    }
    let query_start = (creates.then(|| tokens.iter().find(|token| is_word(token, "as"))).flatten())
        .map(|token| place.seek(sql, token.span.end));
    let end = place.seek(sql, tokens[tokens.len() - 1].span.end);
    // A view's own text keeps it, for the planner.
    let is_view = creates && tokens.iter().take(6).any(|token| is_word(token, "materialized"));
    if is_view {
        noetl_plan::strip_emit(&mut tokens);
    }
    let view = |view, explain| Kind::CreateView {
        view: Box::new(view),
        query: sql[query_start.unwrap_or(end)..end].trim().to_owned(),
        explain,
    };

    let kind = if tokens.len() == 1 && is_word(&tokens[0], "flush") {
        Kind::Flush
    } else if let Some(command) = SessionCommand::parse(&tokens)? {
        Kind::SessionCommand(command)
    } else if let Some(kind) = super::connector::parse(&tokens, append_only)? {
        kind
    } else {
        match parse_whole(tokens, |parser| parser.parse_statement())? {
            ast::Statement::CreateTable(table) => {
                Kind::CreateTable { table: Box::new(table), append_only }
            }
            ast::Statement::CreateView(created) => view(created, false),
            ast::Statement::Explain { statement, .. } if creates => match *statement {
                ast::Statement::CreateView(created) => view(created, true),
                _ => return Err(super::unsupported("EXPLAIN of this statement")),
            },
            other => Kind::Other(Box::new(other)),
        }
    };
    Ok((kind, end))
}

pub(super) fn parse_whole<T>(
    tokens: Vec<TokenWithSpan>,
    parse: impl FnOnce(&mut Parser) -> Result<T, ParserError>,
) -> Result<T> {
    let mut parser = noetl_plan::parser(tokens);
    let parsed = parse(&mut parser).and_then(|parsed| match parser.peek_token() {
        rest if rest.token == Token::EOF => Ok(parsed),
        rest => parser.expected("end of statement", rest),
    });
    parsed.map_err(noetl_plan::parser_error)
}

pub(super) fn is_word(token: &TokenWithSpan, word: &str) -> bool {
    matches!(&token.token, Token::Word(w) if w.quote_style.is_none() && w.value.eq_ignore_ascii_case(word))
}

fn strip_suffix(tokens: &mut Vec<TokenWithSpan>, words: [&str; 2]) -> bool {
    let found =
        matches!(&tokens[..], [_, .., a, b] if is_word(a, words[0]) && is_word(b, words[1]));
    if found {
        tokens.truncate(tokens.len() - 2);
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::expression_text;

    #[test]
    fn printed_expressions_parse_back() {
        for text in ["'a''''b'", r"'a\''b' || 'c'"] {
            assert_eq!(expression_text(&parse_expression(text).unwrap()), text);
        }
    }
}
