//! View steps, and the upstream steps as a view's query sees them.

use noetl_core::{Error, Result};
use noetl_plan::{Builder, Staging, Upstream, Upstreams};
use noetl_playbook::{self as yaml, Playbook, SourceStep, ViewStep, nearest};
use noetl_proto::{Step, Stream, Table, decode::Control};

use super::{
    Planner,
    rebuild::{direct_sources, is_refreshed, reads_once, stores_rows},
    source::add_watermark,
};
use crate::relation::{backfill, narrow, position, primary_key, stored};

/// Checks what needs no column types: the query's syntax, and that it reads only its `upstream`.
pub(super) fn check_names(playbook: &Playbook, view: &ViewStep) -> Result<()> {
    for (schema, name) in noetl_plan::relations_in(&view.query)? {
        let own_schema =
            schema.as_ref().is_none_or(|schema| schema.eq_ignore_ascii_case(&playbook.name));
        if own_schema && view.upstream.iter().any(|upstream| upstream.eq_ignore_ascii_case(&name)) {
            continue;
        }
        let hint = match nearest(&name, view.upstream.iter().map(String::as_str)) {
            _ if !own_schema => "a view reads only steps of its own playbook".to_owned(),
            _ if playbook.step(&name).is_some() => "add it there".to_owned(),
            Some(near) => format!("did you mean `{near}`?"),
            None => format!("it has `{}`", view.upstream.join("`, `")),
        };
        return Err(Error::invalid(format!(
            "the query reads `{name}`, which is not in `upstream`; {hint}"
        )));
    }
    Ok(())
}

impl Planner<'_> {
    pub(super) fn view(
        &mut self,
        step: &yaml::Step,
        view: &ViewStep,
        builder: &mut Builder,
    ) -> Result<Step> {
        let playbook = self.inputs.playbook;
        let (result, planned) = self.query(step, &view.query, builder)?;
        let planned = Step { query: view.query.clone(), ..planned };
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
        match self.rebuilt.contains(&step.name) {
            true => Ok(stored(step)?.1.clone()),
            false => backfill(builder, step),
        }
    }
}

struct QueryInputs<'a> {
    planner: &'a Planner<'a>,
    reader: &'a yaml::Step,
    planned: Step,
}

impl<'a> QueryInputs<'a> {
    fn find(&self, name: &str) -> Result<(&'a yaml::Step, &'a Step)> {
        let playbook = self.planner.inputs.playbook;
        let folded = || playbook.steps.iter().find(|step| step.name.eq_ignore_ascii_case(name));
        let step = playbook.step(name).or_else(folded);
        let step = step.ok_or_else(|| Error::invalid(format!("no step is named `{name}`")))?;
        Ok((step, self.planner.planned(&step.name)?))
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
    fn resolve(&self, _schema: Option<&str>, name: &str) -> Result<Upstream> {
        let planned = self.find(name)?.1;
        Ok(match &planned.stream {
            Some(stream) => Upstream::Rows(stream.columns.clone()),
            None => Upstream::Query(planned.query.clone()),
        })
    }

    fn primary_key(&self, _schema: Option<&str>, name: &str) -> Option<Vec<u32>> {
        primary_key(self.find(name).ok()?.1)
    }

    fn open(
        &mut self,
        _schema: Option<&str>,
        name: &str,
        wanted: &[u32],
        builder: &mut Builder,
    ) -> Result<Stream> {
        let (step, planned) = self.find(name)?;
        if let Some((source, chunks)) = step.source().zip(planned.stream.as_ref()) {
            return self.open_source(step, source, chunks, wanted, builder);
        }
        let stream = self.planner.changes_of(planned, builder)?;
        self.planned.rows_in_nodes.push(stream.node);
        Ok(narrow(builder, &stream, wanted))
    }
}
