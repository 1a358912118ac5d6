//! The upgrade from version 1 of the state.

use noetl_pb::{ApplyRequest, ReserveBlockRequest};

use super::{Lead, Op, Proposal, State};
use crate::tests::plans::playbook_pipeline;

fn apply(state: &mut State, op: Op) -> u64 {
    let now = 1_800_000_000_000_000;
    state.apply(Proposal { tenure: 1, request: 0, at_micros: now, op: Some(op) }).unwrap().id
}

/// A log as version 1 wrote it: a playbook is stored, dropped, and stored again.
fn old_log(counter: u64) -> Vec<Op> {
    let put = ApplyRequest { put: vec![playbook_pipeline()], ..Default::default() };
    let drop = ApplyRequest { drop: vec![playbook_pipeline().id], ..Default::default() };
    let lead = Lead { cluster_id: "c".into(), vnode_count: 4, standby: false };
    let changes = [put.clone(), drop, put].map(Op::Apply);
    [Op::LeadVersion1(lead), Op::Allocate(counter)].into_iter().chain(changes).collect()
}

/// The state of a member that had saved a snapshot after so many entries.
fn upgraded(log: &[Op], snapshot_after: usize) -> State {
    let mut state = State::default();
    for (index, op) in log.iter().enumerate() {
        if index == snapshot_after {
            state = State::from_image(&state.to_image()).unwrap();
        }
        apply(&mut state, op.clone());
    }
    assert!(state.objects.is_empty());
    apply(&mut state, Op::Lead(Lead::default()));
    state
}

#[test]
fn members_agree_on_the_objects_whichever_snapshot_they_start_from() {
    let log = old_log(1000);
    let first = upgraded(&log, 0);
    let objects: Vec<_> = first.objects.values().map(|o| (o.id, o.name.as_str())).collect();
    assert_eq!(objects, [(1, "p"), (2, "in"), (3, "out")]);
    assert!((1..log.len()).all(|snapshot_after| upgraded(&log, snapshot_after) == first));
}

#[test]
fn new_blocks_are_above_the_old_ones_and_fit_even_after_an_old_restore() {
    let next_block = |counter| {
        apply(&mut upgraded(&old_log(counter), 0), Op::ReserveBlock(ReserveBlockRequest {}))
    };
    assert_eq!(next_block(1000), 1001);
    assert!((1 << 44..1 << 46).contains(&next_block(1_790_000_000 << 20)));
}
