//! Turns playbooks and DDL into pipeline definitions. It does no I/O: the caller discovers source
//! columns, reserves ids and applies the result.
//!
//! A step that has not changed keeps its stored nodes, ids and all, so its state is never read
//! under another plan.

pub mod ddl;
mod playbook;
mod relation;
pub mod tap;

pub use playbook::{
    Compiled, Inputs, Run, compile, db_mirror_name, needs_discovery, sink_mode, sticky_columns,
};

/// One compilation's node ids are `block << ID_BITS` and up, for a `block` from meta's counter.
const ID_BITS: u32 = 16;

/// The block that a node took its id from.
pub fn block_of(node: u64) -> u64 {
    node >> ID_BITS
}

fn builder(block: u64) -> noetl_plan::Builder {
    noetl_plan::Builder::new(block << ID_BITS)
}

fn check_size(builder: &mut noetl_plan::Builder, block: u64) -> noetl_core::Result<()> {
    if block_of(builder.fresh_id()) == block {
        return Ok(());
    }
    Err(noetl_core::Error::exhausted(format!("the plan has over {} nodes", 1 << ID_BITS)))
}
