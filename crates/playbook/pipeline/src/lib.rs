//! Turns playbooks and DDL into pipeline definitions. It does no I/O: the caller discovers source
//! columns, reserves ids and applies the result.
//!
//! A step that has not changed keeps its stored nodes, ids and all, so its state is never read
//! under another plan.

pub mod ddl;
mod playbook;
pub mod prepare;
mod relation;
pub mod tap;

use noetl_catalog::BLOCK_BITS;
pub use playbook::{
    Compiled, Inputs, Run, Surroundings, carry_over_credentials, compile, db_mirror_name,
    describe_sinks, needs_discovery, refuse_loss, sink_mode, sticky_columns,
};

fn builder(block: u64) -> noetl_plan::Builder {
    noetl_plan::Builder::new(block << BLOCK_BITS)
}

fn check_size(builder: &mut noetl_plan::Builder, block: u64) -> noetl_core::Result<()> {
    if builder.fresh_id() >> BLOCK_BITS == block {
        return Ok(());
    }
    Err(noetl_core::Error::exhausted(format!("the plan has over {} nodes", 1 << BLOCK_BITS)))
}
