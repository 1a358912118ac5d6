//! Shares vnodes evenly among actor slots, moving as few as it can. Pure.

use std::{cmp::Reverse, collections::HashMap};

use noetl_pb::{Placement, Slot, WorkerInfo};

use crate::state::SlotAssignment;

/// How many assignments of absent workers are remembered, in case they come back to a warm cache.
const KEPT_VACANT_ASSIGNMENTS: usize = 256;

/// The workers for a pipeline that may have `limit` slots, each with the number that it gives.
///
/// It takes the least loaded first, and fills one before the next, since rows that stay in a worker
/// are not encoded. Of equally loaded ones it keeps those that it has. `load` is the slots that other
/// pipelines have on each worker, by name.
pub(super) fn choose(
    previous: &[SlotAssignment],
    workers: &[WorkerInfo],
    load: &HashMap<&str, u32>,
    preferred: u64,
    limit: u32,
) -> Vec<WorkerInfo> {
    let rank = |worker: &WorkerInfo| {
        let taken = load.get(worker.name.as_str()).copied().unwrap_or(0);
        let share = (u64::from(taken) << 16) / u64::from(worker.parallelism.max(1));
        let had = previous.iter().position(|slot| slot.worker == worker.name);
        (share, had.unwrap_or(usize::MAX), worker.id != preferred, worker.id)
    };
    let (mut chosen, mut left) = (workers.to_vec(), limit);
    chosen.sort_by_cached_key(rank);
    chosen.retain_mut(|worker| {
        worker.parallelism = worker.parallelism.min(left);
        left -= worker.parallelism;
        worker.parallelism > 0
    });
    chosen
}

/// The pipeline's owner is the worker of slot 0. It stays the owner while it lives; after that,
/// `preferred` is.
/// `workers` must not be empty.
pub(super) fn place(
    previous: &[SlotAssignment],
    workers: &[WorkerInfo],
    preferred: u64,
    vnode_count: u32,
) -> (Placement, Vec<SlotAssignment>) {
    let owner = previous.first().map(|assignment| &assignment.worker);
    let mut slots: Vec<_> =
        workers.iter().flat_map(|w| (0..w.parallelism.max(1)).map(move |i| (w, i))).collect();
    let rank = |w: &WorkerInfo| (Some(&w.name) != owner, w.id != preferred, w.name.clone());
    // With more slots than vnodes, each worker gives up its last ones.
    slots.sort_by_cached_key(|(worker, index)| (*index, rank(worker)));
    slots.truncate(vnode_count as usize);
    slots.sort_by_cached_key(|(worker, index)| (rank(worker), *index));

    let is_of = |assignment: &SlotAssignment, (worker, index): &(&WorkerInfo, u32)| {
        assignment.worker == worker.name && assignment.index == *index
    };
    let before: Vec<_> = slots
        .iter()
        .map(|slot| previous.iter().find(|assignment| is_of(assignment, slot)))
        .collect();
    let shares = share(&before, vnode_count as usize);

    let mut placement = Placement::default();
    let mut assignments = Vec::new();
    for ((worker, index), vnodes) in slots.iter().zip(shares) {
        let address = worker.address.clone();
        placement.slots.push(Slot { worker: worker.id, address, vnodes: vnodes.clone() });
        assignments.push(SlotAssignment {
            worker: worker.name.clone(),
            index: *index,
            vnodes,
            vacant: false,
        });
    }
    let absent =
        previous.iter().filter(|assignment| !slots.iter().any(|slot| is_of(assignment, slot)));
    assignments.extend(
        absent
            .take(KEPT_VACANT_ASSIGNMENTS)
            .map(|assignment| SlotAssignment { vacant: true, ..assignment.clone() }),
    );
    (placement, assignments)
}

/// Each slot's vnodes, given the assignment that it had before, if any.
fn share(before: &[Option<&SlotAssignment>], vnode_count: usize) -> Vec<Vec<u32>> {
    let slots = before.len();
    let mut holder = vec![None; vnode_count];
    let mut held = vec![0; slots];
    for (slot, assignment) in before.iter().enumerate() {
        for vnode in assignment
            .iter()
            .filter(|assignment| !assignment.vacant)
            .flat_map(|assignment| &assignment.vnodes)
        {
            holder[*vnode as usize] = Some(slot);
            held[slot] += 1;
        }
    }
    // The vnodes that do not divide evenly go to the slots that have most already.
    let mut quota = vec![vnode_count / slots; slots];
    let mut by_holding: Vec<_> = (0..slots).collect();
    by_holding.sort_by_key(|slot| Reverse(held[*slot]));
    for slot in &by_holding[..vnode_count % slots] {
        quota[*slot] += 1;
    }

    // False once the slot is full.
    let mut offer = |vnode: usize, slot: usize| {
        if held[slot] < quota[slot] && holder[vnode].is_none_or(|by| held[by] > quota[by]) {
            if let Some(giver) = holder[vnode].replace(slot) {
                held[giver] -= 1;
            }
            held[slot] += 1;
        }
        held[slot] < quota[slot]
    };
    for (slot, assignment) in before.iter().enumerate() {
        for vnode in assignment.iter().flat_map(|assignment| &assignment.vnodes) {
            offer(*vnode as usize, slot);
        }
    }
    // A vnode that one slot was refused is refused to every slot, so one pass is enough.
    let mut vnodes = 0..vnode_count;
    let mut next = vnodes.next();
    for slot in 0..slots {
        while next.is_some_and(|vnode| offer(vnode, slot)) {
            next = vnodes.next();
        }
    }

    let mut shares = vec![Vec::new(); slots];
    for (vnode, slot) in (0..).zip(holder) {
        shares[slot.expect("the quotas add up to every vnode")].push(vnode);
    }
    shares
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    fn worker(id: u64, parallelism: u32) -> WorkerInfo {
        WorkerInfo { id, name: format!("w{id}"), address: String::new(), parallelism }
    }

    fn holders(assignments: &[SlotAssignment]) -> BTreeMap<u32, (&str, u32)> {
        let present = assignments.iter().filter(|assignment| !assignment.vacant);
        present.flat_map(|s| s.vnodes.iter().map(|v| (*v, (s.worker.as_str(), s.index)))).collect()
    }

    #[test]
    fn shares_are_even_and_only_what_must_move_moves() {
        let mut random = StdRng::seed_from_u64(7);
        for vnodes in [1, 5, 64, 256] {
            let mut assignments: Vec<SlotAssignment> = Vec::new();
            for _ in 0..200 {
                let mask = random.random_range(1..32);
                let ids = (0..5).filter(|id| mask >> id & 1 == 1);
                let workers: Vec<_> = ids.map(|id| worker(id, 1 + id as u32 % 3)).collect();
                let (placement, next) = place(&assignments, &workers, 0, vnodes);
                let sizes: Vec<_> = placement.slots.iter().map(|slot| slot.vnodes.len()).collect();
                assert_eq!(sizes.iter().sum::<usize>(), vnodes as usize);
                assert!(sizes.iter().max().unwrap() - sizes.iter().min().unwrap() <= 1);

                let (before, after) = (holders(&assignments), holders(&next));
                assert_eq!(after.len(), vnodes as usize);
                let moved = after
                    .iter()
                    .filter(|(v, assignment)| before.get(v) != Some(assignment))
                    .count();
                let growth =
                    next.iter().filter(|assignment| !assignment.vacant).map(|assignment| {
                        let had = before
                            .values()
                            .filter(|old| **old == (&assignment.worker, assignment.index));
                        assignment.vnodes.len().saturating_sub(had.count())
                    });
                assert_eq!(moved, growth.sum::<usize>(), "a slot both gave and took");
                if let Some(owner) = assignments.first()
                    && workers.iter().any(|worker| worker.name == owner.worker)
                {
                    assert_eq!(next[0].worker, owner.worker);
                }
                assignments = next;
            }
        }
    }

    #[test]
    fn a_limited_pipeline_fills_the_least_loaded_workers_and_moves_only_to_a_better_one() {
        let all = [worker(1, 4), worker(2, 4), worker(3, 2)];
        let chosen = |previous: &[SlotAssignment], load: &[(&'static str, u32)], limit| {
            let chosen = choose(previous, &all, &load.iter().copied().collect(), 0, limit);
            chosen.iter().map(|worker| (worker.id, worker.parallelism)).collect::<Vec<_>>()
        };
        assert_eq!(chosen(&[], &[], 6), [(1, 4), (2, 2)]);
        assert_eq!(chosen(&[], &[("w1", 4), ("w2", 3), ("w3", 1)], 3), [(3, 2), (2, 1)]);
        assert_eq!(chosen(&[], &[], 99), [(1, 4), (2, 4), (3, 2)]);
        let (_, on_second) = place(&[], &all[1..2], 0, 16);
        assert_eq!(chosen(&on_second, &[], 1), [(2, 1)]);
        assert_eq!(chosen(&on_second, &[("w2", 1), ("w3", 1)], 1), [(1, 1)]);
    }

    #[test]
    fn a_worker_that_comes_back_gets_its_vnodes_back() {
        let all = [worker(1, 2), worker(2, 1), worker(3, 1)];
        let (_, first) = place(&[], &all, 1, 256);
        let (_, without) = place(&first, &[all[0].clone(), all[2].clone()], 1, 256);
        let (_, back) = place(&without, &all, 1, 256);
        assert_eq!(back, first);
    }
}
