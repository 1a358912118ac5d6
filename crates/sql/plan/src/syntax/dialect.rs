//! PostgreSQL's dialect, without the parser's exponential cases and its wrong precedences.
//!
//! The stock dialect parses each function argument twice, first as the name of a named one, so
//! thirty nested calls take hours. After a syntax error the parser also retries what encloses it.

use std::{any::TypeId, cell::Cell};

use datafusion::sql::sqlparser::{
    ast::{BinaryOperator, Expr, UnaryOperator},
    dialect::{Dialect, PostgreSqlDialect, Precedence},
    keywords::Keyword,
    parser::{Parser, ParserError},
    tokenizer::{Token, TokenWithSpan},
};

/// The parser's own count, which takes up to four steps for a level of nesting.
const MAX_RECURSION: usize = 256;
const ATTEMPTS_PER_TOKEN: usize = 8;
const SPARE_ATTEMPTS: usize = 10_000;

thread_local! {
    /// How many more expressions this thread's latest parser may start.
    static ATTEMPTS_LEFT: Cell<usize> = const { Cell::new(0) };
}

/// A parser that takes linear time, or gives up. Use it on the thread that made it.
pub fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    let tokens = super::event_time::mark_joins(super::exclusion::mark(plain_operators(tokens)));
    ATTEMPTS_LEFT.set(SPARE_ATTEMPTS + ATTEMPTS_PER_TOKEN * tokens.len());
    Parser::new(&Bounded).with_recursion_limit(MAX_RECURSION).with_tokens_with_locations(tokens)
}

/// Makes `OPERATOR(pg_catalog.=)` the plain operator, since the parser takes no `ANY` after it.
fn plain_operators(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let is_spelled_out = |six: &[TokenWithSpan]| {
        matches!(&six[0].token, Token::Word(word) if word.keyword == Keyword::OPERATOR)
            && (&six[1].token, &six[3].token, &six[5].token)
                == (&Token::LParen, &Token::Period, &Token::RParen)
    };
    let starts: Vec<_> = (0..)
        .zip(tokens.windows(6))
        .filter(|(_, six)| is_spelled_out(six))
        .map(|(at, _)| at)
        .collect();
    for start in starts.into_iter().rev() {
        tokens.swap(start, start + 4);
        tokens.drain(start + 1..start + 6);
    }
    tokens
}

fn between_symmetric(
    parser: &mut Parser,
    value: &Expr,
    precedence: u8,
) -> Result<Expr, ParserError> {
    let low = parser.parse_subexpr(precedence)?;
    parser.expect_keyword_is(Keyword::AND)?;
    let high = parser.parse_subexpr(precedence)?;
    let between = |low: &Expr, high: &Expr| {
        let [expr, low, high] = [value, low, high].map(|part| Box::new(part.clone()));
        Box::new(Expr::Between { expr, negated: false, low, high })
    };
    let (left, right) = (between(&low, &high), between(&high, &low));
    Ok(Expr::Nested(Box::new(Expr::BinaryOp { left, op: BinaryOperator::Or, right })))
}

#[derive(Debug)]
struct Bounded;

macro_rules! as_postgres {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $kind),*) -> $result {
            PostgreSqlDialect {}.$name($($argument),*)
        }
    )*};
    ($($name:ident),*) => { as_postgres!($($name() -> bool;)*); };
}

impl Dialect for Bounded {
    /// The stock parser takes `3 ^ 2` for the operand of `-3 ^ 2`.
    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        if ATTEMPTS_LEFT.replace(ATTEMPTS_LEFT.get().saturating_sub(1)) == 0 {
            return Some(Err(ParserError::RecursionLimitExceeded));
        }
        let negated = |operand| Expr::UnaryOp { op: UnaryOperator::Minus, expr: Box::new(operand) };
        parser
            .consume_token(&Token::Minus)
            .then(|| parser.parse_subexpr(self.prec_value(Precedence::Caret)).map(negated))
    }

    /// The stock parser takes `b AND c` for the operand of `a IS DISTINCT FROM b AND c`.
    fn parse_infix(
        &self,
        parser: &mut Parser,
        left: &Expr,
        precedence: u8,
    ) -> Option<Result<Expr, ParserError>> {
        use Keyword::{BETWEEN, DISTINCT, FROM, IS, NOT, SYMMETRIC};
        let test = match () {
            () if parser.parse_keywords(&[IS, DISTINCT, FROM]) => Expr::IsDistinctFrom,
            () if parser.parse_keywords(&[IS, NOT, DISTINCT, FROM]) => Expr::IsNotDistinctFrom,
            () if parser.parse_keywords(&[BETWEEN, SYMMETRIC]) => {
                return Some(between_symmetric(parser, left, precedence));
            }
            () if parser.parse_keywords(&[NOT, BETWEEN, SYMMETRIC]) => {
                let negated = |test| Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(test) };
                return Some(between_symmetric(parser, left, precedence).map(negated));
            }
            () => return None,
        };
        let right = parser.parse_subexpr(precedence);
        Some(right.map(|right| test(Box::new(left.clone()), Box::new(right))))
    }

    /// The stock parser takes the `ON` of `INSERT … SELECT 1 ON CONFLICT` for a column's name.
    fn is_column_alias(&self, keyword: &Keyword, parser: &mut Parser) -> bool {
        *keyword != Keyword::ON && PostgreSqlDialect {}.is_column_alias(keyword, parser)
    }

    as_postgres! {
        dialect() -> TypeId;
        is_identifier_start(character: char) -> bool;
        is_identifier_part(character: char) -> bool;
        is_reserved_for_identifier(keyword: Keyword) -> bool;
        get_next_precedence(parser: &Parser) -> Option<Result<u8, ParserError>>;
        prec_value(precedence: Precedence) -> u8;
    }

    as_postgres! {
        allow_extract_custom, allow_extract_single_quotes, supports_alter_column_type_using,
        supports_array_typedef_with_brackets, supports_bitwise_shift_operators,
        supports_comma_separated_trim, supports_comment_on, supports_create_index_with_clause,
        supports_create_table_like_parenthesized, supports_empty_projections,
        supports_explain_with_utility_options, supports_factorial_operator,
        supports_filter_during_aggregation, supports_geometric_types, supports_group_by_expr,
        supports_insert_table_alias, supports_interval_options, supports_listen_notify,
        supports_notnull_operator, supports_select_wildcard_with_alias, supports_set_names,
        supports_xml_expressions
    }
}
