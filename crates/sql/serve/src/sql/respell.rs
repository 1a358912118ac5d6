//! Statements that the parser lacks, or takes for queries, in terms of those that it has.

use datafusion::sql::sqlparser::{
    ast::{self, Query, SetExpr, helpers::stmt_create_table::CreateTableBuilder},
    tokenizer::{Token, TokenWithSpan},
};
use noetl_core::Result;
use noetl_plan::Part;

use super::{Kind, parse::is_word};

/// Spells a few things the way that the parser knows them.
pub(super) fn respelled(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    // Every table is durable, which is more than this asks.
    if matches!(&tokens[..], [verb, next, ..] if is_word(verb, "create") && is_word(next, "unlogged"))
    {
        tokens.remove(1);
    }
    for at in 1..if is_word(&tokens[0], "copy") { tokens.len() } else { 0 } {
        let switch = [("on", "TRUE"), ("off", "FALSE")]
            .into_iter()
            .find(|switch| is_word(&tokens[at], switch.0));
        if let Some((_, value)) = switch
            .filter(|_| is_word(&tokens[at - 1], "freeze") || is_word(&tokens[at - 1], "header"))
        {
            tokens[at].token = Token::make_keyword(value);
        }
    }
    if is_word(&tokens[0], "table") {
        let select = [Token::make_keyword("SELECT"), Token::Mul, Token::make_keyword("FROM")];
        tokens.splice(..1, select.map(TokenWithSpan::wrap));
    }
    if is_word(&tokens[0], "update") { with_plain_targets(tokens) } else { tokens }
}

/// What [`with_plain_targets`] assigns a subscript to.
pub(crate) const SUBSCRIPT: &str = "[]";

/// The parser takes no `SET a[i] = v`, so it gets `SET "[]" = (i), a = v`.
fn with_plain_targets(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let (mut plain, mut depth, mut column, mut is_in_list) =
        (Vec::<TokenWithSpan>::new(), 0, None, false);
    for token in tokens {
        depth -= i32::from(matches!(token.token, Token::RParen | Token::RBracket));
        let starts_target = || {
            is_in_list
                && matches!(&plain[..], [.., before, _] if is_word(before, "set") || before.token == Token::Comma)
        };
        let opens = matches!(token.token, Token::LParen | Token::LBracket);
        match token.token {
            Token::LBracket if depth == 0 && starts_target() => {
                column = plain.pop();
                plain.extend(
                    [Token::make_word(SUBSCRIPT, Some('"')), Token::Eq, Token::LParen]
                        .map(TokenWithSpan::wrap),
                );
            }
            Token::RBracket if depth == 0 && column.is_some() => {
                plain.extend(
                    [Token::RParen, Token::Comma]
                        .map(TokenWithSpan::wrap)
                        .into_iter()
                        .chain(column.take()),
                );
            }
            _ => {
                if depth == 0
                    && ["set", "where", "returning"].iter().any(|word| is_word(&token, word))
                {
                    is_in_list = is_word(&token, "set");
                }
                plain.push(token);
            }
        }
        depth += i32::from(opens);
    }
    plain
}

/// `SELECT … INTO` and `WITH … INSERT` are parsed as queries.
pub(super) fn of_query(mut query: Box<Query>) -> Result<Kind> {
    if let Some(into) = super::first_select(&mut query.body).and_then(|select| select.into.take()) {
        let table =
            CreateTableBuilder::new(into.name).temporary(into.temporary).query(Some(query)).build();
        return Ok(Kind::CreateTable {
            table: Box::new(table),
            append_only: false,
            is_filled: true,
        });
    }
    if let SetExpr::Insert(ast::Statement::Insert(insert)) = query.body.as_mut()
        && let Some(source) = insert.source.as_mut().filter(|source| source.with.is_none())
    {
        source.with = query.with.take();
        return Ok(Kind::Other(Box::new(ast::Statement::Insert(insert.clone()))));
    }
    if let (Some(with), SetExpr::Update(write) | SetExpr::Delete(write) | SetExpr::Merge(write)) =
        (&query.with, query.body.as_mut())
    {
        inline_ctes(write, with)?;
        return Ok(Kind::Other(Box::new(write.clone())));
    }
    Ok(Kind::Other(Box::new(ast::Statement::Query(query))))
}

/// Makes each use of a CTE in a write a subquery, which has the `WITH`.
fn inline_ctes(write: &mut ast::Statement, with: &ast::With) -> Result<()> {
    let is_cte = |name: &ast::ObjectName| {
        name.0.len() == 1
            && with
                .cte_tables
                .iter()
                .any(|cte| super::folded(&cte.alias.name) == super::last_part(name))
    };
    noetl_plan::walk(write, &mut |part| match part {
        Part::QueryStart(inner) if inner.with.is_some() => {
            Err(super::unsupported("a WITH both before a write and inside it"))
        }
        Part::Table(table) => {
            if let ast::TableFactor::Table { name, alias, args: None, .. } = table
                && is_cte(name)
            {
                let alias = alias.take().unwrap_or_else(|| {
                    noetl_plan::table_alias(super::quoted_ident(super::last_part(name)), [])
                });
                let mut rows = noetl_plan::query_like("SELECT * FROM source", &[], Some(table))?;
                rows.with = Some(with.clone());
                *table = noetl_plan::derived(rows, alias, false);
            }
            Ok(())
        }
        _ => Ok(()),
    })
}
