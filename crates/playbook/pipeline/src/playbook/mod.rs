//! A playbook's pipeline, planned against the one that its last execution left.

mod capture;
mod columns;
mod credentials;
mod external;
mod fingerprint;
mod rebuild;
mod sink;
mod source;
mod stream;
mod table;
mod view;

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
};

use noetl_connect::{Discovered, Replay};
use noetl_core::{Error, Result};
use noetl_pb::{Pipeline, Step, StepKind, node::Op};
use noetl_plan::Builder;
use noetl_playbook::{self as yaml, Diagnostics, OnError, Playbook, Storage};

pub use self::{
    columns::{needs_discovery, sticky_columns},
    credentials::carry_over_credentials,
    external::Surroundings,
    rebuild::refuse_loss,
    sink::{db_mirror_name, describe_sinks, sink_mode},
};

/// The execution that a plan is for.
#[derive(Clone, Default)]
pub struct Run {
    pub execution: u64,
    pub base_dir: PathBuf,
    pub follow: bool,
}

pub struct Inputs<'a> {
    pub playbook: &'a Playbook,
    pub run: &'a Run,
    /// By source. One that [`needs_discovery`] and is missing is left out, with what reads it.
    pub discovered: &'a HashMap<String, Discovered>,
    pub previous: Option<&'a Pipeline>,
    /// The live plan, if this one is to be prepared beside it, even where nothing of it is kept.
    pub replaced: Option<&'a Pipeline>,
    /// The nodes of `previous` that store at least one row.
    pub occupied: &'a HashSet<u64>,
    /// Plan a replay of this pipeline's recorded reads, with no sinks.
    pub replay_of: Option<&'a Pipeline>,
    /// With none, the steps that read outside the playbook are left out.
    pub surroundings: Option<Surroundings<'a>>,
    /// Reserved from meta, for the ids of new nodes.
    pub block: u64,
}

#[derive(Default)]
pub struct Compiled {
    pub steps: Vec<Step>,
    /// The sources that were left out only because their columns are unknown.
    pub undiscovered: Vec<String>,
    pub notices: Vec<String>,
    /// The steps that start from nothing.
    pub rebuilt: HashSet<String>,
}

/// Mistakes in the playbook go to `diagnostics`, all of them; an error is a rebuild that is refused.
pub fn compile(inputs: &Inputs<'_>, diagnostics: &mut Diagnostics) -> Result<Compiled> {
    let mut builder = crate::builder(inputs.block);
    let mut planner = Planner {
        inputs,
        rebuilt: rebuild::steps_to_rebuild(inputs),
        external: external::resolve(inputs, diagnostics),
        compiled: Compiled::default(),
    };
    for step in &inputs.playbook.steps {
        if let Err((key, error)) = planner.add(step, &mut builder) {
            builder.take_nodes();
            let message = format!("step `{}`: {}", step.name, error.message());
            diagnostics.error(step.line_of(key), message);
        }
    }
    crate::check_size(&mut builder, inputs.block)?;
    if diagnostics.is_empty() {
        let taps = rebuild::surviving_taps(inputs, &planner.compiled.steps);
        planner.compiled.steps.extend(taps);
        refuse_loss(inputs.previous, inputs.occupied, &planner.compiled.steps)?;
    }
    fingerprint::apply_on_error(inputs.playbook, &mut planner.compiled.steps);
    count_source_rows(&mut planner.compiled.steps);
    planner.compiled.notices.extend(inputs.playbook.unused_source_warnings());
    sink::describe_all(inputs.playbook, &mut planner.compiled.steps, |_| true);
    Ok(Compiled { rebuilt: planner.rebuilt, ..planner.compiled })
}

struct Planner<'a> {
    inputs: &'a Inputs<'a>,
    /// The steps that start from nothing.
    rebuilt: HashSet<String>,
    external: HashMap<String, external::External<'a>>,
    compiled: Compiled,
}

impl<'a> Planner<'a> {
    /// An error comes with the key of the step that it is about.
    fn add(
        &mut self,
        step: &yaml::Step,
        builder: &mut Builder,
    ) -> Result<(), (&'static str, Error)> {
        let key = match &step.kind {
            yaml::StepKind::View(view) => {
                view::check_names(self.inputs.playbook, view).map_err(|error| ("query", error))?;
                "query"
            }
            yaml::StepKind::Sink(_) if self.inputs.replay_of.is_some() => return Ok(()),
            _ => "step",
        };
        if !step.upstream().iter().all(|upstream| self.planned(upstream).is_ok()) {
            return Ok(());
        }
        if step.upstream().iter().any(|upstream| self.rebuilt.contains(upstream)) {
            self.rebuilt.insert(step.name.clone());
        }
        self.plan(step, builder).map_err(|error| (key, error))
    }

    fn plan(&mut self, step: &yaml::Step, builder: &mut Builder) -> Result<()> {
        builder.set_step(&step.name, step.on_error == OnError::Continue);
        let kept =
            self.kept(&step.name).filter(|_| !rebuild::is_refreshed(self.inputs.playbook, step));
        let (kind, planned) = match (&step.kind, kept) {
            (yaml::StepKind::Source(source), _) => match self.source(step, source, builder)? {
                Some(planned) => (StepKind::Source, planned),
                None => {
                    self.compiled.undiscovered.push(step.name.clone());
                    return Ok(());
                }
            },
            (_, Some(kept)) => (kept.kind(), kept.clone()),
            (yaml::StepKind::Table(table), _) => {
                (StepKind::Table, self.table(step, table, builder)?)
            }
            (yaml::StepKind::View(view), _) => (StepKind::View, self.view(step, view, builder)?),
            (yaml::StepKind::Sink(sink), _) => (StepKind::Sink, self.sink(step, sink, builder)?),
        };
        let mut planned = Step {
            name: step.name.clone(),
            kind: kind.into(),
            fingerprint: fingerprint::fingerprint(self.inputs.playbook, step),
            upstream: step.upstream().to_vec(),
            ..planned
        };
        self.attach_to_shared_read(&mut planned);
        planned.nodes.extend(builder.take_nodes());
        self.compiled.notices.extend(sink::notice(step, &planned));
        self.compiled.notices.extend(table::notice(self.inputs.playbook, step));
        self.compiled.steps.push(planned);
        if self.inputs.replay_of.is_some()
            && step.source().is_some_and(|s| {
                s.incremental.is_some() && s.tool.capabilities().replay == Replay::Recorded
            })
        {
            self.compiled.notices.push(format!(
                "source `{}` is incremental, so the replay has only the rows that the last \
                 execution read, and none from earlier ones",
                step.name
            ));
        }

        let in_db =
            matches!(&step.kind, yaml::StepKind::Table(table) if table.storage == Storage::Db);
        if in_db && self.inputs.replay_of.is_none() {
            let mirror = self.db_mirror(step, builder)?;
            if self.rebuilt.contains(&step.name) {
                self.rebuilt.insert(mirror.name.clone());
            }
            self.compiled.steps.push(mirror);
        }
        Ok(())
    }

    fn planned(&self, name: &str) -> Result<&Step> {
        let found = self.compiled.steps.iter().find(|step| step.name == name);
        let found = found.or_else(|| self.external.get(name).map(|external| &external.step));
        found.ok_or_else(|| Error::internal(format!("step `{name}` is not planned yet")))
    }

    /// The step as the last execution left it, unless it is rebuilt.
    fn kept(&self, name: &str) -> Option<&'a Step> {
        self.inputs.previous?.step(name).filter(|_| !self.rebuilt.contains(name))
    }
}

/// A source emits chunks, so its rows are counted where they are first parsed.
fn count_source_rows(steps: &mut [Step]) {
    let mut first_decodes: HashMap<(u64, String), u64> = HashMap::new();
    for node in steps.iter().flat_map(|step| &step.nodes) {
        if let Some(Op::Decode(decode)) = &node.op {
            first_decodes.entry((decode.source_node, node.step.clone())).or_insert(node.id);
        }
    }
    for step in steps.iter_mut().filter(|step| step.kind() == StepKind::Source) {
        let read = step.stream.as_ref().map(|stream| (stream.node, step.name.clone()));
        let decode = read.and_then(|read| first_decodes.get(&read));
        step.rows_out_nodes = decode.copied().into_iter().collect();
        if step.upstream.is_empty() {
            step.rows_in_nodes = step.rows_out_nodes.clone();
        }
    }
}
