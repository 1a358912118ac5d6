//! The statements that drivers send to set a session up. They concern only the session.

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use noetl_core::Result;

use super::{parse::is_word, syntax_error, unsupported};
use crate::variables::Isolation;

#[derive(Debug, PartialEq)]
pub(crate) enum SessionCommand {
    /// No values means the default.
    Set {
        name: String,
        values: Vec<String>,
        local: bool,
    },
    /// `None` is every setting.
    Reset(Option<String>),
    Show(String),
    Begin(Modes),
    SetTransaction(Modes),
    /// The modes of later transactions.
    SetCharacteristics(Modes),
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    /// `None` is every prepared statement.
    Deallocate(Option<String>),
    DiscardAll,
    DiscardTemporary,
    /// It discards something that no session here has, such as a plan. The text is its tag.
    NoOp(&'static str),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Modes {
    /// `None` if it says neither `READ ONLY` nor `READ WRITE`.
    pub read_only: Option<bool>,
    pub isolation: Option<Isolation>,
}

const FIRST_WORDS: [&str; 14] = [
    "set",
    "reset",
    "show",
    "begin",
    "start",
    "commit",
    "end",
    "rollback",
    "abort",
    "savepoint",
    "release",
    "deallocate",
    "discard",
    "unlisten",
];

impl SessionCommand {
    pub(super) fn parse(tokens: &[TokenWithSpan]) -> Result<Option<Self>> {
        if !FIRST_WORDS.iter().any(|word| is_word(&tokens[0], word)) {
            return Ok(None);
        }
        let texts = words(tokens);
        let words: Vec<&str> = texts.iter().map(String::as_str).collect();
        let modes = || Modes {
            read_only: words.windows(2).rev().find_map(|pair| match pair {
                ["read", mode @ ("only" | "write")] => Some(*mode == "only"),
                _ => None,
            }),
            isolation: words.iter().rev().find_map(|word| match *word {
                "committed" | "uncommitted" => Some(Isolation::ReadCommitted),
                "repeatable" => Some(Isolation::RepeatableRead),
                "serializable" => Some(Isolation::Serializable),
                _ => None,
            }),
        };
        Ok(Some(match words[..] {
            ["begin", ..] | ["start", "transaction", ..] => Self::Begin(modes()),
            ["set", "transaction", "snapshot", ..] => {
                return Err(unsupported("SET TRANSACTION SNAPSHOT"));
            }
            ["set", "transaction", ..] | ["set", "session" | "local", "transaction", ..] => {
                Self::SetTransaction(modes())
            }
            ["set", "session", "characteristics", ..] => Self::SetCharacteristics(modes()),
            ["commit" | "end"] | ["commit" | "end", "work" | "transaction"] => Self::Commit,
            ["rollback" | "abort"] | ["rollback" | "abort", "work" | "transaction"] => {
                Self::Rollback
            }
            ["rollback", .., "to" | "savepoint", name] => Self::RollbackTo(name.into()),
            ["savepoint", name] => Self::Savepoint(name.into()),
            ["release", name] | ["release", "savepoint", name] => Self::Release(name.into()),
            ["deallocate", "all"] | ["deallocate", "prepare", "all"] => Self::Deallocate(None),
            ["deallocate", name] | ["deallocate", "prepare", name] => {
                Self::Deallocate(Some(name.into()))
            }
            ["discard", "all"] => Self::DiscardAll,
            ["discard", "temp" | "temporary"] => Self::DiscardTemporary,
            ["discard", _] => Self::NoOp("DISCARD"),
            ["unlisten", _] => Self::NoOp("UNLISTEN"),
            ["set", "session", "authorization", role] => set(&["role", role], false)?,
            ["reset", "session", "authorization"] => Self::Reset(Some("role".into())),
            ["reset", "all"] => Self::Reset(None),
            ["reset", _, ..] => Self::Reset(Some(setting(&words[1..]))),
            ["show", _, ..] => Self::Show(setting(&words[1..])),
            ["set", scope @ ("session" | "local"), ref rest @ ..] => set(rest, scope == "local")?,
            ["set", ref rest @ ..] => set(rest, false)?,
            _ => return Err(syntax_error(format!("syntax error in {}", words[0].to_uppercase()))),
        }))
    }
}

/// Each token's meaning as text, with dotted names and signed numbers in one piece.
fn words(tokens: &[TokenWithSpan]) -> Vec<String> {
    let mut words = Vec::<String>::new();
    let mut joins = false;
    for token in tokens.iter().map(|token| &token.token) {
        let text = match token {
            Token::Word(word) if word.quote_style.is_none() => word.value.to_ascii_lowercase(),
            Token::Word(word) => word.value.clone(),
            Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => text.clone(),
            Token::Comma => continue,
            other => other.to_string(),
        };
        match words.last_mut() {
            Some(last) if joins || *token == Token::Period => last.push_str(&text),
            _ => words.push(text),
        }
        joins = matches!(token, Token::Period | Token::Minus);
    }
    words
}

fn setting(words: &[&str]) -> String {
    match words {
        ["time", "zone"] => "timezone".into(),
        ["transaction", "isolation", "level"] => "transaction_isolation".into(),
        _ => words.join("_").to_ascii_lowercase(),
    }
}

fn set(words: &[&str], local: bool) -> Result<SessionCommand> {
    let (name, values) = match words {
        ["time", "zone", "local"] => ("timezone", &[][..]),
        ["role", values @ ..] if values.len() == 1 => ("role", values),
        ["time", "zone", values @ ..] => ("timezone", values),
        ["names", values @ ..] => ("client_encoding", values),
        ["schema", values @ ..] => ("search_path", values),
        [name, "=" | "to", values @ ..] if !values.is_empty() => (*name, values),
        _ => return Err(syntax_error("syntax error: write SET name = value")),
    };
    let values = values.iter().filter(|_| values != ["default"]).map(ToString::to_string).collect();
    Ok(SessionCommand::Set { name: name.to_ascii_lowercase(), values, local })
}
