//! Emits the operators that go by the time of rows: HoldBack, Session and TemporalJoin.

use noetl_core::{Error, Result};
use noetl_pb::{
    self as proto, Column, Stream, WindowCall, node::Op as NodeOp, temporal_join::AsOf,
};

use super::{Emitter, LazyProjection};
use crate::{
    bounds,
    builder::{Builder, is_unique_on, placed, route, spread_by},
    rel::{Id, Ids, Rel, Temporal, distinct},
    scalar,
    session::{SESSION_END, SESSION_START},
};

/// Each row once the watermark has closed it.
pub(crate) fn hold_back(rows: &Stream, builder: &mut Builder) -> Result<Stream> {
    let closed = rows.bounds.iter().min_by_key(|bound| bound.lag_micros).cloned().ok_or_else(|| {
        Error::invalid(
            "no watermark closes the rows of this view, so none would ever be final; give the time \
             column of its input a watermark, and group by and select `window_end`",
        )
    })?;
    let distribution = spread_by(rows);
    let output = Stream {
        key: rows.key.clone(),
        append_only: true,
        bounds: vec![closed.clone()],
        ..placed(rows.columns.clone(), &distribution)
    };
    let edge = route(rows, &distribution);
    let op = NodeOp::HoldBack(proto::HoldBack { closed: Some(closed), distribution });
    Ok(Stream { node: builder.add(op, vec![edge], rows.columns.clone(), output.single), ..output })
}

fn function_of(call: &WindowCall) -> &str {
    call.call.as_ref().map_or("", |call| &call.function)
}

pub(super) fn is_session(calls: &[(Id, WindowCall)]) -> bool {
    calls.iter().any(|(_, call)| [SESSION_START, SESSION_END].contains(&function_of(call)))
}

impl Emitter<'_> {
    pub(super) fn session(
        &mut self,
        mut flow: LazyProjection,
        partition: Vec<u32>,
        calls: &[(Id, WindowCall)],
    ) -> Result<LazyProjection> {
        let (input, first) = (&flow.stream, &calls[0].1);
        let time_of = |call: &WindowCall| call.call.as_ref()?.arguments.first().copied();
        let is_alike = |call: &(Id, WindowCall)| {
            is_session(std::slice::from_ref(call))
                && (time_of(&call.1), call.1.offset) == (time_of(first), first.offset)
        };
        let time_column = time_of(first).filter(|_| calls.iter().all(is_alike));
        let time_column = time_column
            .ok_or_else(|| Error::invalid("write SESSION(table, column, INTERVAL '…' [, key…])"))?;
        let (partition, start) = (distinct(partition), input.columns.len() as u32);
        let time_type = input.columns[time_column as usize].r#type.clone();
        let expire = bounds::on(&input.bounds, time_column).cloned();

        let mut output = self.partitioned(input, &partition, &[]);
        output
            .columns
            .extend(["window_start", "window_end"].map(|name| Column::new(name, &time_type)));
        output.bounds.extend(expire.iter().map(|bound| bounds::trailing(bound, start + 1, 0)));
        let edge = route(input, &partition);
        let op = proto::Session { partition, time_column, gap_micros: first.offset, expire };
        flow.stream = self.builder.share(NodeOp::Session(op), vec![edge], output);
        for (id, call) in calls {
            flow.values.push((
                *id,
                scalar::column(start + u32::from(function_of(call) == SESSION_END), &time_type),
            ));
        }
        Ok(flow)
    }

    pub(super) fn temporal_join(
        &mut self,
        inputs: &[Rel],
        join: &Temporal,
        below: &Ids,
    ) -> Result<LazyProjection> {
        let mut lay_out =
            |input: &Rel| self.emit(input, below).map(|flow| self.lay_out(flow, below));
        let (left, right) = (lay_out(&inputs[0])?, lay_out(&inputs[1])?);
        let keys_of = |flow: &LazyProjection, side: usize| {
            join.keys.iter().map(|pair| flow.position(pair[side])).collect::<Result<Vec<_>>>()
        };
        let (left_keys, right_keys) = (keys_of(&left, 0)?, keys_of(&right, 1)?);
        let (a, b) = (&left.stream, &right.stream);
        let mut output = placed([a.columns.clone(), b.columns.clone()].concat(), &left_keys);
        let as_of = match join.time {
            Some(([left_time, right_time], comparison)) => {
                let (left_time, right_time) =
                    (left.position(left_time)?, right.position(right_time)?);
                let both = bounds::on(&a.bounds, left_time).zip(bounds::on(&b.bounds, right_time));
                let expire =
                    both.filter(|_| comparison.starts_with('>')).map(|(a, b)| bounds::weaker(a, b));
                (output.key, output.bounds) = (a.key.clone(), expire.iter().cloned().collect());
                Some(AsOf { left_time, comparison: comparison.to_owned(), right_time, expire })
            }
            None if a.append_only => {
                output.key = a.key.clone().filter(|_| is_unique_on(b, &right_keys));
                (output.append_only, output.bounds) = (true, a.bounds.clone());
                None
            }
            None => {
                return Err(Error::invalid(
                    "a lookup join does not store its left rows, so they must never change: read a \
                     stream, or a table that is `append_only`",
                ));
            }
        };
        let (edges, width) =
            (vec![route(a, &left_keys), route(b, &right_keys)], a.columns.len() as u32);
        let op = proto::TemporalJoin { left_keys, right_keys, is_outer: join.is_outer, as_of };
        let stream = self.builder.share(NodeOp::TemporalJoin(op), edges, output);
        let mut values = left.values;
        for (id, mut value) in right.values {
            scalar::edit_ids(&mut value, &mut |at| *at += width);
            values.push((id, value));
        }
        Ok(LazyProjection { stream, values })
    }
}
