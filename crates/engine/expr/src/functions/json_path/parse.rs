//! The syntax of SQL's JSON paths.

use std::rc::Rc;

use noetl_core::{Error, Result};
use noetl_types::{Type, json, literal};

use super::super::{data_error, regex};

const MAX_BYTES: usize = 4096;
const MAX_DEPTH: usize = 50;
const COMPARISONS: [&str; 7] = ["==", "!=", "<>", "<=", ">=", "<", ">"];

pub(super) struct Query {
    pub is_strict: bool,
    pub body: Body,
}

pub(super) enum Body {
    Path(Path),
    Predicate(Predicate),
}

pub(super) struct Path {
    pub start: Start,
    pub steps: Vec<Step>,
}

pub(super) enum Start {
    Root,
    Current,
    Variable(String),
    /// As `jsonb` stores it.
    Literal(String),
}

pub(super) enum Step {
    Key(String),
    AnyKey,
    AnyItem,
    Items(Vec<(Index, Index)>),
    Descendants,
    Filter(Predicate),
    Size,
    Type,
}

#[derive(Clone, Copy)]
pub(super) struct Index {
    pub is_from_last: bool,
    pub offset: i32,
}

pub(super) enum Predicate {
    Compare(&'static str, Path, Path),
    StartsWith(Path, Path),
    LikeRegex(Path, Rc<regex::Compiled>),
    Exists(Path),
    All(Vec<Predicate>),
    Any(Vec<Predicate>),
    Not(Box<Predicate>),
    IsUnknown(Box<Predicate>),
}

pub(super) fn parse(text: &str) -> Result<Query> {
    if text.len() > MAX_BYTES {
        return Err(data_error("54000", format!("a jsonpath has at most {MAX_BYTES} bytes")));
    }
    let mut parser = Parser { rest: text, depth: 0, filters: 0 };
    let is_strict = !parser.word("lax") && parser.word("strict");
    let body = parser.alternatives()?;
    if parser.rest.trim().is_empty() { Ok(Query { is_strict, body }) } else { Err(parser.error()) }
}

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
    /// How many are open.
    filters: usize,
}

impl<'a> Parser<'a> {
    fn error(&self) -> Error {
        match self.rest.trim_start() {
            "" => data_error("42601", "syntax error at end of jsonpath input"),
            rest if rest.starts_with(['+', '-', '*', '/', '%']) => unsupported("arithmetic"),
            rest => {
                data_error("42601", format!("syntax error at or near \"{rest}\" of jsonpath input"))
            }
        }
    }

    fn eat(&mut self, symbol: &str) -> bool {
        self.rest.trim_start().strip_prefix(symbol).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, symbol: &str) -> Result<()> {
        if self.eat(symbol) { Ok(()) } else { Err(self.error()) }
    }

    fn peek_name(&self) -> &'a str {
        let rest = self.rest.trim_start();
        &rest[..rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len())]
    }

    fn word(&mut self, word: &str) -> bool {
        self.peek_name().eq_ignore_ascii_case(word) && self.eat(self.peek_name())
    }

    fn string(&mut self) -> Result<Option<String>> {
        let rest = self.rest.trim_start();
        if !rest.starts_with('"') {
            return Ok(None);
        }
        let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
        let text = strings.next().and_then(Result::ok).ok_or_else(|| self.error())?;
        self.rest = &rest[strings.byte_offset()..];
        Ok(Some(text))
    }

    fn name(&mut self) -> Result<String> {
        let name = self.peek_name();
        match self.string()? {
            Some(quoted) => Ok(quoted),
            None if !name.is_empty()
                && !name.starts_with(|c: char| c.is_ascii_digit())
                && self.eat(name) =>
            {
                Ok(name.to_owned())
            }
            None => Err(self.error()),
        }
    }

    fn predicate(&mut self, parse: fn(&mut Self) -> Result<Body>) -> Result<Predicate> {
        match parse(self)? {
            Body::Predicate(predicate) => Ok(predicate),
            Body::Path(_) => Err(self.error()),
        }
    }

    fn joined(
        &mut self,
        symbol: &str,
        operand: fn(&mut Self) -> Result<Body>,
        join: fn(Vec<Predicate>) -> Predicate,
    ) -> Result<Body> {
        let mut all = match operand(self)? {
            Body::Predicate(first) if self.rest.trim_start().starts_with(symbol) => vec![first],
            only => return Ok(only),
        };
        while self.eat(symbol) {
            all.push(self.predicate(operand)?);
        }
        Ok(Body::Predicate(join(all)))
    }

    fn alternatives(&mut self) -> Result<Body> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(data_error("54001", format!("a jsonpath nests at most {MAX_DEPTH} deep")));
        }
        let body =
            self.joined("||", |own| own.joined("&&", Self::test, Predicate::All), Predicate::Any);
        self.depth -= 1;
        body
    }

    fn parenthesized(&mut self) -> Result<Body> {
        self.expect("(")?;
        let body = self.alternatives()?;
        self.expect(")").map(|()| body)
    }

    fn test(&mut self) -> Result<Body> {
        let is_negated = self.eat("!");
        let body = if self.word("exists") {
            let Body::Path(path) = self.parenthesized()? else { return Err(self.error()) };
            Body::Predicate(Predicate::Exists(path))
        } else if is_negated || self.rest.trim_start().starts_with('(') {
            self.parenthesized()?
        } else {
            Body::Path(Path { start: self.start()?, steps: Vec::new() })
        };
        let left = match body {
            Body::Predicate(own) if is_negated => {
                return Ok(Body::Predicate(Predicate::Not(own.into())));
            }
            Body::Predicate(own) if self.word("is") => {
                return self
                    .expect("unknown")
                    .map(|()| Body::Predicate(Predicate::IsUnknown(own.into())));
            }
            Body::Predicate(_) => return Ok(body),
            Body::Path(_) if is_negated => return Err(self.error()),
            Body::Path(path) => self.steps(path)?,
        };
        Ok(Body::Predicate(
            if let Some(symbol) = COMPARISONS.into_iter().find(|own| self.eat(own)) {
                Predicate::Compare(symbol, left, self.path()?)
            } else if self.word("starts") {
                self.expect("with")?;
                Predicate::StartsWith(left, self.path()?)
            } else if self.word("like_regex") {
                Predicate::LikeRegex(left, self.regex()?)
            } else {
                return Ok(Body::Path(left));
            },
        ))
    }

    fn regex(&mut self) -> Result<Rc<regex::Compiled>> {
        let text = self.string()?.ok_or_else(|| self.error())?;
        let flags = if self.word("flag") {
            self.string()?.ok_or_else(|| self.error())?
        } else {
            String::new()
        };
        if flags.contains(|flag| !"ismq".contains(flag)) {
            return Err(unsupported(&format!("the flags \"{flags}\"")));
        }
        // Unlike in SQL's own patterns, a dot matches no line break unless asked to.
        let modes = format!(
            "(?{}{}s)",
            if flags.contains('m') { "m" } else { "" },
            if flags.contains('s') { "" } else { "-" }
        );
        let text = if flags.contains('q') { regex::literal(&text) } else { text };
        regex::cached(&(modes + &text), if flags.contains('i') { "i" } else { "" })
    }

    fn path(&mut self) -> Result<Path> {
        let start = self.start()?;
        self.steps(Path { start, steps: Vec::new() })
    }

    fn start(&mut self) -> Result<Start> {
        if self.eat("$") {
            let is_variable =
                self.rest.starts_with(|c: char| c.is_alphabetic() || "_\"".contains(c));
            return if is_variable { self.name().map(Start::Variable) } else { Ok(Start::Root) };
        }
        if self.filters > 0 && self.eat("@") {
            return Ok(Start::Current);
        }
        if let Some(text) = self.string()? {
            let mut quoted = Vec::new();
            json::write_string(&text, &mut quoted);
            return Ok(Start::Literal(String::from_utf8_lossy(&quoted).into_owned()));
        }
        let rest = self.rest.trim_start();
        let sign = usize::from(rest.starts_with('-'));
        let length = rest[sign..].find(|c: char| !c.is_ascii_alphanumeric() && c != '.');
        let token = &rest[..length.map_or(rest.len(), |length| sign + length)];
        let value = literal(&Type::Jsonb, Some(token)).map_err(|_| self.error())?;
        self.eat(token);
        Ok(Start::Literal(arrow::array::AsArray::as_string::<i64>(&value).value(0).to_owned()))
    }

    fn steps(&mut self, mut path: Path) -> Result<Path> {
        loop {
            path.steps.push(if self.eat(".") {
                self.member()?
            } else if self.eat("[") {
                let items = if self.eat("*") { Step::AnyItem } else { self.items()? };
                self.expect("]").map(|()| items)?
            } else if self.eat("?") {
                self.filters += 1;
                let filter = self.predicate(Self::parenthesized)?;
                self.filters -= 1;
                Step::Filter(filter)
            } else {
                return Ok(path);
            });
        }
    }

    fn member(&mut self) -> Result<Step> {
        if self.eat("**") {
            return if self.eat("{") {
                Err(unsupported("a level after .**"))
            } else {
                Ok(Step::Descendants)
            };
        }
        if self.eat("*") {
            return Ok(Step::AnyKey);
        }
        let name = self.name()?;
        match name.as_str() {
            _ if !self.eat("(") => Ok(Step::Key(name)),
            "size" => self.expect(")").map(|()| Step::Size),
            "type" => self.expect(")").map(|()| Step::Type),
            _ => Err(unsupported(&format!("the method .{name}()"))),
        }
    }

    fn items(&mut self) -> Result<Step> {
        let mut ranges = Vec::new();
        while ranges.is_empty() || self.eat(",") {
            let first = self.index()?;
            ranges.push((first, if self.word("to") { self.index()? } else { first }));
        }
        Ok(Step::Items(ranges))
    }

    fn index(&mut self) -> Result<Index> {
        let is_from_last = self.word("last");
        let is_negative = self.eat("-");
        if is_from_last && !is_negative {
            return Ok(Index { is_from_last, offset: 0 });
        }
        let digits = self.peek_name();
        let offset: i32 = digits
            .parse()
            .map_err(|_| unsupported("a subscript that is not an integer or `last`"))?;
        self.eat(digits);
        Ok(Index { is_from_last, offset: if is_negative { -offset } else { offset } })
    }
}

fn unsupported(what: &str) -> Error {
    data_error("0A000", format!("{what} is not supported in a jsonpath"))
}
