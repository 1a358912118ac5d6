//! Plans and progress as the difference from a version that the receiver holds, so that a message is
//! as large as the change and not as the pipeline. `deltas.proto` and `views.proto` have the format.

use std::{collections::HashMap, hash::Hash, ops::Range};

use noetl_core::{Error, Result};
use noetl_pb::{CatalogChange, Pipeline, PlanDelta, Progress, ProgressDelta, Run, Splice, Step};

/// The delta that turns a plan with the steps `old` into `new`.
pub fn of_plan(old: &[Step], new: &Pipeline) -> PlanDelta {
    let (splices, steps) = diff(old, &new.steps, |step| &step.name);
    let (name, preparation) = (new.name.clone(), new.preparation.clone());
    let pipeline = Pipeline { name, steps, preparation, connector: new.connector.clone(), ..*new };
    PlanDelta { pipeline: Some(pipeline), steps: splices }
}

/// A delta that needs no earlier plan.
pub fn whole_plan(plan: Pipeline) -> PlanDelta {
    let steps = vec![Splice { added: plan.steps.len() as u32, ..Splice::default() }];
    PlanDelta { pipeline: Some(plan), steps }
}

/// Applies a delta, and copies the steps that it keeps.
pub fn to_plan(old: &[Step], delta: PlanDelta) -> Result<Pipeline> {
    build_plan(delta, old.len(), |index| old[index].clone())
}

/// Applies a delta, and moves the steps that it keeps.
pub fn into_plan(mut old: Vec<Step>, delta: PlanDelta) -> Result<Pipeline> {
    build_plan(delta, old.len(), |index| std::mem::take(&mut old[index]))
}

fn build_plan(
    delta: PlanDelta,
    old_len: usize,
    old: impl FnMut(usize) -> Step,
) -> Result<Pipeline> {
    let plan = delta.pipeline.ok_or_else(misfit)?;
    Ok(Pipeline { steps: patch(&delta.steps, plan.steps, old_len, old)?, ..plan })
}

/// The steps of `old` that a delta keeps.
pub fn kept_steps<'a>(old: &'a [Step], delta: &PlanDelta) -> impl Iterator<Item = &'a Step> {
    delta.steps.iter().filter_map(|splice| old.get(kept(splice))).flatten()
}

/// Replaces a change's whole plans by their deltas from the `stored` ones, which it was made from.
pub fn compress(change: &mut CatalogChange, stored: &[Pipeline]) {
    for plan in change.plans.iter_mut().flat_map(|plans| plans.put.drain(..)) {
        change.plan_deltas.push(match stored.iter().find(|old| old.id == plan.id) {
            Some(old) => of_plan(&old.steps, &plan),
            None => whole_plan(plan),
        });
    }
}

/// The delta that turns `old` into `new`.
pub fn of_progress(old: &Progress, new: &Progress) -> ProgressDelta {
    let (runs, added) = diff(runs_of(old), runs_of(new), |run| (run.lease, run.sequence));
    let mut progress = new.clone();
    progress.tree.get_or_insert_default().runs = added;
    progress.rows.retain(|node, rows| old.rows.get(node) != Some(rows));
    let same_placement = old.placement == new.placement;
    progress.placement.take_if(|_| same_placement);
    let dropped_rows =
        old.rows.keys().filter(|node| !new.rows.contains_key(node)).copied().collect();
    ProgressDelta { progress: Some(progress), runs, dropped_rows, same_placement }
}

/// Applies a delta.
pub fn into_progress(mut old: Progress, delta: ProgressDelta) -> Result<Progress> {
    let mut progress = delta.progress.ok_or_else(misfit)?;
    let (mut old_runs, tree) =
        (old.tree.unwrap_or_default().runs, progress.tree.get_or_insert_default());
    let (added, old_len) = (std::mem::take(&mut tree.runs), old_runs.len());
    tree.runs = patch(&delta.runs, added, old_len, |index| std::mem::take(&mut old_runs[index]))?;
    delta.dropped_rows.iter().for_each(|node| _ = old.rows.remove(node));
    old.rows.extend(progress.rows);
    let placement = if delta.same_placement { old.placement } else { progress.placement };
    Ok(Progress { rows: old.rows, placement, ..progress })
}

fn runs_of(progress: &Progress) -> &[Run] {
    progress.tree.as_ref().map_or(&[], |tree| &tree.runs)
}

fn kept(splice: &Splice) -> Range<usize> {
    splice.from as usize..splice.from as usize + splice.kept as usize
}

fn misfit() -> Error {
    Error::invalid("a delta does not fit the version that it is applied to")
}

/// How `new` is spliced together, and the items of it that `old` does not have. No two items of a
/// list have the same `key`.
fn diff<'a, T: Clone + PartialEq, K: Eq + Hash>(
    old: &'a [T],
    new: &'a [T],
    key: impl Fn(&'a T) -> K,
) -> (Vec<Splice>, Vec<T>) {
    let (mut splices, mut added) = (Vec::new(), Vec::new());
    let (mut splice, mut next, mut by_key) = (Splice::default(), 0, None);
    for item in new {
        // Most items follow the one that they followed before, and need no search.
        let found = Some(next).filter(|next| old.get(*next) == Some(item)).or_else(|| {
            let index = || old.iter().map(&key).zip(0..).collect::<HashMap<K, usize>>();
            by_key.get_or_insert_with(index).get(&key(item)).copied().filter(|at| old[*at] == *item)
        });
        let Some(index) = found else {
            splice.added += 1;
            added.push(item.clone());
            continue;
        };
        if splice.added > 0 || index != next {
            let following = Splice { from: index as u32, ..Splice::default() };
            splices.push(std::mem::replace(&mut splice, following));
        }
        (splice.kept, next) = (splice.kept + 1, index + 1);
    }
    splices.push(splice);
    (splices, added)
}

fn patch<T>(
    splices: &[Splice],
    added: Vec<T>,
    old_len: usize,
    mut old: impl FnMut(usize) -> T,
) -> Result<Vec<T>> {
    let total =
        |count: fn(&Splice) -> u32| splices.iter().map(|s| count(s) as usize).sum::<usize>();
    let (all_kept, all_added) = (total(|splice| splice.kept), total(|splice| splice.added));
    let is_outside = |splice: &Splice| kept(splice).end > old_len;
    if all_kept > old_len || all_added != added.len() || splices.iter().any(is_outside) {
        return Err(misfit());
    }
    let (mut items, mut added) = (Vec::with_capacity(all_kept + all_added), added.into_iter());
    for splice in splices {
        items.extend(kept(splice).map(&mut old));
        items.extend(added.by_ref().take(splice.added as usize));
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use noetl_pb::{Placement, Tree};

    use super::*;

    /// A step for each letter. A capital is the same step, edited.
    fn plan(letters: &str) -> Pipeline {
        let step = |letter: char| Step {
            name: letter.to_lowercase().collect(),
            query: letter.into(),
            ..Step::default()
        };
        Pipeline { id: 1, steps: letters.chars().map(step).collect(), ..Pipeline::default() }
    }

    #[test]
    fn a_plan_delta_holds_only_the_steps_that_changed() {
        let versions = ["", "abc", "abcd", "xabc", "aBc", "ac", "cab", "cXbya", "d", "bcd"];
        for (old, new) in versions.iter().flat_map(|old| versions.map(|new| (old, new))) {
            let delta = of_plan(&plan(old).steps, &plan(new));
            let changed: String = new.chars().filter(|letter| !old.contains(*letter)).collect();
            assert_eq!(delta.pipeline, Some(plan(&changed)), "{old} to {new}");
            assert_eq!(into_plan(plan(old).steps, delta), Ok(plan(new)), "{old} to {new}");
        }
    }

    #[test]
    fn a_delta_is_refused_by_a_plan_that_lacks_its_steps() {
        let delta = of_plan(&plan("abc").steps, &plan("cd"));
        assert_eq!(to_plan(&plan("ab").steps, delta), Err(misfit()));
    }

    #[test]
    fn a_progress_delta_holds_only_new_runs_and_changed_counts() {
        let progress = |runs: &[u64], rows: &[(u64, u64)], generation: Option<u64>| Progress {
            tree: Some(Tree {
                runs: runs.iter().map(|&sequence| Run { sequence, ..Run::default() }).collect(),
            }),
            rows: rows.iter().copied().collect(),
            placement: generation.map(|generation| Placement { generation, slots: Vec::new() }),
            ..Progress::default()
        };
        let old = progress(&[4, 3, 2, 1], &[(1, 5), (2, 5), (3, 5)], Some(7));
        for (generation, sent) in [(Some(7), None), (Some(8), Some(8)), (None, None)] {
            let new = progress(&[6, 4, 5, 1], &[(1, 5), (2, 6), (4, 1)], generation);
            let delta = of_progress(&old, &new);
            assert_eq!(delta.progress, Some(progress(&[6, 5], &[(2, 6), (4, 1)], sent)));
            assert_eq!(into_progress(old.clone(), delta), Ok(new));
        }
    }
}
