//! Lets a step keep its state when its `auth` changes and still leads to the same server.
//!
//! Fingerprints cover `auth`, since another server would have neither a source's offsets nor a
//! sink's rows. So the stored plan is made to look as if it had been planned with the new one.

use noetl_connect::{Environment, Tool};
use noetl_pb::Pipeline;
use noetl_playbook::{Playbook, SinkStep, SourceStep, StepKind};

use super::{
    fingerprint::{CREDENTIAL_KEY, fingerprint, is_edited},
    sink::target_of,
};

/// `last` is the playbook that made the `stored` plan.
pub fn carry_over_credentials(
    playbook: &Playbook,
    last: &Playbook,
    stored: &mut Pipeline,
    environment: impl Fn(&Playbook, &str) -> Environment,
) {
    for step in &playbook.steps {
        let Some(old) = last.step(&step.name) else { continue };
        let (now, then) = (environment(playbook, &step.name), environment(last, &step.name));
        let (kind, servers) = match (&step.kind, &old.kind) {
            (StepKind::Source(new), StepKind::Source(old))
                if has_other_auth(&new.tool, &old.tool) =>
            {
                let source = SourceStep { tool: old.tool.clone(), ..(**new).clone() };
                (
                    StepKind::Source(Box::new(source)),
                    (new.tool.server(&now), old.tool.server(&then)),
                )
            }
            (StepKind::Sink(new), StepKind::Sink(old)) if has_other_auth(&new.tool, &old.tool) => {
                let sink = SinkStep { tool: old.tool.clone(), ..(**new).clone() };
                (StepKind::Sink(Box::new(sink)), (new.tool.server(&now), old.tool.server(&then)))
            }
            _ => continue,
        };
        if !matches!(servers, (Ok(new), Ok(old)) if new == old) {
            continue;
        }
        let mut with_old_auth = step.clone();
        with_old_auth.kind = kind;
        let is_kept = !is_edited(playbook, &with_old_auth, Some(stored));
        let Some(planned) = stored.steps.iter_mut().find(|own| own.name == step.name) else {
            continue;
        };
        if is_kept {
            planned.fingerprint = fingerprint(playbook, step);
        }
        if let (StepKind::Sink(new), StepKind::Sink(old)) = (&step.kind, &with_old_auth.kind)
            && let Some(feed) = &mut planned.sink
            && feed.target == target_of(old, &playbook.workload)
        {
            feed.target = target_of(new, &playbook.workload);
        }
    }
}

/// Whether they differ in `auth`, and otherwise only in what may be retuned.
fn has_other_auth<C: ?Sized>(new: &Tool<C>, old: &Tool<C>) -> bool {
    let (one, other) = (&new.spec().options, &old.spec().options);
    let differs = |key: &str| one.get(key) != other.get(key);
    let mut keys = one.keys().chain(other.keys()).map(String::as_str);
    new.spec().kind == old.spec().kind
        && differs(CREDENTIAL_KEY)
        && keys.all(|key| !differs(key) || new.retune_keys().contains(&key))
}
