//! Bounds the depth and size of a query, since everything after parsing recurses over it.

use std::collections::HashMap;

use datafusion::sql::sqlparser::{
    ast::{Query, Statement, TableFactor},
    keywords::Keyword,
    tokenizer::{Token, TokenWithSpan},
};
use noetl_core::Result;

use super::{
    names,
    walk::{Part, walk},
};
use crate::too_complex;

pub(super) const MAX_VIEW_BYTES: usize = 1 << 20;
const MAX_NESTING: usize = 50;
const MAX_CHAIN: usize = 500;
const MAX_TABLES: usize = 250;

/// The operators seen so far inside one pair of brackets.
#[derive(Default)]
struct Level {
    /// In the current expression. Each makes the tree one deeper, though the parser only loops.
    operators: usize,
    set_operators: usize,
    /// The depth of the deepest bracket in the current expression, and of any before it.
    inner: usize,
    deepest: usize,
}

impl Level {
    fn depth(&self) -> usize {
        self.set_operators + self.deepest.max(self.operators + self.inner)
    }

    fn end_expression(&mut self) {
        self.deepest = self.deepest.max(self.operators + self.inner);
        (self.operators, self.inner) = (0, 0);
    }
}

pub fn check_depth(tokens: &[TokenWithSpan]) -> Result<()> {
    use Keyword as K;
    let (mut level, mut enclosing) = (Level::default(), Vec::new());
    for token in tokens {
        match &token.token {
            Token::LParen | Token::LBracket => {
                level.operators += usize::from(token.token == Token::LBracket);
                enclosing.push(std::mem::take(&mut level));
            }
            Token::RParen | Token::RBracket => {
                let depth = level.depth();
                level = enclosing.pop().unwrap_or_default();
                level.inner = level.inner.max(depth);
            }
            Token::SemiColon => level = Level::default(),
            Token::Comma => level.end_expression(),
            Token::Word(word) => match word.keyword {
                K::UNION | K::INTERSECT | K::EXCEPT | K::MINUS => level.set_operators += 1,
                K::SELECT => level.end_expression(),
                // Only the chain that a CASE is part of goes on past its branches.
                K::CASE => enclosing.push(std::mem::take(&mut level)),
                K::WHEN | K::THEN | K::ELSE => level.end_expression(),
                K::END if !enclosing.is_empty() => {
                    let depth = level.depth();
                    level = enclosing.pop().unwrap_or_default();
                    level.inner = level.inner.max(depth);
                }
                K::AND
                | K::OR
                | K::XOR
                | K::IS
                | K::IN
                | K::NOT
                | K::LIKE
                | K::ILIKE
                | K::AT
                | K::SIMILAR
                | K::BETWEEN
                | K::COLLATE
                | K::NOTNULL
                | K::OPERATOR
                | K::OVERLAPS
                | K::REGEXP
                | K::RLIKE
                | K::MATCH
                | K::MEMBER => level.operators += 1,
                _ => {}
            },
            Token::Whitespace(_)
            | Token::Period
            | Token::Number(..)
            | Token::SingleQuotedString(_)
            | Token::Placeholder(_) => {}
            _ => level.operators += 1,
        }
        if enclosing.len() > MAX_NESTING {
            return Err(too_complex(format!("it nests more than {MAX_NESTING} levels deep")));
        }
        if level.depth() > MAX_CHAIN {
            return Err(too_complex(format!("it chains more than {MAX_CHAIN} operators")));
        }
    }
    Ok(())
}

/// A CTE is planned anew at each use, so a short query can stand for a vast one.
pub(super) fn check_expansion(statement: &mut Statement) -> Result<()> {
    let mut cte_names: HashMap<*const Query, String> = HashMap::new();
    let mut cte_tables: HashMap<String, usize> = HashMap::new();
    let (mut tables, mut enclosing) = (0, Vec::new());
    walk(statement, &mut |part| {
        match part {
            Part::QueryStart(query) => {
                for cte in query.with.iter().flat_map(|with| &with.cte_tables) {
                    cte_names.insert(&raw const *cte.query, names::folded(&cte.alias.name));
                }
                enclosing.push(std::mem::take(&mut tables));
            }
            Part::Query(query) => {
                let own = std::mem::replace(&mut tables, enclosing.pop().unwrap_or_default());
                match cte_names.remove(&std::ptr::from_ref(query)) {
                    Some(name) => {
                        let known = cte_tables.entry(name).or_default();
                        *known = own.max(*known).max(1);
                    }
                    None => tables += own,
                }
            }
            Part::Table(TableFactor::Table { name, .. }) => {
                tables += cte_tables.get(&names::last_part(name)).unwrap_or(&1);
            }
            Part::Table(_) => tables += 1,
            Part::SelectStart(_) | Part::Select(_) | Part::Expr(_) => {}
        }
        match tables {
            ..=MAX_TABLES => Ok(()),
            _ => Err(too_complex(format!("it reads tables more than {MAX_TABLES} times"))),
        }
    })
}
