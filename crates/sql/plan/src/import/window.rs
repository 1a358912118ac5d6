//! Imports window functions, and the hopping windows of HOP.

use datafusion::{
    common::ScalarValue,
    logical_expr::{
        self as df, LogicalPlan, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition,
        expr::{AggregateFunctionParams, ScalarFunction, WindowFunction},
    },
};
use noetl_core::{Error, Result};
use noetl_pb::{Hop, WindowCall, window_call::Units};
use noetl_types::Type;

use super::{
    Imported, Importer,
    aggregate::aggregate_name,
    expression::constant,
    order::{ascending, with_inherited_order},
};
use crate::{
    functions::{self, HOP_STARTS},
    rel::{Id, Op, distinct},
    scalar::{self, BIGINT},
    session::{SESSION_END, SESSION_START, check_gap},
    unmaintainable,
};

fn as_hop(expr: &df::Expr) -> Option<&ScalarFunction> {
    match expr {
        df::Expr::Alias(alias) => as_hop(&alias.expr),
        df::Expr::ScalarFunction(function) if function.name() == HOP_STARTS => Some(function),
        _ => None,
    }
}

impl Importer {
    /// HOP reaches here as `unnest(hop_starts(..))`. The call becomes a Hop, and the unnest nothing.
    pub(super) fn hop(&mut self, expr: &df::Expr, at: &mut Imported) -> Result<Option<Id>> {
        let Some(function) = as_hop(expr).filter(|_| self.opaque.is_none()) else {
            return Ok(None);
        };
        let micros = |expr| Ok::<_, Error>(scalar::as_micros(&constant(expr, "a HOP interval")?));
        let (slide, size) = (micros(&function.args[1])?, micros(&function.args[2])?);
        let (slide_micros, size_micros) = functions::check_hop(slide, size)?;
        let time_column = self.bind(&function.args[0], at)?;
        let time_type = self.columns.get(time_column).r#type.clone();
        let start = self.columns.add("window_start", &time_type);
        let hop = Hop { time_column, slide_micros, size_micros };
        at.rel.update(|rel| rel.then(Op::Hop { hop, start }));
        Ok(Some(start))
    }

    pub(super) fn is_hop(&self, unnest: &df::Unnest) -> bool {
        let LogicalPlan::Projection(input) = unnest.input.as_ref() else { return false };
        self.opaque.is_none() && input.expr.iter().any(|expr| as_hop(expr).is_some())
    }

    pub(super) fn window(&mut self, window: &df::Window) -> Result<Imported> {
        let mut at = self.plan(&window.input)?;
        let mut ids = at.fields.ids.clone();
        let mut windows: Vec<Op> = Vec::new();
        let mut row_number = None;
        for (expr, field) in window.window_expr.iter().zip(&window.schema.fields()[ids.len()..]) {
            let df::Expr::WindowFunction(function) = expr.clone().unalias_nested().data else {
                return Err(unmaintainable(format!("`{}`", field.name())));
            };
            let partition = distinct(self.bind_all(&function.params.partition_by, &mut at)?);
            let inheriting = with_inherited_order(&function).filter(|_| !at.order.is_empty());
            let inherits = inheriting.is_some();
            let (order, function) = match inheriting {
                Some(function) => (at.order.clone(), function),
                None => (self.sort_keys(&function.params.order_by, &mut at)?, *function),
            };
            let call = self.window_call(&function, self.type_name(field.data_type())?, &mut at)?;
            let result_type = call.call.as_ref().map_or(BIGINT, |call| &call.result_type);
            let id = self.columns.add(function.fun.name(), result_type);
            ids.push(id);
            if inherits && partition.is_empty() && function.fun.name() == "row_number" {
                row_number = Some(id);
            }
            let same = windows.iter_mut().find_map(|op| match op {
                Op::Window { partition: p, order: o, calls } if *p == partition && *o == order => {
                    Some(calls)
                }
                _ => None,
            });
            match same {
                Some(calls) => calls.push((id, call)),
                None => windows.push(Op::Window { partition, order, calls: vec![(id, call)] }),
            }
        }
        // Rows that tie come out in the order in which they were numbered.
        at.order.extend(row_number.map(ascending));
        Ok(windows.into_iter().fold(at, Imported::then).with_ids(ids))
    }

    fn window_call(
        &mut self,
        function: &WindowFunction,
        result_type: String,
        at: &mut Imported,
    ) -> Result<WindowCall> {
        let frame = &function.params.window_frame;
        let mut params = AggregateFunctionParams {
            args: function.params.args.clone(),
            distinct: function.params.distinct,
            filter: function.params.filter.clone(),
            order_by: Vec::new(),
            null_treatment: function.params.null_treatment,
        };
        let name = function.fun.name();
        if let Some(opaque) = &mut self.opaque {
            let offset = opaque.window(function);
            // DataFusion gets this back as part of the function.
            params.null_treatment = None;
            let call = Some(self.call(name, &params, result_type, at)?);
            return Ok(WindowCall { call, offset, ..WindowCall::default() });
        }
        if params.distinct {
            return Err(unmaintainable("DISTINCT in a window function"));
        }
        let mut offset = 0;
        let name = match (name, &function.fun) {
            ("row_number" | "rank" | "dense_rank" | "first_value" | "last_value", _) => name,
            ("lag" | "lead" | "nth_value", _) => {
                offset = match params.args.len() {
                    0 | 1 => 1,
                    _ => match window_offset(&params.args.remove(1), name)? {
                        Some(offset) => offset,
                        // A NULL offset gives NULL, whatever the value and the default.
                        None => {
                            let ty = result_type.parse::<Type>()?.arrow();
                            params.args = vec![df::lit(
                                ScalarValue::try_from(ty).map_err(noetl_expr::error)?,
                            )];
                            1
                        }
                    },
                };
                match name {
                    "lag" if offset < 0 => "lead",
                    "lead" if offset < 0 => "lag",
                    _ => name,
                }
            }
            (SESSION_START | SESSION_END, _) => {
                let gap = params
                    .args
                    .pop()
                    .map(|gap| constant(&gap, "SESSION's interval"))
                    .transpose()?;
                offset = check_gap(gap.as_ref().and_then(scalar::as_micros))?;
                name
            }
            (_, WindowFunctionDefinition::AggregateUDF(_)) => aggregate_name(name)?,
            _ => return Err(unmaintainable(format!("the window function `{name}`"))),
        };
        let mut call = self.call(name, &params, result_type, at)?;
        if ["lag", "lead", "first_value", "last_value", "nth_value"].contains(&name) {
            for (id, type_name) in call.arguments.iter_mut().zip(&mut call.argument_types) {
                let value = scalar::cast(self.columns.expr(*id), &call.result_type);
                *id = at.rel.bind(value, name, &mut self.columns);
                type_name.clone_from(&call.result_type);
            }
        }
        let units = match frame.units {
            WindowFrameUnits::Rows => Units::Rows,
            WindowFrameUnits::Range => Units::Range,
            WindowFrameUnits::Groups => Units::Groups,
        };
        let (start, end) = (frame_edge(&frame.start_bound)?, frame_edge(&frame.end_bound)?);
        let offset = offset.saturating_abs();
        Ok(WindowCall { call: Some(call), offset, units: units.into(), start, end })
    }
}

fn window_offset(expr: &df::Expr, function: &str) -> Result<Option<i64>> {
    let value = constant(expr, &format!("the offset of {function}"))?;
    match scalar::as_integer(&value) {
        Some(offset) if offset > 0 || function != "nth_value" => Ok(Some(offset)),
        None if scalar::as_literal(&value) == Some(None) => Ok(None),
        _ => Err(Error::invalid(format!("the offset of {function} is out of range"))),
    }
}

fn frame_edge(bound: &WindowFrameBound) -> Result<Option<i64>> {
    let (sign, distance) = match bound {
        WindowFrameBound::CurrentRow => return Ok(Some(0)),
        _ if bound.is_unbounded() => return Ok(None),
        WindowFrameBound::Preceding(distance) => (-1, distance),
        WindowFrameBound::Following(distance) => (1, distance),
    };
    let value = match distance {
        ScalarValue::Utf8(Some(text)) if text.parse::<f64>().is_ok() => {
            scalar::literal(text, BIGINT)
        }
        ScalarValue::Utf8(Some(text)) => scalar::literal(text, "interval"),
        _ => constant(&df::lit(distance.clone()), "a frame's offset")?,
    };
    let whole = || {
        let text = scalar::as_literal(&value)??;
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        whole.parse::<i64>().ok().filter(|_| fraction.bytes().all(|digit| digit == b'0'))
    };
    match scalar::as_micros(&value).or_else(whole) {
        Some(distance) if distance >= 0 => Ok(Some(sign * distance)),
        Some(_) => Err(Error::invalid("a frame's offset must not be negative")),
        None => Err(unmaintainable("a frame whose offset is a fraction or has months")),
    }
}
