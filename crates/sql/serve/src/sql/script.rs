//! Cuts SQL text into statements, within the statements' memory.
//!
//! A syntax tree is hundreds of times as large as its text. So a long script is parsed again as it
//! runs, and the first rows of a long `INSERT … VALUES` stay text until they are wanted.

use std::sync::Arc;

use datafusion::{
    execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation},
    sql::sqlparser::{
        ast::{self, Expr, Parens},
        tokenizer::{Token, TokenWithSpan},
    },
};
use noetl_core::Result;

use super::{
    Kind, Statement,
    parse::{is_word, parse_whole, statement},
    plain_values,
    tokens::{Place, Tokens},
};
use crate::query;

/// The statements that start within this much of a script are parsed only once.
const KEPT_BYTES: usize = if cfg!(test) { 20 } else { 8 << 10 };
/// About what a token takes by the time that its statement is planned.
const BYTES_PER_TOKEN: usize = 1024;
/// Tokens are counted this many at a time. A shorter statement runs even when memory is full.
const COUNTED_TOKENS: usize = 1024;
const TOKENS_PER_CHUNK: usize = if cfg!(test) { 8 } else { 4096 };

/// Rows of a VALUES list that are still text, within their statement's.
pub(super) struct RowChunk {
    start: Place,
    end: usize,
}

impl Statement {
    /// The rows of an `INSERT … VALUES` that come before those in its tree, some at a time.
    pub(crate) fn leading_rows(&self) -> impl Iterator<Item = Result<Vec<Parens<Vec<Expr>>>>> {
        self.leading_rows.iter().map(|RowChunk { start, end }| {
            let tokens = Tokens::new(&self.text[..*end], *start).collect::<Result<_>>()?;
            Ok(parse_whole(tokens, |parser| parser.parse_values(false, false))?.rows)
        })
    }
}

/// A script's statements. It fails at once if any of them has a syntax error.
pub(crate) fn parse<'a>(
    sql: &'a str,
    pool: &'a Arc<dyn MemoryPool>,
) -> Result<impl Iterator<Item = Result<Statement>> + 'a> {
    let tokens = Tokens::new(super::utf8(sql.as_bytes())?, Place::START);
    let (mut script, mut kept) = (Script { sql, pool, tokens, place: Place::START }, Vec::new());
    while script.place.offset < KEPT_BYTES
        && let Some(statement) = script.next()
    {
        kept.push(Ok(statement?));
    }
    script.clone().try_for_each(|statement| statement.map(drop))?;
    Ok(kept.into_iter().chain(script))
}

#[derive(Clone)]
struct Script<'a> {
    sql: &'a str,
    pool: &'a Arc<dyn MemoryPool>,
    tokens: Tokens<'a>,
    /// The end of the last statement.
    place: Place,
}

impl Iterator for Script<'_> {
    type Item = Result<Statement>;

    fn next(&mut self) -> Option<Self::Item> {
        let first =
            self.tokens.find(|token| !matches!(token, Ok(t) if t.token == Token::SemiColon));
        Some(first?.and_then(|first| self.statement(first, true)))
    }
}

impl Script<'_> {
    fn statement(&mut self, first: TokenWithSpan, may_chunk: bool) -> Result<Statement> {
        self.place.seek(self.sql, first.span.start);
        let (start, mut memory) = (self.place, None);
        let mut values = ValuesList::new(may_chunk && is_word(&first, "insert"));
        let (mut tokens, mut chunks) = (vec![first], Vec::new());
        while let Some(token) =
            self.tokens.next().transpose()?.filter(|t| t.token != Token::SemiColon)
        {
            match values.chunk_before(&token, &tokens) {
                Some(first_row) => {
                    let rows = tokens.split_off(first_row);
                    noetl_plan::check_depth(&rows)?;
                    self.place.seek(self.sql, rows[0].span.start);
                    let from = self.place.within(start.offset);
                    let end = self.place.seek(self.sql, token.span.start) - start.offset;
                    chunks.push(RowChunk { start: from, end });
                }
                None => tokens.push(token),
            }
            if tokens.len().is_multiple_of(COUNTED_TOKENS) {
                // A statement that is too complex for any memory limit should be told that.
                if tokens.len().is_power_of_two() {
                    noetl_plan::check_depth(&tokens)?;
                }
                self.reserve(&mut memory, tokens.len() * BYTES_PER_TOKEN)?;
            }
        }
        noetl_plan::check_depth(&tokens)?;
        let (kind, end) = statement(tokens, self.sql, &mut self.place)?;
        let is_plain = |tree: &ast::Statement| matches!(tree, ast::Statement::Insert(insert) if insert.source.as_deref().and_then(plain_values).is_some());
        if !chunks.is_empty() && !matches!(&kind, Kind::Other(tree) if is_plain(tree)) {
            (self.tokens, self.place) = (Tokens::new(self.sql, start), start);
            let first = self.tokens.next().expect("it was read before")?;
            return self.statement(first, false);
        }
        let text = self.sql[start.offset..end].to_owned();
        Ok(Statement { text, start: start.offset, kind, leading_rows: chunks, _memory: memory })
    }

    fn reserve(&self, memory: &mut Option<MemoryReservation>, bytes: usize) -> Result<()> {
        let new = || MemoryConsumer::new("syntax tree").register(self.pool);
        memory.get_or_insert_with(new).try_resize(bytes).map_err(query::error)
    }
}

/// Follows the tokens of an INSERT, to find the rows that can stay text.
struct ValuesList {
    may_chunk: bool,
    depth: usize,
    /// The number of the token after VALUES.
    first_row: Option<usize>,
}

impl ValuesList {
    fn new(may_chunk: bool) -> Self {
        Self { may_chunk, depth: 0, first_row: None }
    }

    /// If `token` is a comma that ends a chunk, the number of that chunk's first token.
    fn chunk_before(&mut self, token: &TokenWithSpan, before: &[TokenWithSpan]) -> Option<usize> {
        match &token.token {
            _ if !self.may_chunk => {}
            Token::LParen => self.depth += 1,
            Token::RParen => self.depth = self.depth.saturating_sub(1),
            Token::Comma if self.depth == 0 => {
                return self.first_row.filter(|first| before.len() - first >= TOKENS_PER_CHUNK);
            }
            // Parameters and the tables that subqueries read must show in the tree.
            Token::Placeholder(_) => self.may_chunk = false,
            _ if is_word(token, "select") || is_word(token, "table") => self.may_chunk = false,
            _ if self.depth > 0 => {}
            _ if self.first_row.is_some() => self.may_chunk = false,
            _ if is_word(token, "values") => self.first_row = Some(before.len() + 1),
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use datafusion::execution::memory_pool::GreedyMemoryPool;

    use super::*;

    fn statements(sql: &str) -> Result<Vec<Statement>> {
        let pool: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(2 << 20));
        parse(sql, &pool)?.collect()
    }

    #[test]
    fn each_statement_keeps_its_own_text() {
        let sql = "SELECT 'é;''''' ; -- note\n;\nCREATE MATERIALIZED VIEW v AS\n SELECT 'a\\' AS b WITH DATA;flush";
        let statements = statements(sql).unwrap();
        assert_eq!(statements.len(), 3);
        assert_eq!(statements[0].text, "SELECT 'é;'''''");
        let Kind::CreateView { query, .. } = &statements[1].kind else { panic!("not a view") };
        assert_eq!(query, "SELECT 'a\\' AS b");
        assert!(matches!(statements[2].kind, Kind::Flush { .. }));
    }

    #[test]
    fn rows_that_stay_text_are_the_first_ones_in_order() {
        let rows = "(1, 'é'), (2, f(1, 2)),\n(3, ARRAY[1, 2]), (4, ','), (5, 'x'), (6, 'y')";
        for (rest, leading) in
            [("", 5), (" RETURNING a, b, c", 5), (", ($1, 'z'), (8, '')", 5), (" LIMIT 1", 0)]
        {
            let sql = format!("FLUSH; INSERT INTO t (a, b) VALUES {rows}{rest}; FLUSH");
            let statement = statements(&sql).unwrap().swap_remove(1);
            let first: Vec<_> = statement.leading_rows().flat_map(Result::unwrap).collect();
            assert_eq!(first.len(), leading, "{rest}");
            let Kind::Other(mut tree) = statement.kind else { panic!("not an insert") };
            let ast::Statement::Insert(insert) = &mut *tree else { panic!("not an insert") };
            let ast::SetExpr::Values(values) = &mut *insert.source.as_mut().unwrap().body else {
                panic!("no VALUES")
            };
            values.rows.splice(..0, first);
            assert_eq!(
                tree.to_string(),
                noetl_plan::parse(&statement.text).unwrap()[0].to_string()
            );
        }
    }

    #[test]
    fn a_tree_that_would_not_fit_is_refused_and_a_late_syntax_error_stops_a_script() {
        let items = vec!["(1)"; 2000].join(", ");
        assert!(statements(&format!("INSERT INTO t VALUES {items}")).is_ok());
        let error = statements(&format!("SELECT 1 IN ({items})")).err().unwrap();
        assert_eq!(error.sqlstate(), Some("53200"));
        let pool: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(0));
        assert!(parse(&format!("{} SELEC", "SELECT 1;".repeat(9)), &pool).is_err());
    }
}
