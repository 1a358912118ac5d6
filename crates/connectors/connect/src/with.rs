//! Sources and sinks from the `key = value` pairs of SQL's `WITH (…)`.
//!
//! `connector` names the kind. The other keys are those of the tool and of the step, side by side,
//! and are checked as a playbook's are. A dot reaches into a mapping: `retry.attempts = 3`.

use std::collections::BTreeMap;

use noetl_core::{Error, Result};
use noetl_options::{Checker, Diagnostics, Options, Report, Shape, choices, yaml::Node};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Kinds, Registry, SinkStep, SourceStep, Tool};

const KIND_KEY: &str = "connector";

impl Registry {
    /// The error lists every mistake.
    pub fn source_with(&self, pairs: &[(String, Value)]) -> Result<SourceStep> {
        build(&self.sources, pairs, |tool, options| SourceStep { tool, options }, SourceStep::check)
    }

    /// The error lists every mistake.
    pub fn sink_with(&self, upstream: &str, pairs: &[(String, Value)]) -> Result<SinkStep> {
        let step = |tool, options| SinkStep { upstream: upstream.to_owned(), tool, options };
        build(&self.sinks, pairs, step, SinkStep::check)
    }
}

fn build<C: ?Sized + 'static, O: Options + DeserializeOwned, S>(
    kinds: &Kinds<C>,
    pairs: &[(String, Value)],
    step: impl FnOnce(Tool<C>, O) -> S,
    check: fn(&S, &mut Report<'_>),
) -> Result<S> {
    let mut diagnostics = Diagnostics::without_lines("WITH");
    let root = noetl_options::from_pairs(pairs, &mut diagnostics);
    let mut built = None;
    if let Some(checked) = check_keys::<C, O>(kinds, &root, &mut diagnostics) {
        let spec = serde_json::from_value(checked.clone()).map_err(Error::internal)?;
        let options = serde_json::from_value(checked).map_err(Error::internal)?;
        let lines: BTreeMap<_, _> =
            root.entries().iter().map(|entry| (entry.key.clone(), entry.line)).collect();
        let report = &mut Report { diagnostics: &mut diagnostics, lines: &lines, line: 0 };
        check(built.insert(step(kinds.tool(&spec)?, options)), report);
    }
    diagnostics.into_result()?;
    built.ok_or_else(|| Error::internal("options were refused with no error"))
}

/// The options of the tool and of the step in one object, with the tool's `kind`.
fn check_keys<C: ?Sized + 'static, O: Options>(
    kinds: &Kinds<C>,
    root: &Node,
    diagnostics: &mut Diagnostics,
) -> Option<Value> {
    let kinds = kinds.keys();
    let names: Vec<&str> = kinds.iter().map(|(name, _)| *name).collect();
    let word = root.get(KIND_KEY).and_then(Node::text);
    let Some((name, mut keys)) = kinds.into_iter().find(|(name, _)| Some(*name) == word) else {
        let message = match word {
            Some(word) => format!("there is no connector `{word}`"),
            None => format!("`{KIND_KEY}` is missing"),
        };
        diagnostics.error(0, message).hint(choices(word.unwrap_or_default(), &names));
        return None;
    };
    keys.extend(O::keys());
    keys.push(noetl_options::Key::required(KIND_KEY, Shape::Text, "The kind of tool"));
    let mut checker = Checker::new(diagnostics);
    checker.allow_variables_of(root);
    let mut checked = checker.check(name, root, &Shape::Mapping(keys))?;
    checked["kind"] = name.into();
    Some(checked)
}
