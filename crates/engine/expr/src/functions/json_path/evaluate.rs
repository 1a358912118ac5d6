//! Follows a JSON path through the stored text of a `jsonb`.
//!
//! In lax mode, which is the default, an array stands for its items and an item for an array of itself,
//! and what is not there is passed over. In strict mode, each of those is an error.

use std::{borrow::Cow, cmp::Ordering};

use noetl_core::Result;
use noetl_types::{
    json::{as_text, elements, members},
    numeric::parse_big,
};

use super::{
    super::{data_error, json::kind},
    parse::{Body, Index, Path, Predicate, Query, Start, Step},
};

/// Nested filters and `.**` multiply the work.
const MAX_VISITS: usize = 10_000_000;
/// The class of the errors that `silent` and filters hide.
const DATA_ERRORS: &str = "22";

type Item<'a> = Cow<'a, str>;
/// `None` is unknown.
type Truth = Option<bool>;

pub(super) struct Evaluation<'a> {
    query: &'a Query,
    root: &'a str,
    variables: &'a str,
    visits: usize,
}

fn is_data_error(error: &noetl_core::Error) -> bool {
    error.sqlstate().is_some_and(|state| state.starts_with(DATA_ERRORS))
}

impl<'a> Evaluation<'a> {
    /// With `is_silent`, an error in the data gives `None`.
    pub(super) fn run(
        query: &'a Query,
        root: &'a str,
        variables: &'a str,
        is_silent: bool,
    ) -> Result<Option<Vec<Item<'a>>>> {
        if kind(variables) != "object" {
            return Err(data_error("22023", "\"vars\" argument is not an object"));
        }
        let mut evaluation = Self { query, root, variables, visits: 0 };
        let found = match &query.body {
            Body::Path(path) => evaluation.path(path, root),
            Body::Predicate(predicate) => {
                let truth = evaluation.test(predicate, root)?;
                Ok(vec![truth.map_or("null", |own| if own { "true" } else { "false" }).into()])
            }
        };
        match found {
            Err(error) if is_silent && is_data_error(&error) => Ok(None),
            other => other.map(Some),
        }
    }

    fn spend(&mut self, visits: usize) -> Result<()> {
        self.visits += visits;
        if self.visits > MAX_VISITS {
            return Err(data_error("54000", format!("a jsonpath visits over {MAX_VISITS} values")));
        }
        Ok(())
    }

    fn path(&mut self, path: &'a Path, current: &'a str) -> Result<Vec<Item<'a>>> {
        let start = match &path.start {
            Start::Root => self.root,
            Start::Current => current,
            Start::Literal(value) => value,
            Start::Variable(name) => {
                let found = members(self.variables).find(|member| member.0 == *name);
                found
                    .ok_or_else(|| {
                        data_error("42704", format!("could not find jsonpath variable \"{name}\""))
                    })?
                    .1
            }
        };
        let (mut items, mut is_lenient) = (vec![Item::from(start)], !self.query.is_strict);
        for step in &path.steps {
            let mut next = Vec::new();
            for item in items {
                let before = next.len();
                match item {
                    Cow::Borrowed(value) => self.step(step, value, is_lenient, &mut next)?,
                    Cow::Owned(_) => {
                        return Err(data_error(
                            "0A000",
                            "nothing can follow .size() in a jsonpath",
                        ));
                    }
                }
                self.spend(1 + next.len() - before)?;
            }
            (items, is_lenient) = (next, is_lenient || matches!(step, Step::Descendants));
        }
        Ok(items)
    }

    fn unwrapped(&self, value: &'a str) -> Vec<&'a str> {
        if !self.query.is_strict && kind(value) == "array" {
            elements(value).collect()
        } else {
            vec![value]
        }
    }

    fn step(
        &mut self,
        step: &'a Step,
        value: &'a str,
        is_lenient: bool,
        out: &mut Vec<Item<'a>>,
    ) -> Result<()> {
        let require = |holds: bool, state: &str, message: &str| {
            if holds || is_lenient { Ok(()) } else { Err(data_error(state, message)) }
        };
        let as_array = || match kind(value) {
            "array" => Ok(Some(elements(value).collect::<Vec<_>>())),
            _ if !self.query.is_strict => Ok(Some(vec![value])),
            _ => require(false, "22039", "this jsonpath step can only be applied to an array")
                .map(|()| None),
        };
        match step {
            Step::Key(key) => {
                for object in self.unwrapped(value) {
                    let found = members(object).find(|member| member.0 == *key);
                    require(
                        found.is_some(),
                        "2203A",
                        &format!("JSON value does not contain key \"{key}\""),
                    )?;
                    out.extend(found.map(|member| member.1.into()));
                }
            }
            Step::AnyKey => {
                for object in self.unwrapped(value) {
                    require(
                        kind(object) == "object",
                        "2203C",
                        "jsonpath .* can only be applied to an object",
                    )?;
                    out.extend(members(object).map(|member| member.1.into()));
                }
            }
            Step::AnyItem => out.extend(as_array()?.into_iter().flatten().map(Item::from)),
            Step::Items(ranges) => {
                let Some(items) = as_array()? else { return Ok(()) };
                let last = items.len() as i64 - 1;
                let place = |index: &Index| {
                    i64::from(index.offset) + if index.is_from_last { last } else { 0 }
                };
                for (from, to) in ranges.iter().map(|(from, to)| (place(from), place(to))) {
                    require(
                        0 <= from && from <= to && to <= last,
                        "22033",
                        "jsonpath array subscript is out of bounds",
                    )?;
                    out.extend(
                        (from.max(0)..=to.min(last)).map(|at| Item::from(items[at as usize])),
                    );
                }
            }
            Step::Descendants => descendants(value, out),
            Step::Filter(predicate) => {
                for item in self.unwrapped(value) {
                    out.extend((self.test(predicate, item)? == Some(true)).then_some(item.into()));
                }
            }
            Step::Size => out.extend(as_array()?.map(|items| items.len().to_string().into())),
            Step::Type => out.push(quoted_kind(value).into()),
        }
        Ok(())
    }

    /// `None` after an error in the data.
    fn operand(
        &mut self,
        path: &'a Path,
        current: &'a str,
        unwraps: bool,
    ) -> Result<Option<Vec<Item<'a>>>> {
        let spread = |this: &Self, item| match item {
            Cow::Borrowed(value) if unwraps => {
                this.unwrapped(value).into_iter().map(Item::from).collect()
            }
            other => vec![other],
        };
        match self.path(path, current) {
            Err(error) if is_data_error(&error) => Ok(None),
            items => Ok(Some(items?.into_iter().flat_map(|item| spread(self, item)).collect())),
        }
    }

    /// Whether any pair passes. In strict mode, one that cannot be tested outweighs that.
    fn any_pair(
        &mut self,
        sides: [Option<Vec<Item<'a>>>; 2],
        test: impl Fn(&str, &str) -> Truth,
    ) -> Result<Truth> {
        let [Some(left), Some(right)] = sides else { return Ok(None) };
        self.spend(left.len().saturating_mul(right.len()))?;
        let truths = || left.iter().flat_map(|a| right.iter().map(|b| test(a, b)));
        let (has_true, has_unknown) =
            (truths().any(|own| own == Some(true)), truths().any(|own| own.is_none()));
        Ok((!has_unknown || has_true && !self.query.is_strict).then_some(has_true))
    }

    fn test(&mut self, predicate: &'a Predicate, current: &'a str) -> Result<Truth> {
        Ok(match predicate {
            Predicate::Compare(symbol, left, right) => {
                let sides =
                    [self.operand(left, current, true)?, self.operand(right, current, true)?];
                self.any_pair(sides, |a, b| compare(symbol, a, b))?
            }
            Predicate::StartsWith(left, right) => {
                let sides =
                    [self.operand(left, current, true)?, self.operand(right, current, false)?];
                self.any_pair(sides, |a, b| Some(string(a)?.starts_with(&*string(b)?)))?
            }
            Predicate::LikeRegex(left, regex) => {
                let sides = [self.operand(left, current, true)?, Some(vec![Item::default()])];
                self.any_pair(sides, |text, _| Some(regex.is_match(&string(text)?)))?
            }
            Predicate::Exists(path) => {
                self.operand(path, current, false)?.map(|items| !items.is_empty())
            }
            Predicate::All(parts) | Predicate::Any(parts) => {
                let decisive = matches!(predicate, Predicate::Any(_));
                let mut truth = Some(!decisive);
                for part in parts {
                    match self.test(part, current)? {
                        Some(own) if own == decisive => return Ok(Some(decisive)),
                        own => truth = own.and(truth),
                    }
                }
                truth
            }
            Predicate::Not(inner) => self.test(inner, current)?.map(|own| !own),
            Predicate::IsUnknown(inner) => Some(self.test(inner, current)?.is_none()),
        })
    }
}

fn descendants<'a>(value: &'a str, out: &mut Vec<Item<'a>>) {
    out.push(value.into());
    elements(value)
        .chain(members(value).map(|member| member.1))
        .for_each(|child| descendants(child, out));
}

fn quoted_kind(value: &str) -> &'static str {
    let names = ["\"object\"", "\"array\"", "\"string\"", "\"boolean\"", "\"null\""];
    names.into_iter().find(|name| name.contains(kind(value))).unwrap_or("\"number\"")
}

fn string(value: &str) -> Option<Cow<'_, str>> {
    as_text(value).filter(|_| kind(value) == "string")
}

fn compare(symbol: &str, a: &str, b: &str) -> Truth {
    let order = match (kind(a), kind(b)) {
        ("null", "null") => Ordering::Equal,
        ("null", _) | (_, "null") => return Some(matches!(symbol, "!=" | "<>")),
        ("number", "number") => parse_big(a).ok()?.cmp(&parse_big(b).ok()?),
        ("string", "string") | ("boolean", "boolean") => as_text(a).cmp(&as_text(b)),
        _ => return None,
    };
    Some(match symbol {
        "==" => order.is_eq(),
        "<" => order.is_lt(),
        "<=" => order.is_le(),
        ">" => order.is_gt(),
        ">=" => order.is_ge(),
        _ => order.is_ne(),
    })
}
