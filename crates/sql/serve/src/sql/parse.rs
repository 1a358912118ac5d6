//! Parses one statement. It keeps its own text, since a view stores it and a write may be forwarded.

use std::ops::ControlFlow;

use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::sql::sqlparser::{
    ast::{self, Expr, Query, visit_relations},
    parser::{Parser, ParserError},
    tokenizer::{Token, TokenWithSpan},
};
use noetl_core::Result;

use super::{
    CursorCommand, Ddl, SessionCommand,
    bind::parameter_count,
    cursor, objects,
    respell::{of_query, respelled},
    roles,
    script::RowChunk,
    tokens::Place,
    words::Parsed,
};

pub(crate) struct Statement {
    pub text: String,
    /// Where that starts in its script, in bytes.
    pub start: usize,
    pub kind: Kind,
    pub(super) leading_rows: Vec<RowChunk>,
    pub(super) _memory: Option<MemoryReservation>,
}

impl Statement {
    pub(crate) fn parameter_count(&self) -> usize {
        match &self.kind {
            Kind::Other(tree) => parameter_count(&**tree),
            Kind::CreateTable { table, .. } => parameter_count(&table.query),
            Kind::Cursor(CursorCommand::Declare { query, .. }) => parameter_count(query),
            _ => 0,
        }
    }

    /// Gives the parameters that are cast to `oid` that type, which we otherwise take for `bigint`.
    pub(crate) fn declare_oids(&self, oids: &mut [u32]) {
        let Kind::Other(tree) = &self.kind else { return };
        let _: ControlFlow<()> = ast::visit_expressions(&**tree, |expr| {
            if let Expr::Cast { expr, data_type, .. } = expr
                && let Some(open @ 0) =
                    super::parameter_index(expr).and_then(|index| oids.get_mut(index))
            {
                *open = crate::system::wire_oid(
                    data_type.to_string().to_lowercase().trim_start_matches("pg_catalog."),
                )
                .filter(|oid| *oid != 18)
                .unwrap_or(0);
            }
            ControlFlow::Continue(())
        });
    }

    /// Its text, unless that may hold a password.
    pub(crate) fn shown_text(&self) -> &str {
        match &self.kind {
            Kind::Ddl(ddl) if matches!(**ddl, Ddl::Role { .. }) => "(a statement about a role)",
            Kind::Refused(_) => "",
            _ => &self.text,
        }
    }

    /// Its first word, in upper case.
    pub(crate) fn command(&self) -> String {
        self.text
            .split(|c: char| !c.is_ascii_alphabetic())
            .next()
            .unwrap_or_default()
            .to_ascii_uppercase()
    }

    pub(crate) fn is_query(&self) -> bool {
        matches!(&self.kind, Kind::Other(tree) if matches!(**tree, ast::Statement::Query(_)))
    }

    /// Whatever is not known to change nothing counts as a write.
    pub(crate) fn is_read_only(&self) -> bool {
        match &self.kind {
            Kind::SessionCommand(_)
            | Kind::Cursor(_)
            | Kind::Flush { .. }
            | Kind::Nothing { .. }
            | Kind::Refused(_)
            | Kind::CreateView { explain: true, .. } => true,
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
            ast::Statement::Merge(_) => false,
            _ => true,
        }
    }
}

pub(crate) enum Kind {
    SessionCommand(SessionCommand),
    Cursor(CursorCommand),
    /// `FLUSH`, or the `REFRESH` of these views.
    Flush {
        tag: &'static str,
        names: Vec<ast::ObjectName>,
    },
    /// It asks for what is so already, of these relations.
    Nothing {
        tag: &'static str,
        names: Vec<ast::ObjectName>,
    },
    /// What it is that is not supported.
    Refused(String),
    Ddl(Box<Ddl>),
    CreateTable {
        table: Box<ast::CreateTable>,
        append_only: bool,
        /// False for `WITH NO DATA`.
        is_filled: bool,
    },
    /// `query` is the text after `AS`.
    CreateView {
        view: Box<ast::CreateView>,
        query: String,
        explain: bool,
    },
    CreateConnector(Box<super::CreateConnector>),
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
    let append_only = creates && strip_suffix(&mut tokens, &["append", "only"]);
    let is_filled = !creates
        || strip_suffix(&mut tokens, &["with", "data"])
        || !strip_suffix(&mut tokens, &["with", "no", "data"]);
    let (start, last) = (*place, tokens[tokens.len() - 1].span.end);
    let end = place.seek(sql, last);
    let text_from = |from| sql[{ start }.seek(sql, from).min(end)..end].trim();
    let after_as = |tokens: &[TokenWithSpan]| {
        text_from(
            tokens.iter().find(|token| is_word(token, "as")).map_or(last, |token| token.span.end),
        )
    };
    if let Some(command) = SessionCommand::parse(&tokens)? {
        return Ok((Kind::SessionCommand(command), end));
    }
    if OWN_COMMANDS.split(' ').any(|word| is_word(&tokens[0], word)) {
        let rest = |parser: &Parser| text_from(parser.peek_token().span.start).to_owned();
        type OwnParser<'a> = &'a dyn Fn(&mut Parser) -> Parsed<Option<Kind>>;
        let parsers: [OwnParser<'_>; 4] = [
            &roles::parse,
            &|parser| objects::parse(parser, &rest),
            &objects::parse_maintenance,
            &|parser| cursor::parse(parser, after_as(&tokens)),
        ];
        if let Some(kind) =
            parsers.into_iter().find_map(|parse| parse_own(&tokens, parse).transpose())
        {
            return Ok((kind?, end));
        }
    }
    if let Some(kind) = super::connector::parse(&tokens, append_only)? {
        return Ok((kind, end));
    }
    // A view's own text keeps it, for the planner.
    let (query, is_view) = (
        creates.then(|| after_as(&tokens)),
        creates && tokens.iter().take(6).any(|token| is_word(token, "materialized")),
    );
    if is_view {
        noetl_plan::strip_emit(&mut tokens);
    }
    if let Some(what) = refused_command(&tokens)
        .or((is_view && !is_filled).then(|| "WITH NO DATA on a view".into()))
    {
        return Ok((Kind::Refused(what), end));
    }
    let view = |view, explain| Kind::CreateView {
        view: Box::new(view),
        query: query.unwrap_or_default().to_owned(),
        explain,
    };
    let kind = match parse_whole(respelled(tokens), |parser| parser.parse_statement())? {
        ast::Statement::CreateTable(table) => {
            Kind::CreateTable { table: Box::new(table), append_only, is_filled }
        }
        ast::Statement::CreateView(created) => view(created, false),
        ast::Statement::Explain { statement, .. } if creates => match *statement {
            ast::Statement::CreateView(created) => view(created, true),
            _ => return Err(super::unsupported("EXPLAIN of this statement")),
        },
        ast::Statement::Query(query) => of_query(query)?,
        other => Kind::Other(Box::new(other)),
    };
    Ok((kind, end))
}

/// The first words of the statements that we may parse ourselves.
const OWN_COMMANDS: &str = "alter analyse analyze close comment create declare drop execute fetch flush grant lock move prepare refresh revoke vacuum";

fn parse_own(
    tokens: &[TokenWithSpan],
    parse: &dyn Fn(&mut Parser) -> Parsed<Option<Kind>>,
) -> Result<Option<Kind>> {
    parse_whole(tokens.to_vec(), |parser| {
        let kind = parse(parser)?;
        while matches!(kind, None | Some(Kind::Refused(_)))
            && parser.next_token().token != Token::EOF
        {}
        Ok(kind)
    })
}

/// PostgreSQL's commands that the parser would call a syntax error.
fn refused_command(tokens: &[TokenWithSpan]) -> Option<String> {
    let is_any =
        |token: &TokenWithSpan, words: &str| words.split(' ').any(|word| is_word(token, word));
    let others = "aggregate cast collation database domain event extension foreign operator policy procedure publication rule sequence \
        statistics subscription system tablespace trigger type";
    match tokens {
        [first, ..]
            if is_any(
                first,
                "call checkpoint cluster do import listen load notify reassign reindex security",
            ) =>
        {
            Some(first.to_string().to_uppercase())
        }
        [verb, noun, ..] if is_any(verb, "create alter") && is_any(noun, others) => {
            Some(format!("{verb} {noun}").to_uppercase())
        }
        _ => None,
    }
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

fn strip_suffix(tokens: &mut Vec<TokenWithSpan>, words: &[&str]) -> bool {
    let kept = tokens.len().saturating_sub(words.len());
    let found =
        kept > 0 && tokens[kept..].iter().zip(words).all(|(token, word)| is_word(token, word));
    if found {
        tokens.truncate(kept);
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
