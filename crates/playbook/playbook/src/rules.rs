//! The rules that span keys and steps, and the order in which steps are built.

use std::collections::{HashMap, HashSet};

use noetl_connect::Envelope;
use noetl_options::{choices, yaml::Node};

use crate::*;

/// A step's place in the graph, which is known even if the rest of it could not be read.
pub(crate) struct Declared {
    pub name: String,
    pub line: usize,
    /// None for a plain step.
    pub kind: Option<String>,
    /// The steps that it names, each with the line.
    reads: Vec<(String, usize)>,
}

impl Declared {
    /// For a step that was not written in YAML.
    pub(crate) fn of(step: &Step, kind: &str) -> Self {
        let reads = step.upstream().iter().map(|input| (input.clone(), step.line)).collect();
        Self { name: step.name.clone(), line: step.line, kind: Some(kind.to_owned()), reads }
    }

    pub(crate) fn new(name: &str, node: &Node) -> Self {
        let named = ["upstream", "for_each"].into_iter().filter_map(|key| node.get(key));
        let named = named.flat_map(|value| value.items().iter().chain([value]));
        Self {
            name: name.to_owned(),
            line: node.line,
            kind: node.get("kind").map(|kind| kind.text().unwrap_or_default().to_owned()),
            reads: named.filter_map(|item| Some((item.text()?.to_owned(), item.line))).collect(),
        }
    }
}

pub(crate) fn apply(playbook: &mut Playbook, declared: &[Declared], diagnostics: &mut Diagnostics) {
    let by_name = declared.iter().map(|step| (step.name.as_str(), step)).collect();
    let mut rules = Rules { declared, by_name, diagnostics };
    let invalid = declared.iter().filter(|step| !rules.edges(step, &playbook.name));
    let invalid: HashSet<&str> = invalid.map(|step| step.name.as_str()).collect();
    for step in &playbook.steps {
        match &step.kind {
            StepKind::Source(source) => rules.source(step, source),
            StepKind::Table(table) => rules.table(step, table, playbook),
            StepKind::Sink(sink) => sink.check(&mut step.report(rules.diagnostics)),
            StepKind::View(view) if view.emit == Some(Emit::Final) && !view.materialize => {
                let message = "a view with `emit: final` has to store its rows";
                rules.error(step.line_of("emit"), message, "remove `materialize: false`");
            }
            StepKind::View(_) => {}
        }
        rules.reader_of_changes(step, playbook);
        rules.readers_of_stream(step, playbook);
    }
    playbook.tests.iter().for_each(|test| rules.test(test));

    let mut steps: HashMap<String, Step> =
        playbook.steps.drain(..).map(|step| (step.name.clone(), step)).collect();
    for name in rules.order() {
        let Some(mut step) = steps.remove(name).filter(|_| !invalid.contains(name)) else {
            continue;
        };
        let exists =
            |input: &String| external_name(input).is_some() || playbook.step(input).is_some();
        if step.upstream().iter().all(exists) {
            if let StepKind::Table(table) = &mut step.kind
                && partial_read(table, playbook).is_some()
            {
                table.load = Load::Upsert;
            }
            playbook.steps.push(step);
        }
    }
    rules.pops(playbook);
}

/// What, if anything, makes a table's source return only some of its rows.
fn partial_read(table: &TableStep, playbook: &Playbook) -> Option<&'static str> {
    let source = playbook.step(table.upstream.as_ref()?)?.source()?;
    let incremental = source.incremental.as_ref().map(|_| "has `incremental`");
    source
        .drain
        .then_some("has `drain`")
        .or(incremental)
        .or(source.is_stream().then_some("is a stream"))
}

struct Rules<'a> {
    declared: &'a [Declared],
    by_name: HashMap<&'a str, &'a Declared>,
    diagnostics: &'a mut Diagnostics,
}

impl<'a> Rules<'a> {
    fn error(&mut self, line: usize, message: impl ToString, hint: impl ToString) {
        self.diagnostics.error(line, message.to_string()).hint(hint.to_string());
    }

    /// The names of the steps of these kinds.
    fn names(&self, kinds: &[&str]) -> Vec<&'a str> {
        let wanted = |step: &&Declared| step.kind.as_deref().is_some_and(|k| kinds.contains(&k));
        self.declared.iter().filter(wanted).map(|step| step.name.as_str()).collect()
    }

    /// Whether everything that the step reads exists, and may be read by it.
    fn edges(&mut self, step: &Declared, playbook: &str) -> bool {
        let name = &step.name;
        let errors = self.diagnostics.len();
        for (input, line) in &step.reads {
            if let Some((schema, own)) = external_name(input) {
                if schema == playbook {
                    let message = format!("`{name}` reads `{input}`, which is in this playbook");
                    self.error(*line, message, format!("write `{own}`"));
                }
                continue;
            }
            let Some(found) = self.by_name.get(input.as_str()) else {
                let mut others = self.names(&["source", "table", "mv"]);
                others.retain(|other| other != name);
                let message = format!("`{name}` has an unknown upstream, `{input}`");
                self.error(*line, message, choices(input, &others));
                continue;
            };
            let table =
                format!("put a step with `kind: table` and `upstream: {input}` between them");
            let (problem, hint) = match (step.kind.as_deref(), found.kind.as_deref()) {
                (_, None) => ("is a plain step, and has no rows", "give it `kind: source`"),
                (_, Some("sink")) => ("is a sink, and has no rows", "read the sink's own upstream"),
                (Some("sink"), Some("source")) => {
                    ("is a source: a sink's upstream must be a table or an mv", table.as_str())
                }
                (Some("source"), Some("source")) => {
                    ("is a source: `for_each` takes a table or an mv", table.as_str())
                }
                _ => continue,
            };
            self.error(*line, format!("`{name}` reads `{input}`, which {problem}"), hint);
        }
        errors == self.diagnostics.len()
    }

    /// Upstream first, and otherwise as written. Cycles are reported.
    fn order(&mut self) -> Vec<&'a str> {
        let (mut order, mut seen) = (Vec::new(), HashSet::new());
        for start in self.declared {
            let mut path = Vec::new();
            if seen.insert(&start.name) {
                path.push((start, start.reads.iter()));
            }
            while let Some((step, inputs)) = path.last_mut() {
                let Some((input, line)) = inputs.next() else {
                    order.push(step.name.as_str());
                    path.pop();
                    continue;
                };
                if let Some(first) = path.iter().position(|(step, _)| step.name == *input) {
                    let names = path[first..].iter().map(|(step, _)| step.name.as_str());
                    let cycle = names.chain([input.as_str()]).collect::<Vec<_>>().join(" reads ");
                    let hint = "to loop, use a source with `drain: true` and a sink with `pop`";
                    self.error(*line, format!("these steps form a cycle: {cycle}"), hint);
                } else if let Some(&next) = self.by_name.get(input.as_str())
                    && seen.insert(&next.name)
                {
                    path.push((next, next.reads.iter()));
                }
            }
        }
        order
    }

    fn source(&mut self, step: &Step, source: &SourceStep) {
        source.check(&mut step.report(self.diagnostics));
        let schema = source.schema.as_deref();
        if let Some(incremental) = &source.incremental {
            self.column(step, "incremental", &incremental.column, schema);
        }
        self.watermark(step, source.watermark.as_ref(), schema);
    }

    fn reader_of_changes(&mut self, step: &Step, playbook: &Playbook) {
        let StepKind::View(view) = &step.kind else { return };
        for input in &view.upstream {
            if playbook.step(input).and_then(Step::source).is_some_and(SourceStep::has_changes) {
                let message = format!("`{input}` is a CDC source, which only a table may read");
                let hint = format!("put a step with `kind: table` and `upstream: {input}` between");
                self.error(step.line_of("upstream"), message, hint);
            }
        }
    }

    fn readers_of_stream(&mut self, step: &Step, playbook: &Playbook) {
        let Some(source) = step.source().filter(|source| source.is_stream()) else { return };
        let (name, mut time) = (&step.name, source.watermark.as_ref().map(|own| &own.column));
        for reader in playbook.consumers(name) {
            let has_key = reader.table().is_some_and(|table| !table.primary_key.is_empty());
            if source.tool.capabilities().envelope == Envelope::Upserts && !has_key {
                let message =
                    format!("`{name}` has an `envelope`, so its messages change rows by key");
                let hint = "read it with a table that has a `primary_key`";
                self.error(reader.line_of("upstream"), message, hint);
            }
            let own = reader.table().and_then(|table| table.watermark.as_ref());
            if own.is_some_and(|own| own.column != **time.get_or_insert(&own.column)) {
                let message =
                    format!("the watermarks on the stream `{name}` name different columns");
                self.error(reader.line_of("watermark"), message, "give the source the only one");
            }
        }
    }

    fn table(&mut self, step: &Step, table: &TableStep, playbook: &Playbook) {
        let schema = table.schema.as_deref();
        if table.upstream.is_none() && schema.is_none() {
            let message = format!("table `{}` has neither `upstream` nor `schema`", step.name);
            self.error(step.line, message, "name the step that feeds it, or list its columns");
        }
        for column in &table.primary_key {
            self.column(step, "primary_key", column, schema);
        }
        self.watermark(step, table.watermark.as_ref(), schema);
        if table.watermark.as_ref().is_some_and(|own| own.idle.is_some()) {
            let message = "`idle` applies only to a stream's partitions";
            self.error(step.line_of("watermark"), message, "put the `watermark` on the source");
        }
        if let Some(cause) = partial_read(table, playbook)
            && step.lines.contains_key("load")
            && table.load == Load::Mirror
        {
            let message = format!("`load: mirror` needs every row, but the source {cause}");
            self.error(step.line_of("load"), message, "remove `load`, or write `load: upsert`");
        }
    }

    /// The type of a column that a key names, if there is a schema and it has the column.
    fn column<'s>(
        &mut self,
        step: &Step,
        key: &str,
        name: &str,
        schema: Option<&'s [ColumnSpec]>,
    ) -> Option<&'s str> {
        let found = schema?.iter().find(|column| column.name == name);
        if found.is_none() {
            let names: Vec<&str> = schema?.iter().map(|column| column.name.as_str()).collect();
            let message = format!("`{key}` names `{name}`, which is not in `schema`");
            self.error(step.line_of(key), message, choices(name, &names));
        }
        found.map(|column| column.r#type.as_str())
    }

    fn watermark(&mut self, step: &Step, mark: Option<&Watermark>, schema: Option<&[ColumnSpec]>) {
        if let Some(Watermark { column, .. }) = mark
            && let Some(found) = self.column(step, "watermark", column, schema)
            && (!found.starts_with("timestamp") || found.ends_with(']'))
        {
            let message = format!("the watermark's column `{column}` is of type {found}");
            self.error(step.line_of("watermark"), message, "use a timestamp or timestamptz column");
        }
    }

    fn pops(&mut self, playbook: &Playbook) {
        let mut popped = HashMap::new();
        for step in &playbook.steps {
            if !matches!(&step.kind, StepKind::Sink(sink) if sink.tool.capabilities().pops) {
                continue;
            }
            let mut queues = playbook.sources_of(&step.name);
            queues.retain(|step| step.source().is_some_and(|source| source.drain));
            let line = step.line_of("pop");
            let [queue] = queues[..] else {
                let message =
                    format!("`pop` needs one draining source upstream, not {}", queues.len());
                self.error(line, message, "set `drain: true` on the source that reads the queue");
                continue;
            };
            if let Some(other) = popped.insert(&queue.name, &step.name) {
                let message = format!("`{}` is already popped by `{other}`", queue.name);
                self.error(line, message, "keep one `pop`: it waits for every other sink");
            }
        }
    }

    fn test(&mut self, test: &Test) {
        let mut inputs = self.names(&["source", "table"]);
        inputs.retain(|name| {
            let step = self.by_name[name];
            step.kind.as_deref() == Some("source") || step.reads.is_empty()
        });
        let outputs = self.names(&["table", "mv"]);
        let parts = [("given", &test.given, inputs), ("expect", &test.expect, outputs)];
        for (key, rows, names) in parts {
            for name in rows.keys().filter(|name| !names.contains(&name.as_str())) {
                let wanted = if key == "given" { "a source" } else { "a table or an mv" };
                let message = format!("`{key}` names `{name}`, which is not {wanted}");
                self.error(test.line, message, choices(name, &names));
            }
        }
        if test.expect.is_empty() {
            let message = format!("test `{}` expects nothing", test.name);
            self.error(test.line, message, "list a view's rows under `expect`");
        }
    }
}
