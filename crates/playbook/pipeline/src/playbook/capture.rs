//! CDC sources. Those of one database share a Read, which outlasts every edit: it copies a table for
//! each table step that is new, and goes on with the others.

use noetl_connect::{Discovered, ToolSpec, chunk_columns};
use noetl_core::{Error, Result};
use noetl_pb::{
    Column, Input, Node, NumberCopies, Read, Relation, Step, Stream, Table, node::Op, table::Feed,
};
use noetl_plan::Builder;
use noetl_playbook::{self as yaml, SourceStep, template::Scope};
use noetl_types::Type;
use serde_json::Value;

use super::{Planner, fingerprint::CREDENTIAL_KEY, rebuild::config_of};
use crate::relation::{add_table, positions, visible};

fn credential(tool: &ToolSpec, workload: &Value) -> (String, Option<Value>) {
    let named = tool.options.get(CREDENTIAL_KEY);
    (tool.kind.clone(), named.and_then(|name| Scope::new(workload).value(name).ok()))
}

fn read_of(step: &Step) -> Option<u64> {
    Some(step.stream.as_ref()?.node)
}

/// Whether a planned source has the credential of this one, and which reader's option differs if any.
fn compare(planned: &Step, source: &SourceStep, workload: &Value) -> Option<Option<&'static str>> {
    let (config, tool) = (config_of(planned)?, source.tool.spec());
    let is_same = credential(&config.step.tool, &config.workload) == credential(tool, workload);
    let option = |tool: &ToolSpec, key: &str| tool.options.get(key).cloned().unwrap_or_default();
    let differs = |key: &&str| option(&config.step.tool, key) != option(tool, key);
    is_same.then(|| source.tool.reader_keys().iter().copied().find(differs))
}

impl Planner<'_> {
    /// A CDC source's step. `json` is its settings.
    pub(super) fn capture(
        &self,
        step: &yaml::Step,
        source: &SourceStep,
        json: String,
        builder: &mut Builder,
    ) -> Result<Step> {
        let shared = self.shared_read(step, source)?;
        let op = Op::Read(Read { source_json: json.clone(), ..Read::default() });
        let mut nodes = Vec::new();
        let read = match shared {
            None => builder.add(op, Vec::new(), chunk_columns(None), true),
            Some(id) => {
                if !self.compiled.steps.iter().any(|earlier| read_of(earlier) == Some(id)) {
                    let (step, columns) = (step.name.clone(), chunk_columns(None));
                    nodes.push(Node {
                        id,
                        step,
                        columns,
                        single: true,
                        op: Some(op),
                        ..Node::default()
                    });
                }
                id
            }
        };
        let own = self.kept(&step.name).into_iter().flat_map(|kept| {
            let is_own =
                |node: &&Node| kept.capture_json.is_empty() || read_of(kept) != Some(node.id);
            kept.nodes.iter().filter(is_own)
        });
        for mut node in own.filter(|node| node.id != read).cloned() {
            if let Some(Op::Read(former)) = &mut node.op {
                former.retired = true;
                nodes.push(node);
            }
        }
        let stream = Some(Stream { node: read, single: true, ..Stream::default() });
        Ok(Step { nodes, stream, capture_json: json, ..Step::default() })
    }

    /// The Read that a source joins, unless it is the first of its database.
    fn shared_read(&self, step: &yaml::Step, source: &SourceStep) -> Result<Option<u64>> {
        let workload = &self.inputs.playbook.workload;
        let mut earlier = self.compiled.steps.iter().filter(|own| !own.capture_json.is_empty());
        let sibling = earlier.find_map(|own| Some((own, compare(own, source, workload)?)));
        if let Some((sibling, Some(key))) = sibling {
            return Err(Error::invalid(format!(
                "it shares a reader with `{}`, which has the same `auth`, so give both the same `{key}`",
                sibling.name
            )));
        }
        let kept = self.kept(&step.name);
        if let Some(kept) = kept.filter(|kept| !kept.capture_json.is_empty()) {
            return Ok(read_of(kept));
        }
        let live = self.inputs.previous.or(self.inputs.replaced);
        let live = live.into_iter().flat_map(|pipeline| {
            let is_read =
                |id| pipeline.nodes().filter_map(Node::as_captured).any(|d| d.source_node == id);
            pipeline.steps.iter().filter(move |own| read_of(own).is_some_and(is_read))
        });
        let live = live.filter(|own| compare(own, source, workload) == Some(None));
        // Of the Reads from plan format 1, one that is kept has a place in the log to go on from.
        let best =
            live.min_by_key(|own| (own.capture_json.is_empty(), self.kept(&own.name).is_none()));
        Ok(sibling.map(|(sibling, _)| sibling).or(best).or(kept).and_then(read_of))
    }

    /// Makes a kept table from plan format 1 read its source's shared Read.
    pub(super) fn attach_to_shared_read(&self, table: &mut Step) {
        let source = table.upstream.first().and_then(|name| self.planned(name).ok());
        let Some(read) = source.filter(|own| !own.capture_json.is_empty()).and_then(read_of) else {
            return;
        };
        for node in &mut table.nodes {
            if let Some(Op::Decode(decode)) = &mut node.op
                && decode.source_node != read
            {
                decode.former_source_node = std::mem::replace(&mut decode.source_node, read);
                node.inputs = vec![Input::local(read)];
            }
        }
    }
}

/// Stores captured changes. `input` has `columns` and then the control columns.
pub(super) fn captured_table(
    builder: &mut Builder,
    input: &Stream,
    columns: Vec<Column>,
    declared: Vec<u32>,
    source: &Discovered,
    append_only: bool,
) -> Result<(Stream, Relation)> {
    let spec = Table { feed: Feed::Cdc.into(), append_only, ..Table::default() };
    let own = positions(&columns, &source.key);
    let is_declared =
        |key: &Vec<u32>| key.len() == declared.len() && key.iter().all(|c| declared.contains(c));
    match own {
        Ok(key) if !key.is_empty() && (declared.is_empty() || is_declared(&key)) => {
            return Ok(add_table(builder, input, columns, key, spec));
        }
        _ if source.whole_rows => {}
        Err(error) if declared.is_empty() => return Err(error),
        _ => {
            return Err(Error::invalid(format!(
                "its `primary_key` must be the captured table's, ({}), unless that has REPLICA IDENTITY FULL",
                source.key.join(", ")
            )));
        }
    }
    // Any other key may be repeated in the middle of a statement, so the rows are kept without it.
    let width = columns.len();
    let added = [Column::hidden("_row", Type::Uuid), Column::hidden("_copy", Type::Int8)];
    let stored = [&columns[..], &added].concat();
    let fed = [&stored[..], &input.columns[width..]].concat();
    let op = Op::NumberCopies(NumberCopies {});
    let node = builder.add(op, vec![Input::local(input.node)], fed.clone(), true);
    let numbered = Stream { node, columns: fed, ..input.clone() };
    let all = add_table(builder, &numbered, stored, vec![width as u32, width as u32 + 1], spec);
    if declared.is_empty() {
        return Ok(all);
    }
    let rows = builder.project(&all.0, &visible(&all.0.columns));
    let rows = builder.keep_last(&rows, &declared, &[]);
    Ok(builder.materialize(&rows, None))
}
