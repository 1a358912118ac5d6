//! View steps, and the upstream steps as a view's query sees them.

use std::collections::HashSet;

use noetl_catalog::PUBLIC;
use noetl_core::{Error, Result};
use noetl_pb::{Step, StepKind, Stream, Table, decode::Control};
use noetl_plan::{Builder, Staging, Upstream, Upstreams};
use noetl_playbook::{self as yaml, Playbook, SourceStep, ViewStep, external_name, nearest};

use super::{
    Planner,
    external::External,
    rebuild::{direct_sources, is_refreshed, reads_once, stores_rows},
    source::add_watermark,
};
use crate::{
    relation::{backfill, narrow, position, primary_key, stored},
    tap,
};

/// Checks what needs no column types: the query's syntax, and that it reads only its `upstream`.
pub(super) fn check_names(playbook: &Playbook, view: &ViewStep) -> Result<()> {
    for (schema, name) in noetl_plan::relations_in(&view.query)? {
        if upstream_named(playbook, view, schema.as_deref(), &name)?.is_some() {
            continue;
        }
        let foreign = schema.filter(|schema| !schema.eq_ignore_ascii_case(&playbook.name));
        let name = foreign.map_or(name.clone(), |schema| format!("{schema}.{name}"));
        let hint = match nearest(&name, view.upstream.iter().map(String::as_str)) {
            _ if playbook.step(&name).is_some() || name.contains('.') => "add it there".to_owned(),
            Some(near) => format!("did you mean `{near}`?"),
            None => format!("it has `{}`", view.upstream.join("`, `")),
        };
        return Err(Error::invalid(format!(
            "the query reads `{name}`, which is not in `upstream`; {hint}"
        )));
    }
    Ok(())
}

/// Which of a view's upstreams a name in its query means. A bare name is a step of the playbook, or
/// else the one relation of that name outside it.
fn upstream_named<'a>(
    playbook: &Playbook,
    view: &'a ViewStep,
    schema: Option<&str>,
    name: &str,
) -> Result<Option<&'a String>> {
    let parts = |upstream: &'a String| external_name(upstream).unwrap_or(("", upstream));
    let is_meant = |upstream: &&'a String| {
        let (own_schema, own_name) = parts(upstream);
        let own_schema = if own_schema.is_empty() { &playbook.name } else { own_schema };
        own_name.eq_ignore_ascii_case(name)
            && schema.is_none_or(|schema| schema.eq_ignore_ascii_case(own_schema))
    };
    let rank = |upstream: &&'a String| (!parts(upstream).0.is_empty(), parts(upstream).1 != name);
    let mut meant: Vec<&String> = view.upstream.iter().filter(is_meant).collect();
    meant.sort_by_key(rank);
    match meant[..] {
        [first, second, ..] if rank(&first).0 && rank(&first) == rank(&second) => {
            Err(ambiguous(name, first, second))
        }
        _ => Ok(meant.first().copied()),
    }
}

fn ambiguous(name: &str, one: &str, other: &str) -> Error {
    Error::invalid(format!("`{name}` may mean `{one}` or `{other}`; write it with its schema"))
}

impl Planner<'_> {
    pub(super) fn view(
        &mut self,
        step: &yaml::Step,
        view: &ViewStep,
        builder: &mut Builder,
    ) -> Result<Step> {
        let playbook = self.inputs.playbook;
        let query = match view.emit {
            Some(yaml::Emit::Final) => format!("{}\n{}", view.query, noetl_plan::EMIT_FINAL),
            _ => view.query.clone(),
        };
        let (result, planned) = self.query(step, &query, builder)?;
        let planned = Step { query, ..planned };
        if !stores_rows(playbook, step) {
            // Each reader plans the query for itself. It was planned here only to be checked.
            builder.take_nodes();
            return Ok(Step { query: planned.query, ..Step::default() });
        }
        let reuse = self.kept(&step.name).and_then(|kept| kept.relation.clone());
        let staging = is_refreshed(playbook, step).then(|| Staging { reuse: reuse.clone() });
        let (stream, relation) = builder.materialize(&result, staging);
        if reuse.is_none_or(|before| before.node != relation.node) {
            self.rebuilt.insert(step.name.clone());
        }
        Ok(Step {
            rows_out_nodes: vec![stream.node],
            relation: Some(relation),
            stream: Some(stream),
            ..planned
        })
    }

    /// Plans a query for `reader`. The step that comes with the result says what it reads.
    pub(super) fn query(
        &self,
        reader: &yaml::Step,
        sql: &str,
        builder: &mut Builder,
    ) -> Result<(Stream, Step)> {
        let mut upstreams = QueryInputs { planner: self, reader, planned: Step::default() };
        let result = noetl_plan::plan_view(sql, &mut upstreams, builder)?;
        Ok((result, upstreams.planned))
    }

    /// Every row of a stored step, then its changes, for a reader that starts from nothing.
    pub(super) fn changes_of(&self, step: &Step, builder: &mut Builder) -> Result<Stream> {
        if let Some(external) = self.external.get(&step.name) {
            return tap::follow(builder, external.pipeline, step);
        }
        match self.rebuilt.contains(&step.name) {
            true => Ok(stored(step)?.1.clone()),
            false => backfill(builder, step),
        }
    }

    /// As `changes_of`, but a sink keeps a copy of what it reads from another pipeline. When either
    /// is edited, the rows that its target must lose are computed from that.
    pub(super) fn changes_for(
        &self,
        reader: &yaml::Step,
        step: &Step,
        builder: &mut Builder,
    ) -> Result<Stream> {
        let changes = self.changes_of(step, builder)?;
        let has_log = matches!(&reader.kind, yaml::StepKind::Sink(sink)
            if !sink.rewrites() && !sink.tool.capabilities().discards);
        // Neither a sink nor a table that SQL made is ever edited.
        let is_fixed = |external: &External<'_>| {
            self.inputs.playbook.is_from_sql
                && external.pipeline.schema() == PUBLIC
                && step.kind() == StepKind::Table
        };
        let keeps_copy = has_log && self.external.get(&step.name).is_some_and(|own| !is_fixed(own));
        Ok(if keeps_copy { builder.materialize(&changes, None).0 } else { changes })
    }
}

struct QueryInputs<'a> {
    planner: &'a Planner<'a>,
    reader: &'a yaml::Step,
    planned: Step,
}

impl<'a> QueryInputs<'a> {
    /// The planned step of a name in the query, and its definition if it is the playbook's own.
    fn find(&self, schema: Option<&str>, name: &str) -> Result<(Option<&'a yaml::Step>, &'a Step)> {
        let playbook = self.planner.inputs.playbook;
        // The query may be that of a view which stores no rows, and which each reader plans.
        let (mut views, mut seen) = (vec![self.reader], HashSet::new());
        let mut found: Vec<&String> = Vec::new();
        while let Some(step) = views.pop() {
            if let yaml::StepKind::View(view) = &step.kind {
                found.extend(upstream_named(playbook, view, schema, name)?);
            }
            let inputs = step.upstream().iter().filter_map(|input| playbook.step(input));
            views.extend(
                inputs.filter(|input| seen.insert(&input.name) && !stores_rows(playbook, input)),
            );
        }
        let first =
            *found.first().ok_or_else(|| Error::invalid(format!("no step is named `{name}`")))?;
        if let Some(other) = found.iter().find(|other| **other != first) {
            return Err(ambiguous(name, first, other));
        }
        Ok((playbook.step(first), self.planner.planned(first)?))
    }

    fn open_source(
        &mut self,
        step: &yaml::Step,
        source: &SourceStep,
        chunks: &Stream,
        wanted: &[u32],
        builder: &mut Builder,
    ) -> Result<Stream> {
        let time = source.watermark.as_ref().map(|spec| position(&chunks.columns, &spec.column));
        let extra = time.transpose()?.filter(|column| !wanted.contains(column));
        let columns = wanted
            .iter()
            .chain(&extra)
            .map(|column| chunks.columns[*column as usize].clone())
            .collect();

        let playbook = self.planner.inputs.playbook;
        let (input, rows) = if source.for_each.is_some()
            || source.is_stream()
            || reads_once(&direct_sources(playbook, self.reader))
        {
            let rows = self.planner.decode(step, self.reader, columns, Control::None, builder)?;
            (rows.node, rows)
        } else {
            // Reads that repeat are compared with each other in a table that only this view sees.
            let adds_up = source.drain || source.incremental.is_some();
            self.planned.irreplaceable |= adds_up;
            let spec = Table {
                mirror: !adds_up,
                allow_empty: true,
                append_only: source.append_only,
                ..Table::default()
            };
            let (input, (rows, _)) =
                self.planner.read_table(step, self.reader, columns, Vec::new(), spec, builder)?;
            (input, rows)
        };
        self.planned.rows_in_nodes.push(input);
        let rows = add_watermark(builder, rows, source.watermark.as_ref())?;
        Ok(narrow(builder, &rows, &(0..wanted.len() as u32).collect::<Vec<_>>()))
    }
}

impl Upstreams for QueryInputs<'_> {
    fn resolve(&self, schema: Option<&str>, name: &str) -> Result<Upstream> {
        let planned = self.find(schema, name)?.1;
        Ok(match &planned.stream {
            Some(stream) => Upstream::Rows(stream.columns.clone()),
            None => Upstream::Query(planned.query.clone()),
        })
    }

    fn primary_key(&self, schema: Option<&str>, name: &str) -> Option<Vec<u32>> {
        primary_key(self.find(schema, name).ok()?.1)
    }

    fn open(
        &mut self,
        schema: Option<&str>,
        name: &str,
        wanted: &[u32],
        builder: &mut Builder,
    ) -> Result<Stream> {
        let (step, planned) = self.find(schema, name)?;
        if let Some(step) = step
            && let Some((source, chunks)) = step.source().zip(planned.stream.as_ref())
        {
            return self.open_source(step, source, chunks, wanted, builder);
        }
        let stream = self.planner.changes_for(self.reader, planned, builder)?;
        self.planned.rows_in_nodes.push(stream.node);
        Ok(narrow(builder, &stream, wanted))
    }
}
