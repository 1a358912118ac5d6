//! Jinja templates. They see `workload`, `row` and `cursor` and nothing else: no environment and
//! no files. An undefined name is an error.
//!
//! A value is escaped for the place that it lands in. Rendering fences each value off with NUL
//! bytes, and a second pass, which knows the text around it, escapes it. `| safe` opts out.

mod depth;
mod escape;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, sync::LazyLock};

use minijinja::{Environment, ErrorKind, UndefinedBehavior, Value as Jinja};
use noetl_core::{Error, Result};
use serde_json::{Map, Value};

use self::depth::{Syntax, bounded};
use crate::nearest;

/// The values that a template sees.
#[derive(Clone, Copy, Debug)]
pub struct Scope<'a> {
    pub workload: &'a Value,
    pub row: Option<&'a Map<String, Value>>,
    pub cursor: Option<&'a Value>,
}

static JINJA: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::Strict);
    jinja.set_keep_trailing_newline(true);
    jinja.set_recursion_limit(50);
    jinja.set_formatter(|out, _, value| escape::fence(out, value));
    for name in ["range", "debug"] {
        jinja.remove_global(name);
    }
    // These mark their output as safe, which holds for HTML only.
    for name in ["e", "escape"] {
        jinja.remove_filter(name);
    }
    jinja.add_filter("tojson", |value: Jinja| escape::to_json(&value).map(|json| json.to_string()));
    jinja.add_filter("identifier", escape::identifier);
    jinja.add_filter("urlencode", escape::urlencode);
    jinja.add_filter("_verbatim", escape::verbatim);
    jinja
});

impl<'a> Scope<'a> {
    pub fn new(workload: &'a Value) -> Self {
        Self { workload, row: None, cursor: None }
    }

    /// Values go in as they are.
    pub fn text(&self, template: &str) -> Result<String> {
        self.render(template, false, escape::text)
    }

    /// Values from `row` and `cursor` are percent-encoded.
    pub fn url(&self, template: &str) -> Result<String> {
        self.render(template, true, escape::url)
    }

    /// Values from `row` and `cursor` match only themselves.
    pub fn glob(&self, template: &str) -> Result<String> {
        self.render(template, true, escape::glob)
    }

    /// Values from `row` stay within one token of a NATS subject.
    pub fn subject(&self, template: &str) -> Result<String> {
        self.render(template, true, escape::subject)
    }

    /// Each value becomes a literal, or part of one if it stands inside quotes. The connection
    /// must have `standard_conforming_strings` on.
    pub fn sql(&self, template: &str) -> Result<String> {
        self.render(template, false, escape::sql)
    }

    /// The same for MySQL. The connection must have `ANSI_QUOTES` and `NO_BACKSLASH_ESCAPES` on.
    pub fn mysql(&self, template: &str) -> Result<String> {
        self.render(template, false, escape::mysql)
    }

    /// Renders every string in a tree. A string that is one whole `{{ … }}` keeps its value's type.
    pub fn value(&self, template: &Value) -> Result<Value> {
        Ok(match template {
            Value::String(text) => match expressions(text).as_slice() {
                [only] if only.whole == (0..text.len()) => {
                    let value = bounded(only.code, Syntax::Expression, || {
                        escape::to_json(&JINJA.compile_expression(only.code)?.eval(self.context())?)
                    });
                    value.map_err(|error| self.explain(text, &error))?
                }
                _ => self.text(text)?.into(),
            },
            Value::Array(items) => {
                items.iter().map(|item| self.value(item)).collect::<Result<_>>()?
            }
            Value::Object(fields) => {
                let field = |(key, value): (&String, _)| Ok((key.clone(), self.value(value)?));
                Value::Object(fields.iter().map(field).collect::<Result<_>>()?)
            }
            other => other.clone(),
        })
    }

    fn render(
        &self,
        template: &str,
        trust_workload: bool,
        escape: fn(&str) -> Result<String, String>,
    ) -> Result<String> {
        if !is_template(template) {
            return Ok(template.to_owned());
        }
        let source = if trust_workload { mark_workload(template) } else { template.to_owned() };
        let fenced =
            bounded(&source, Syntax::Template, || JINJA.render_str(&source, self.context()));
        escape(&fenced.map_err(|error| self.explain(template, &error))?)
            .map_err(|why| Error::failed(format!("template `{}`: {why}", excerpt(template))))
    }

    fn context(&self) -> Jinja {
        let workload = Some(("workload", Jinja::from_serialize(self.workload)));
        let row = self.row.map(|row| ("row", Jinja::from_serialize(row)));
        let cursor = self.cursor.map(|cursor| ("cursor", Jinja::from_serialize(cursor)));
        [workload, row, cursor].into_iter().flatten().collect()
    }

    fn explain(&self, template: &str, error: &minijinja::Error) -> Error {
        let undefined = names(template).unwrap_or_default();
        let undefined = undefined.iter().find_map(|name| self.undefined(name));
        let why = match undefined {
            Some(why) if error.kind() == ErrorKind::UndefinedError => why,
            _ => describe(error),
        };
        Error::failed(format!("template `{}`: {why}", excerpt(template)))
    }

    /// Says so if a dotted name has no value.
    pub fn undefined(&self, name: &str) -> Option<String> {
        let mut value = self.context();
        for part in name.split('.') {
            let next = value.get_attr(part).unwrap_or_default();
            if next.is_undefined() {
                let keys = value.try_iter().into_iter().flatten().map(|key| key.to_string());
                let keys: Vec<String> = keys.collect();
                let hint = match nearest(part, keys.iter().map(String::as_str)) {
                    Some(key) => format!("; did you mean `{key}`?"),
                    None if name.starts_with("workload.") => {
                        "; add it to `workload`, or pass it with --set".to_owned()
                    }
                    None => String::new(),
                };
                return Some(format!("`{name}` is not defined{hint}"));
            }
            value = next;
        }
        None
    }
}

pub fn is_template(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

/// The dotted names that a template reads, such as `row.id`. It fails on bad syntax.
pub fn names(template: &str) -> Result<BTreeSet<String>> {
    if !is_template(template) {
        return Ok(BTreeSet::new());
    }
    let parse = || Ok(JINJA.template_from_str(template)?.undeclared_variables(true));
    let names =
        bounded(template, Syntax::Template, parse).map_err(|e| Error::invalid(describe(&e)))?;
    let global = |name: &String| JINJA.globals().any(|(global, _)| global == name);
    Ok(names.into_iter().filter(|name| !global(name)).collect())
}

fn describe(error: &minijinja::Error) -> String {
    error.detail().map_or(error.kind().to_string(), |why| format!("{}: {why}", error.kind()))
}

fn excerpt(template: &str) -> String {
    let from = template.find('{').filter(|_| template.len() > 100).unwrap_or(0);
    template[from..].lines().next().unwrap_or_default().chars().take(100).collect()
}

struct Expression<'a> {
    /// With its braces.
    whole: std::ops::Range<usize>,
    start: usize,
    code: &'a str,
}

/// Each `{{ … }}` of a template.
fn expressions(template: &str) -> Vec<Expression<'_>> {
    let mut found: Vec<Expression<'_>> = Vec::new();
    let mut from = 0;
    while let Some(open) = template[from..].find("{{").map(|at| from + at) {
        let start = open + 2 + usize::from(template[open + 2..].starts_with(['-', '+']));
        let (mut quote, mut depth, mut escaped) = (None, 0, false);
        let close = template[start..].char_indices().find(|&(at, c)| {
            match (quote, c) {
                _ if escaped => escaped = false,
                (Some(_), '\\') => escaped = true,
                (Some(open), _) if c == open => quote = None,
                (None, '"' | '\'') => quote = Some(c),
                (None, '{') => depth += 1,
                (None, '}') if depth > 0 => depth -= 1,
                (None, '}') => return template[start + at..].starts_with("}}"),
                _ => {}
            }
            false
        });
        let Some((length, _)) = close else { break };
        from = start + length + 2;
        let code = template[start..start + length].trim_end_matches(['-', '+']);
        found.push(Expression { whole: open..from, start, code });
    }
    found
}

/// Exempts from escaping the expressions that read nothing but `workload`, which is the author's.
fn mark_workload(template: &str) -> String {
    let mut marked = String::new();
    let mut copied = 0;
    for Expression { start, code, .. } in expressions(template) {
        let parse = || Ok(JINJA.compile_expression(code)?.undeclared_variables(false));
        let reads = bounded(code, Syntax::Expression, parse);
        if reads.is_ok_and(|names| names.len() == 1 && names.contains("workload")) {
            marked.extend([&template[copied..start], " (", code, ") | _verbatim "]);
            copied = start + code.len();
        }
    }
    marked + &template[copied..]
}
