//! The syntax of the statements for sources, sinks and tables with a connector.

use datafusion::sql::sqlparser::{
    ast::{ColumnDef, Expr, Ident, ObjectName, TableConstraint},
    keywords::Keyword,
    parser::{Parser, ParserError},
    tokenizer::{Token, TokenWithSpan},
};
use noetl_core::Result;
use noetl_pb::StepKind;

use super::{
    Kind,
    parse::{is_word, parse_whole},
    words::Words,
};

pub(crate) struct CreateConnector {
    /// A source, a table or a sink.
    pub kind: StepKind,
    pub name: ObjectName,
    pub if_not_exists: bool,
    pub columns: Vec<ColumnDef>,
    pub constraints: Vec<TableConstraint>,
    /// `WATERMARK FOR column AS expression`.
    pub watermarks: Vec<(Ident, Expr)>,
    pub append_only: bool,
    /// What a sink reads.
    pub from: Option<ObjectName>,
    /// Each key is a dotted path.
    pub options: Vec<(Vec<Ident>, Expr)>,
}

/// `None` if it is a statement of another kind. `append_only` says that it ended in `APPEND ONLY`.
pub(super) fn parse(tokens: &[TokenWithSpan], append_only: bool) -> Result<Option<Kind>> {
    let [verb, noun, rest @ ..] = tokens else { return Ok(None) };
    let kind = match () {
        () if is_word(noun, "source") => StepKind::Source,
        () if is_word(noun, "sink") => StepKind::Sink,
        () if is_word(noun, "table") && is_word(verb, "create") && has_connector_syntax(rest) => {
            StepKind::Table
        }
        () => return Ok(None),
    };
    let create = is_word(verb, "create")
        .then(|| parse_whole(rest.to_vec(), |parser| create(parser, kind, append_only)));
    Ok(create.transpose()?.map(|create| Kind::CreateConnector(Box::new(create))))
}

fn has_connector_syntax(tokens: &[TokenWithSpan]) -> bool {
    let options = tokens.iter().position(|token| is_word(token, "with")).unwrap_or(tokens.len());
    let names_connector =
        |pair: &[TokenWithSpan]| is_word(&pair[0], "connector") && pair[1].token == Token::Eq;
    tokens[options..].windows(2).any(names_connector)
        || tokens.windows(2).any(|pair| is_word(&pair[0], "watermark") && is_word(&pair[1], "for"))
}

fn create(
    parser: &mut Parser,
    kind: StepKind,
    append_only: bool,
) -> Result<CreateConnector, ParserError> {
    let mut create = CreateConnector {
        kind,
        if_not_exists: parser.parse_keywords(&[Keyword::IF, Keyword::NOT, Keyword::EXISTS]),
        name: parser.parse_object_name(false)?,
        columns: Vec::new(),
        constraints: Vec::new(),
        watermarks: Vec::new(),
        append_only,
        from: None,
        options: Vec::new(),
    };
    if kind == StepKind::Sink {
        if !parser.parse_keyword(Keyword::FROM) {
            return parser.expected("FROM and a table or a view", parser.peek_token());
        }
        create.from = Some(parser.parse_object_name(false)?);
    } else if parser.consume_token(&Token::LParen) {
        parser.parse_comma_separated(|parser| element(parser, &mut create))?;
        parser.expect_token(&Token::RParen)?;
    }
    create.append_only |= parser.words("append only");
    if !parser.parse_keyword(Keyword::WITH) {
        let wanted = match kind {
            StepKind::Table => "WITH (connector = …), which a table with WATERMARK FOR needs",
            _ => "WITH (connector = …)",
        };
        return parser.expected(wanted, parser.peek_token());
    }
    parser.expect_token(&Token::LParen)?;
    create.options = parser.parse_comma_separated(option)?;
    parser.expect_token(&Token::RParen)?;
    Ok(create)
}

fn element(parser: &mut Parser, create: &mut CreateConnector) -> Result<(), ParserError> {
    if parser.words("watermark for") {
        let column = parser.parse_identifier()?;
        parser.expect_keyword_is(Keyword::AS)?;
        create.watermarks.push((column, parser.parse_expr()?));
    } else if let Some(constraint) = parser.parse_optional_table_constraint()? {
        create.constraints.push(constraint);
    } else {
        create.columns.push(parser.parse_column_def()?);
    }
    Ok(())
}

fn option(parser: &mut Parser) -> Result<(Vec<Ident>, Expr), ParserError> {
    let mut key = vec![parser.parse_identifier()?];
    while parser.consume_token(&Token::Period) {
        key.push(parser.parse_identifier()?);
    }
    parser.expect_token(&Token::Eq)?;
    Ok((key, parser.parse_expr()?))
}
