//! Emits the nodes of an optimised query.

mod aggregate;
mod event_time;
mod join;

use std::collections::BTreeSet;

use noetl_core::{Error, Result};
use noetl_pb::{self as proto, Column, Expr, Input, Route, Stream, node::Op as NodeOp};

pub(crate) use self::event_time::hold_back;
use crate::{
    Upstreams, bounds,
    builder::{Builder, indices, placed},
    import::Query,
    rel::{Columns, Id, Ids, Op, Rel},
    scalar,
    syntax::output_name,
    too_complex, unmaintainable,
};

const MAX_NODES: usize = 4096;

/// A stream, and how to compute each id from it. A Project is emitted only once a node needs its
/// input laid out, so that neighbouring Maps become one.
#[derive(Clone)]
struct LazyProjection {
    stream: Stream,
    values: Vec<(Id, Expr)>,
}

impl LazyProjection {
    /// The stream's columns are `ids`, in order.
    fn new(stream: Stream, ids: impl IntoIterator<Item = Id>) -> Self {
        let columns = (0..).zip(&stream.columns).map(|(at, c)| scalar::column(at, &c.r#type));
        Self { values: ids.into_iter().zip(columns).collect(), stream }
    }

    fn value(&self, id: Id) -> Option<&Expr> {
        self.values.iter().find(|(known, _)| *known == id).map(|(_, value)| value)
    }

    fn ids(&self) -> impl Iterator<Item = Id> {
        self.values.iter().map(|(id, _)| *id)
    }

    /// Where the stream has `id`, once it is laid out.
    fn position(&self, id: Id) -> Result<u32> {
        let position = self.value(id).and_then(scalar::as_column);
        position.ok_or_else(|| Error::internal(format!("the plan lost column {id}")))
    }

    fn positions(&self, ids: &[Id]) -> Result<Vec<u32>> {
        ids.iter().map(|&id| self.position(id)).collect()
    }

    /// `op` with positions in place of the ids that it uses.
    fn locate(&self, op: &Op) -> Result<Op> {
        self.positions(&Vec::from_iter(op.uses()))?;
        let mut op = op.clone();
        op.edit_uses(&mut |id| *id = self.position(*id).unwrap_or(*id));
        Ok(op)
    }

    /// The same columns from another stream, followed by `added`.
    fn continued(mut self, stream: Stream, added: &[Id]) -> Self {
        let width = self.stream.columns.len();
        self.values.extend(
            added
                .iter()
                .zip(width..)
                .map(|(&id, at)| (id, scalar::column(at as u32, &stream.columns[at].r#type))),
        );
        Self { stream, ..self }
    }
}

struct Emitter<'a> {
    builder: &'a mut Builder,
    columns: Columns,
    /// For each source, its stream and the positions in the source of that stream's columns.
    opened: Vec<Option<(Stream, Vec<u32>)>>,
}

pub(crate) fn build(
    query: Query,
    upstreams: &mut dyn Upstreams,
    builder: &mut Builder,
) -> Result<Stream> {
    let names: Vec<_> = query.names.iter().map(|name| output_name(name)).collect();
    if let Some(at) = (0..names.len()).find(|&at| names[..at].contains(&names[at])) {
        let message = format!("column `{}` appears twice; give one another name", names[at]);
        return Err(Error::invalid(message).with_sqlstate("42701"));
    }
    let mut wanted: Vec<Option<BTreeSet<u32>>> = vec![None; query.sources.len()];
    query.rel.walk(&mut |op| {
        if let Op::Scan { source, columns, .. } = op {
            wanted[*source].get_or_insert_default().extend(columns.iter().map(|pair| pair.1));
        }
    });
    let mut opened = Vec::new();
    for (source, wanted) in query.sources.iter().zip(wanted) {
        let open = |wanted| {
            let wanted = Vec::from_iter(wanted);
            let stream = upstreams.open(source.schema.as_deref(), &source.name, &wanted, builder);
            stream.map(|stream| (stream, wanted))
        };
        opened.push(wanted.map(open).transpose()?);
    }

    let mut emitter = Emitter { builder, columns: query.columns, opened };
    let flow = emitter.emit(&query.rel, &query.outputs.iter().copied().collect())?;
    let exprs = emitter.values(&flow, &query.outputs)?;
    let columns = names.iter().zip(&exprs).map(|(name, e)| Column::new(*name, &e.r#type)).collect();
    Ok(emitter.builder.compute_named(&flow.stream, exprs, columns))
}

impl Emitter<'_> {
    /// `needed` holds the ids that the operators above use.
    fn emit(&mut self, rel: &Rel, needed: &Ids) -> Result<LazyProjection> {
        if self.builder.step_nodes().len() > MAX_NODES {
            return Err(too_complex(format!("its plan has more than {MAX_NODES} nodes")));
        }
        let below = needed | &rel.op.uses();
        match &rel.op {
            Op::Scan { source, columns, .. } => self.scan(*source, columns),
            Op::Values { columns, rows } => {
                let key = (rows.len() <= 1).then(|| indices(&[]));
                let output =
                    Stream { key, append_only: true, ..placed(self.describe(columns), &[]) };
                let rows = rows.iter().map(|row| proto::Project { exprs: row.clone() }).collect();
                let stream =
                    self.builder.share(NodeOp::Values(proto::Values { rows }), vec![], output);
                Ok(LazyProjection::new(stream, columns.iter().copied()))
            }
            Op::Now(_) => Err(unmaintainable(
                "now(), other than compared with a value of the row in an AND term of WHERE \
                 (as in `ts > now() - INTERVAL '1 hour'`),",
            )),
            Op::Map(definitions) => {
                let input = self.emit(&rel.inputs[0], &below)?;
                Ok(self.define(input, definitions, &below))
            }
            Op::Join(kind, on) => self.join(*kind, &rel.inputs[0], &rel.inputs[1], on, needed),
            Op::Temporal(join) => self.temporal_join(&rel.inputs, join, &below),
            Op::Aggregate { .. } => self.aggregate(rel),
            Op::Union { columns, sources } => self.union(&rel.inputs, columns, sources),
            op => {
                let input = self.emit(&rel.inputs[0], &below)?;
                self.unary(op, input, needed)
            }
        }
    }

    fn scan(&self, source: usize, columns: &[(Id, u32)]) -> Result<LazyProjection> {
        let unopened = || Error::internal("the plan reads a column that it did not open");
        let (stream, positions) = self.opened[source].as_ref().ok_or_else(unopened)?;
        let value = |&(id, position): &(Id, u32)| {
            let at = positions.binary_search(&position).map_err(|_| unopened())?;
            Ok((id, scalar::column(at as u32, &self.columns.get(id).r#type)))
        };
        let values = columns.iter().map(value).collect::<Result<_>>()?;
        Ok(LazyProjection { stream: stream.clone(), values })
    }

    fn describe(&self, ids: &[Id]) -> Vec<Column> {
        ids.iter().map(|&id| self.columns.get(id).clone()).collect()
    }

    fn values(&self, flow: &LazyProjection, ids: &[Id]) -> Result<Vec<Expr>> {
        let lost = |id| Error::internal(format!("the plan lost `{}`", self.columns.get(id).name));
        ids.iter().map(|&id| flow.value(id).cloned().ok_or_else(|| lost(id))).collect()
    }

    /// Adds computed columns. `kept` holds what they use, and what must stay available.
    fn define(
        &mut self,
        mut flow: LazyProjection,
        definitions: &[(Id, Expr)],
        kept: &Ids,
    ) -> LazyProjection {
        let used: Ids = definitions.iter().flat_map(|(_, expr)| scalar::columns(expr)).collect();
        let is_computed = |id: &Id| flow.value(*id).and_then(scalar::as_call).is_some();
        if used.iter().any(is_computed) {
            flow = self.lay_out(flow, kept);
        }
        let resolve =
            |(id, expr): &(Id, Expr)| (*id, scalar::substitute(expr.clone(), &flow.values));
        let added: Vec<_> = definitions.iter().map(resolve).collect();
        flow.values.extend(added);
        flow
    }

    /// Makes the stream hold those of `ids` that the flow has, each once, and nothing else.
    fn lay_out(&mut self, mut flow: LazyProjection, ids: &Ids) -> LazyProjection {
        flow.values.retain(|(id, _)| ids.contains(id));
        flow.values.sort_by_key(|(_, value)| scalar::as_column(value).unwrap_or(u32::MAX));
        let (mut exprs, mut columns) = (Vec::new(), Vec::new());
        for (id, value) in &mut flow.values {
            let at = exprs.iter().position(|expr| expr == value).unwrap_or(exprs.len());
            let value = std::mem::replace(value, scalar::column(at as u32, &value.r#type));
            if at == exprs.len() {
                exprs.push(value);
                columns.push(self.columns.get(*id).clone());
            }
        }
        LazyProjection { stream: self.builder.compute(&flow.stream, exprs, columns), ..flow }
    }

    /// A node in the same actors as its input.
    fn add_local(&mut self, op: NodeOp, input: &Stream, output: Stream) -> Stream {
        self.builder.share(op, vec![Input::local(input.node)], output)
    }

    /// An operator of one input that passes that input's columns on.
    fn unary(&mut self, op: &Op, input: LazyProjection, needed: &Ids) -> Result<LazyProjection> {
        match op {
            Op::Unnest(pairs) => return self.unnest(input, pairs, needed),
            Op::Repeat(count) => {
                let mut ids: Vec<_> = input.ids().filter(|id| needed.contains(id)).collect();
                ids.push(*count);
                let stream = self.project_ids(&input, &ids)?;
                ids.pop();
                let kept = self.values(&LazyProjection::new(stream.clone(), ids.clone()), &ids)?;
                let output = Stream {
                    key: None,
                    ..self.builder.projected(&stream, &kept, self.describe(&ids))
                };
                let stream = self.add_local(NodeOp::Repeat(proto::Repeat {}), &stream, output);
                return Ok(LazyProjection::new(stream, ids));
            }
            _ => {}
        }
        let flow = self.lay_out(input, &(needed | &op.uses()));
        match flow.locate(op)? {
            Op::Filter(predicates) => {
                let op = NodeOp::Filter(proto::Filter { predicate: Some(scalar::and(predicates)) });
                let stream = self.add_local(op, &flow.stream, flow.stream.clone());
                Ok(LazyProjection { stream, ..flow })
            }
            Op::Hop { hop, start } => {
                let stream = self.hop(&flow.stream, hop);
                Ok(flow.continued(stream, &[start]))
            }
            Op::TopN { top, rank } => Ok(self.top_n(flow, top, rank)),
            Op::Window { partition, calls, .. } if event_time::is_session(&calls) => {
                self.session(flow, partition, &calls)
            }
            Op::Window { partition, order, calls } => {
                Ok(self.window(flow, partition, order, calls))
            }
            other => Err(Error::internal(format!("{other:?} has no node"))),
        }
    }

    /// A stream of exactly these columns.
    fn project_ids(&mut self, flow: &LazyProjection, ids: &[Id]) -> Result<Stream> {
        let (exprs, columns) = (self.values(flow, ids)?, self.describe(ids));
        Ok(self.builder.compute(&flow.stream, exprs, columns))
    }

    fn hop(&mut self, input: &Stream, hop: proto::Hop) -> Stream {
        let mut output = input.clone();
        let start = input.columns.len() as u32;
        let time_type = &input.columns[hop.time_column as usize].r#type;
        output.columns.extend(["window_start", "window_end"].map(|n| Column::new(n, time_type)));
        output.key.iter_mut().for_each(|key| key.columns.push(start));
        let bound = bounds::on(&input.bounds, hop.time_column);
        output
            .bounds
            .extend(bound.map(|bound| bounds::trailing(bound, start, hop.size_micros - 1)));
        self.add_local(NodeOp::Hop(hop), input, output)
    }

    fn unnest(
        &mut self,
        input: LazyProjection,
        pairs: &[(Id, Id)],
        needed: &Ids,
    ) -> Result<LazyProjection> {
        let kept: Vec<_> = input.ids().filter(|id| needed.contains(id)).collect();
        let arrays: Vec<_> = kept.iter().copied().chain(pairs.iter().map(|pair| pair.1)).collect();
        let ids: Vec<_> = kept.iter().copied().chain(pairs.iter().map(|pair| pair.0)).collect();
        let stream = self.project_ids(&input, &arrays)?;
        let unchanged = self.values(&LazyProjection::new(stream.clone(), kept.clone()), &kept)?;
        let output = Stream {
            key: None,
            ..self.builder.projected(&stream, &unchanged, self.describe(&ids))
        };
        let columns = (kept.len() as u32..ids.len() as u32).collect();
        Ok(LazyProjection::new(
            self.add_local(NodeOp::Unnest(proto::Unnest { columns }), &stream, output),
            ids,
        ))
    }

    fn union(
        &mut self,
        inputs: &[Rel],
        columns: &[Id],
        sources: &[Vec<Id>],
    ) -> Result<LazyProjection> {
        let mut streams = Vec::new();
        for (input, source) in inputs.iter().zip(sources) {
            let flow = self.emit(input, &source.iter().copied().collect())?;
            streams.push(self.project_ids(&flow, source)?);
        }
        let first = &streams[0];
        let single = streams.iter().all(|stream| stream.single);
        let common_bound = |bound: &proto::TimeBound| {
            streams.iter().try_fold(bound.clone(), |so_far, stream| {
                Some(bounds::weaker(&so_far, bounds::on(&stream.bounds, bound.column)?))
            })
        };
        let is_alike = streams.iter().all(|s| !s.single && s.distribution == first.distribution);
        let output = Stream {
            columns: self.describe(columns),
            single,
            distribution: first.distribution.clone().filter(|_| is_alike),
            append_only: streams.iter().all(|stream| stream.append_only),
            bounds: first.bounds.iter().filter_map(common_bound).collect(),
            ..Stream::default()
        };
        let edge = |stream: &Stream| match stream.single == single {
            true => Input::local(stream.node),
            false if stream.append_only => Input::new(stream.node, Route::Spread),
            false => Input::hashed(stream.node, (0..columns.len() as u32).collect()),
        };
        let edges = streams.iter().map(edge).collect();
        let stream = self.builder.share(NodeOp::Union(proto::Union {}), edges, output);
        Ok(LazyProjection::new(stream, columns.iter().copied()))
    }
}
