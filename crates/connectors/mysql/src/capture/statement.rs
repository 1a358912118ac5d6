//! What a statement in the log may have done to a table.
//!
//! The log has no rows for DDL, nor for a session that logs statements. Whatever names a table counts
//! as having rewritten it, unless it is of a form that is known to leave its rows as they were.

use sqlparser::{
    dialect::MySqlDialect,
    tokenizer::{Token, Tokenizer},
};

use super::table::TableName;

/// The ways that a clause of `ALTER TABLE` begins if it keeps every value in its place.
const HARMLESS_CLAUSES: [&[&str]; 15] = [
    &["ADD"],
    &["ALGORITHM"],
    &["ALTER"],
    &["AUTO_INCREMENT"],
    &["COMMENT"],
    &["FORCE"],
    &["LOCK"],
    &["DROP", "CHECK"],
    &["DROP", "CONSTRAINT"],
    &["DROP", "FOREIGN"],
    &["DROP", "INDEX"],
    &["DROP", "KEY"],
    &["RENAME", "INDEX"],
    &["RENAME", "KEY"],
    &["REORGANIZE"],
];
const HARMLESS_STATEMENTS: [&[&str]; 11] = [
    &["ANALYZE"],
    &["CREATE"],
    &["FLUSH"],
    &["GRANT"],
    &["OPTIMIZE"],
    &["REVOKE"],
    &["SAVEPOINT"],
    &["DROP", "INDEX"],
    &["DROP", "TEMPORARY"],
    &["DROP", "TRIGGER"],
    &["DROP", "VIEW"],
];

#[derive(Debug, PartialEq)]
pub(super) enum Effect {
    None,
    /// Its definition may have changed, but not the values or places of its columns.
    Definition,
    Rows,
}

pub(super) struct Statement {
    text: String,
    /// The session's default.
    schema: String,
    /// Absent if the text could not be read.
    tokens: Option<Vec<Token>>,
}

pub(super) fn tokens(text: &str) -> Option<Vec<Token>> {
    let mut tokens = Tokenizer::new(&MySqlDialect {}, text).tokenize().ok()?;
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    Some(tokens)
}

fn is_keyword(token: &Token, keyword: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(keyword))
}

fn starts_with(tokens: &[Token], keywords: &[&str]) -> bool {
    tokens.len() >= keywords.len()
        && tokens.iter().zip(keywords).all(|(token, word)| is_keyword(token, word))
}

/// Under `ANSI_QUOTES`, what looks like a string is a name.
fn is_name(token: &Token, name: &str) -> bool {
    match token {
        Token::Word(word) => word.value.to_lowercase() == name.to_lowercase(),
        Token::DoubleQuotedString(text) => text.to_lowercase() == name.to_lowercase(),
        _ => false,
    }
}

fn has_only_harmless_clauses(after_keywords: &[Token]) -> bool {
    let name_length = if after_keywords.get(1) == Some(&Token::Period) { 3 } else { 1 };
    let (mut depth, mut outer) = (0, Vec::new());
    for token in after_keywords.iter().skip(name_length) {
        depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
        outer.extend((depth == 0).then(|| token.clone()));
    }
    let moves_columns = |token: &Token| is_keyword(token, "FIRST") || is_keyword(token, "AFTER");
    let mut clauses = outer.split(|token| *token == Token::Comma);
    !outer.iter().any(moves_columns)
        && clauses.all(|clause| HARMLESS_CLAUSES.iter().any(|start| starts_with(clause, start)))
}

impl Statement {
    pub(super) fn new(text: &str, schema: &str) -> Self {
        let tokens = tokens(text).filter(|_| !text.contains(char::REPLACEMENT_CHARACTER));
        Self { text: text.to_lowercase(), schema: schema.to_owned(), tokens }
    }

    pub(super) fn effect(&self, table: &TableName) -> Effect {
        let is_in_text = !table.name.is_ascii() || self.text.contains(&table.name.to_lowercase());
        // The tokenizer takes the start of a name such as `2024_sales` for a number.
        let is_word = !table.name.starts_with(|c: char| c.is_ascii_digit());
        let Some(tokens) = &self.tokens else {
            return if is_in_text { Effect::Rows } else { Effect::None };
        };
        let starts = |keywords: &[&str]| starts_with(tokens, keywords);
        let replaces =
            |kind: &str| starts(&["DROP", kind]) || starts(&["CREATE", "OR", "REPLACE", kind]);
        if replaces("DATABASE") || replaces("SCHEMA") {
            let is_own = tokens.iter().any(|token| is_name(token, &table.schema));
            return if is_own { Effect::Rows } else { Effect::None };
        }
        let names_table = |at: usize| {
            is_name(&tokens[at], &table.name)
                && match &tokens[..at] {
                    [.., schema, Token::Period] => is_name(schema, &table.schema),
                    _ => self.schema.to_lowercase() == table.schema.to_lowercase(),
                }
        };
        match () {
            () if !(0..tokens.len()).any(names_table) && (is_word || !is_in_text) => Effect::None,
            () if replaces("TABLE") => Effect::Rows,
            () if HARMLESS_STATEMENTS.iter().any(|start| starts(start)) => Effect::Definition,
            () if starts(&["ALTER", "TABLE"]) && has_only_harmless_clauses(&tokens[2..]) => {
                Effect::Definition
            }
            () => Effect::Rows,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_forms_leave_a_table_as_it_was() {
        let table = TableName { schema: "shop".into(), name: "t".into() };
        let check = |effect: Effect, statements: &[&str]| {
            for text in statements {
                assert_eq!(Statement::new(text, "shop").effect(&table), effect, "{text}");
            }
        };
        check(
            Effect::None,
            &[
                "TRUNCATE other.t",
                "DROP TABLE tt",
                "INSERT INTO u VALUES ('t')",
                "DROP SCHEMA other",
            ],
        );
        check(
            Effect::Definition,
            &[
                "ALTER TABLE shop.`t` ADD c decimal(9, 2) DEFAULT 1, ADD INDEX (a, b), ALGORITHM=INSTANT",
                "/* migration */ create table _t_new like t",
                "ALTER TABLE u ADD FOREIGN KEY (a) REFERENCES t (a)",
            ],
        );
        check(
            Effect::Rows,
            &[
                "ALTER TABLE t ADD c int AFTER a",
                "ALTER TABLE t ADD c int, MODIFY b tinyint",
                "ALTER IGNORE TABLE t ADD UNIQUE (a)",
                "ALTER TABLE u EXCHANGE PARTITION p WITH TABLE t",
                "/*!40000 ALTER TABLE t DROP PARTITION p */",
                "RENAME TABLE t TO _t_old, _t_new TO t",
                "CREATE OR REPLACE TABLE \"T\" (a int)",
                "UPDATE t SET a = '\\'",
                "DROP DATABASE shop",
            ],
        );
    }
}
