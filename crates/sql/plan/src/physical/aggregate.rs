//! Emits the operators that work on groups of rows: Aggregate, TopN and Window.

use noetl_core::{Error, Result};
use noetl_pb::{
    self as proto, AggregateCall, Column, SortKey, Stream, WindowCall, aggregate::Phase,
    node::Op as NodeOp,
};

use super::{Emitter, LazyProjection};
use crate::{
    bounds,
    builder::{hashed_by, indices, is_unique_on, placed, route},
    rel::{Id, Ids, Op, Rel, distinct},
    scalar,
};

/// An Aggregate over the positions of a laid-out input.
struct Grouping {
    group: Vec<u32>,
    calls: Vec<AggregateCall>,
    /// What the last phase emits.
    columns: Vec<Column>,
}

/// Whether partial results can be combined.
fn can_split(call: &AggregateCall, append_only: bool) -> bool {
    !call.distinct
        && noetl_expr::AggregateKind::named(&call.function)
            .is_some_and(|kind| kind.can_split(append_only))
}

fn sequence(length: usize) -> Vec<u32> {
    (0..length as u32).collect()
}

/// The partition columns, in the order that saves an exchange if there is one.
fn arranged(partition: Vec<u32>, stream: &Stream) -> Vec<u32> {
    match hashed_by(stream) {
        Some(hashed) if Ids::from_iter(hashed.to_vec()) == Ids::from_iter(partition.clone()) => {
            hashed.to_vec()
        }
        _ => distinct(partition),
    }
}

impl Emitter<'_> {
    pub(super) fn aggregate(&mut self, rel: &Rel) -> Result<LazyProjection> {
        let Op::Aggregate { group, calls } = &rel.op else {
            return Err(Error::internal("not an aggregate"));
        };
        let used = rel.op.uses();
        let ids: Vec<_> = group.iter().copied().chain(calls.iter().map(|call| call.0)).collect();
        let input = match sliding(&rel.inputs[0], &rel.op) {
            Some((rows, hop, start)) => {
                let below = &used | &Ids::from([hop.time_column]);
                let flow = self.emit(rows, &below)?;
                if calls.iter().all(|(_, call)| can_split(call, flow.stream.append_only)) {
                    let stream = self.by_panes(flow, &rel.op, hop, start, &ids)?;
                    return Ok(LazyProjection::new(stream, ids));
                }
                self.unary(&Op::Hop { hop, start }, flow, &used)?
            }
            None => self.emit(&rel.inputs[0], &used)?,
        };
        let flow = self.lay_out(input, &used);
        let grouping = self.grouping(&flow, &rel.op, &ids)?;
        let stream = &flow.stream;
        if calls.is_empty() && is_unique_on(stream, &grouping.group) {
            return Ok(flow);
        }

        let within = |hashed: &[u32]| -> Option<Vec<u32>> {
            let find = |column| grouping.group.iter().position(|g| g == column).map(|at| at as u32);
            hashed.iter().map(find).collect()
        };
        let in_place = match hashed_by(stream) {
            Some(hashed) => within(hashed),
            None => (stream.single && group.is_empty()).then(Vec::new),
        };
        let splits = grouping.calls.iter().all(|call| can_split(call, stream.append_only));
        let output = match in_place {
            None if splits => {
                let partial = self.partial(stream, &grouping);
                self.last_phase(&partial, grouping, Phase::Final, None)
            }
            _ => self.last_phase(stream, grouping, Phase::Whole, in_place),
        };
        Ok(LazyProjection::new(output, ids))
    }

    fn grouping(&self, flow: &LazyProjection, op: &Op, ids: &[Id]) -> Result<Grouping> {
        let Op::Aggregate { group, calls } = flow.locate(op)? else {
            return Err(Error::internal("not an aggregate"));
        };
        let calls = calls.into_iter().map(|(_, call)| call).collect();
        Ok(Grouping { group, calls, columns: self.describe(ids) })
    }

    fn partial(&mut self, input: &Stream, grouping: &Grouping) -> Stream {
        let mut columns = grouping.columns[..grouping.group.len()].to_vec();
        columns.push(Column::new("partial", "bytea"));
        let output = Stream {
            columns,
            single: input.single,
            append_only: input.append_only,
            bounds: bounds::picked(&input.bounds, &grouping.group),
            ..Stream::default()
        };
        let op = proto::Aggregate {
            group: grouping.group.clone(),
            calls: grouping.calls.clone(),
            phase: Phase::Partial.into(),
            append_only: input.append_only,
            ..proto::Aggregate::default()
        };
        self.add_local(NodeOp::Aggregate(op), input, output)
    }

    /// `distribution` is given if the input need not move.
    fn last_phase(
        &mut self,
        input: &Stream,
        grouping: Grouping,
        phase: Phase,
        distribution: Option<Vec<u32>>,
    ) -> Stream {
        let Grouping { mut group, calls, columns } = grouping;
        let key = sequence(group.len());
        if phase == Phase::Final {
            group.clone_from(&key);
        }
        let distribution = distribution.unwrap_or_else(|| key.clone());
        let hashed: Vec<_> = distribution.iter().map(|&at| group[at as usize]).collect();
        let output = Stream {
            key: Some(indices(&key)),
            append_only: input.append_only && calls.is_empty(),
            bounds: bounds::picked(&input.bounds, &group),
            ..placed(columns, &distribution)
        };
        let op = proto::Aggregate {
            group,
            calls,
            phase: phase.into(),
            append_only: input.append_only,
            distribution,
            expire: output.bounds.iter().min_by_key(|bound| bound.lag_micros).cloned(),
        };
        self.builder.share(NodeOp::Aggregate(op), vec![route(input, &hashed)], output)
    }

    /// Combines the rows of each slide first, so that only those results are repeated per window.
    fn by_panes(
        &mut self,
        input: LazyProjection,
        op: &Op,
        hop: proto::Hop,
        start: Id,
        ids: &[Id],
    ) -> Result<Stream> {
        let time = self.columns.expr(hop.time_column);
        let slide = scalar::literal(format!("{} microseconds", hop.slide_micros), "text");
        let slide = scalar::fold(scalar::cast(slide, "interval"));
        let pane = scalar::call("tumble", vec![time.clone(), slide], &time.r#type);
        let used = op.uses();
        let flow = self.define(input, &[(start, pane)], &(&used | &Ids::from([hop.time_column])));
        let flow = self.lay_out(flow, &used);
        let grouping = self.grouping(&flow, op, ids)?;
        let partial = self.partial(&flow.stream, &grouping);

        let pane_at = ids.iter().position(|&id| id == start).unwrap_or_default();
        let hopped = self.hop(&partial, proto::Hop { time_column: pane_at as u32, ..hop });
        let mut picked = sequence(partial.columns.len());
        picked[pane_at] = partial.columns.len() as u32;
        let exprs =
            picked.iter().zip(&partial.columns).map(|(&at, c)| scalar::column(at, &c.r#type));
        let windows = self.builder.compute(&hopped, exprs.collect(), partial.columns.clone());
        Ok(self.last_phase(&windows, grouping, Phase::Final, None))
    }

    pub(super) fn top_n(
        &mut self,
        flow: LazyProjection,
        mut top: proto::TopN,
        rank: Option<Id>,
    ) -> LazyProjection {
        let input = &flow.stream;
        top.partition = arranged(top.partition, input);
        top.emit_rank = rank.is_some();
        top.append_only = input.append_only;
        let mut output = self.partitioned(input, &top.partition, rank.as_slice());
        top.expire = output.bounds.iter().min_by_key(|bound| bound.lag_micros).cloned();
        if !top.with_ties && top.limit == Some(1) {
            output.key = Some(indices(&top.partition));
        } else if !top.with_ties && top.emit_rank && output.key.is_none() {
            output.key =
                Some(indices(&[&top.partition[..], &[input.columns.len() as u32]].concat()));
        }
        let edge = route(input, &top.partition);
        let stream = self.builder.share(NodeOp::TopN(top), vec![edge], output);
        flow.continued(stream, rank.as_slice())
    }

    pub(super) fn window(
        &mut self,
        flow: LazyProjection,
        partition: Vec<u32>,
        order: Vec<SortKey>,
        calls: Vec<(Id, WindowCall)>,
    ) -> LazyProjection {
        let (ids, calls): (Vec<_>, Vec<_>) = calls.into_iter().unzip();
        let partition = arranged(partition, &flow.stream);
        let output = self.partitioned(&flow.stream, &partition, &ids);
        let edge = route(&flow.stream, &partition);
        let op = NodeOp::Window(proto::Window { partition, order, calls });
        flow.continued(self.builder.share(op, vec![edge], output), &ids)
    }

    /// The output of an operator in which a row can change any other of its partition.
    pub(super) fn partitioned(&self, input: &Stream, partition: &[u32], added: &[Id]) -> Stream {
        let mut bounds = input.bounds.clone();
        bounds.retain(|bound| partition.contains(&bound.column));
        let columns = [input.columns.clone(), self.describe(added)].concat();
        Stream { key: input.key.clone(), bounds, ..placed(columns, partition) }
    }
}

/// If `aggregate` groups the rows of a Hop by window, and windows are whole slides: the rows before
/// the Hop, the Hop, and the id of the window's start.
fn sliding<'a>(input: &'a Rel, aggregate: &Op) -> Option<(&'a Rel, proto::Hop, Id)> {
    let (Op::Hop { hop, start }, Op::Aggregate { group, calls }) = (&input.op, aggregate) else {
        return None;
    };
    let only_calls = Op::Aggregate { group: Vec::new(), calls: calls.clone() };
    let applies = hop.size_micros % hop.slide_micros == 0
        && group.contains(start)
        && !only_calls.uses().contains(start);
    applies.then(|| (&input.inputs[0], *hop, *start))
}
