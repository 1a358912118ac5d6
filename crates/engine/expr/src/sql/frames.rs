//! RANGE frames over the types that DataFusion has none for, such as `interval` and `uuid`.

use datafusion::{
    common::DFSchema,
    logical_expr::{
        ExprSchemable, WindowFrame, WindowFrameBound, WindowFrameUnits, expr::WindowFunction,
    },
};
use noetl_core::{Error, Result};
use noetl_types::Type;

use super::error;

pub(super) fn has_offset(frame: &WindowFrame) -> bool {
    let is_offset =
        |bound: &WindowFrameBound| !bound.is_unbounded() && *bound != WindowFrameBound::CurrentRow;
    is_offset(&frame.start_bound) || is_offset(&frame.end_bound)
}

/// A RANGE frame with no offset, as the default one is, holds the same rows as a GROUPS frame.
pub(super) fn respell_range(call: &mut WindowFunction, input: &DFSchema) -> Result<()> {
    let frame = &mut call.params.window_frame;
    let (WindowFrameUnits::Range, Some(key)) = (frame.units, call.params.order_by.first()) else {
        return Ok(());
    };
    let ty = Type::from_arrow(&key.expr.get_type(input).map_err(error)?)?;
    if matches!(ty, Type::Interval | Type::Time | Type::Uuid | Type::Bytea) {
        if has_offset(frame) {
            let message = format!("RANGE with an offset is not supported for type {ty}");
            return Err(Error::invalid(message).with_sqlstate("0A000"));
        }
        frame.units = WindowFrameUnits::Groups;
    }
    Ok(())
}
