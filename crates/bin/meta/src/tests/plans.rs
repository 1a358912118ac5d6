//! The least that meta needs to know of a pipeline.

use noetl_pb::{node::Op, *};

pub(crate) const PIPELINE: u64 = 100;
pub(crate) const READ: u64 = 101;
pub(crate) const LOG: u64 = 102;
pub(super) const FOLLOWER: u64 = 200;

pub(super) const PLAYBOOK: &str = "- {step: rows, kind: source, tool: {kind: file, path: a.csv}}\n\
                                   - {step: kept, kind: table, upstream: rows}";

fn step(name: &str, kind: StepKind, id: u64, op: Op) -> Step {
    let nodes = vec![Node { id, op: Some(op), ..Default::default() }];
    Step {
        name: name.into(),
        kind: kind.into(),
        nodes,
        rows_out_nodes: vec![id],
        ..Default::default()
    }
}

/// A source and a sink.
pub(crate) fn playbook_pipeline() -> Pipeline {
    let source = step("in", StepKind::Source, READ, Op::Read(Read::default()));
    let feed = Some(SinkFeed { node: LOG, ..Default::default() });
    let sink = Step { sink: feed, ..step("out", StepKind::Sink, LOG, Op::Log(Log {})) };
    Pipeline {
        id: PIPELINE,
        name: "p".into(),
        steps: vec![source, sink],
        is_playbook: true,
        connector: None,
        ..Default::default()
    }
}

/// A view, made over SQL, on the playbook's log.
pub(super) fn following_pipeline() -> Pipeline {
    let follow = Op::Follow(Follow { pipeline: PIPELINE, log_node: LOG, ..Follow::default() });
    let steps = vec![step("view", StepKind::View, FOLLOWER + 1, follow)];
    Pipeline { id: FOLLOWER, name: "public".into(), steps, ..Default::default() }
}

/// A run of the source's state, in a layer of its own.
pub(crate) fn run(lease: u64, sequence: u64) -> Run {
    let tables = vec![RunTable {
        table: noetl_core::table_id(READ, 0),
        bytes: 100,
        entries: 1,
        ..RunTable::default()
    }];
    Run { lease, sequence, max_epoch: sequence, bytes: 100, tables, ..Default::default() }
}
