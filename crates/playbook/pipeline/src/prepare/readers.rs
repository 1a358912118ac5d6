//! Carries sinks and taps through a switch, so that their readers get only the difference.

use std::collections::HashSet;

use noetl_catalog::tap::{feeds, follows, is_frozen};
use noetl_core::{Error, Result};
use noetl_pb::{
    Column, Difference, Expr, Indices, Input, Layout, Literal, Log, Node, Pipeline, Project,
    Relation, SinkFeed, Step, StepKind, Stream, Switch, expr::Kind, node::Op,
};
use noetl_plan::{Builder, route};

use super::{Planner, recompute};
use crate::{
    db_mirror_name,
    tap::{self, shown_shape},
};

/// The Log node of a sink or a tap, which is its last.
fn log_of(step: &Step) -> Option<&Node> {
    let is_reader = matches!(step.kind(), StepKind::Sink | StepKind::Tap);
    step.nodes.last().filter(|node| is_reader && matches!(node.op, Some(Op::Log(_))))
}

/// Stores the rows of `new` less those of `old`, which have the same columns.
pub(super) fn difference(
    old: Option<&Stream>,
    new: Option<&Stream>,
    builder: &mut Builder,
) -> Relation {
    let columns = new.or(old).map(|rows| rows.columns.clone()).unwrap_or_default();
    let key: Vec<u32> = (0..columns.len() as u32).collect();
    let inputs = old.into_iter().chain(new).map(|rows| route(rows, &key)).collect();
    let single = key.is_empty();
    let layout = Some(Layout { columns, distribution: key.clone(), key, multiset: true });
    let op = Op::Difference(Difference { layout: layout.clone(), subtracts_first: old.is_some() });
    Relation { node: builder.add(op, inputs, Vec::new(), single), layout, ..Relation::default() }
}

impl<'a> Planner<'a> {
    /// The nodes of a rebuilt step's candidate. If it is a sink with a log, it takes over the log of
    /// the live sink with its target, and its candidate has a Difference in that one's place.
    pub(super) fn stand_in_for_log(&mut self, step: &mut Step, all: &[Step]) -> Result<Vec<Node>> {
        let (Some(log), Some(feed)) = (log_of(step), &step.sink) else {
            return Ok(step.nodes.clone());
        };
        let input = log.inputs.first().ok_or_else(|| Error::internal("a log has no input"))?;
        let (columns, single) = (feed.columns.clone(), log.single);
        let new = Stream { node: input.node, columns, single, ..Stream::default() };
        self.builder.set_step(&step.name, true);

        let previous = self.previous_sink(step, all);
        let old = previous.and_then(|sink| Some((sink, self.logged_rows(sink)?)));
        let was_sink = |live: &Step| live.name == step.name && log_of(live).is_some();
        if old.is_none() && self.live.steps.iter().any(was_sink) {
            self.notices.push(format!(
                "sink `{}` starts again from all its rows, and leaves those that it wrote before",
                step.name
            ));
        }
        let mut feed = feed.clone();
        let mut switch = Switch::default();
        let mut subtracted = None;
        if let Some((sink, (before, old))) = &old {
            self.take_over(&mut feed, before);
            // The copy that `storage: db` keeps is no history: it must equal its table.
            let is_mirror = step.upstream.iter().any(|table| db_mirror_name(table) == step.name);
            switch.keeps_lost_rows = !is_mirror && self.loses_history(sink, all);
            if before.shape() == feed.shape() {
                subtracted = Some(old);
            } else {
                switch.before = Some(before.shape());
                switch.removed = Some(difference(Some(old), None, &mut self.builder));
            }
        }
        switch.difference = Some(difference(subtracted, Some(&new), &mut self.builder));
        feed.switches.push(switch);

        let mut nodes = step.nodes.clone();
        nodes.pop();
        nodes.extend(self.builder.take_nodes());
        step.nodes.last_mut().into_iter().for_each(|log| log.id = feed.node);
        step.sink = Some(feed);
        Ok(nodes)
    }

    /// Marks a rebuilt sink that would rewrite a target which has history.
    pub(super) fn note_replaced_history(&self, step: &mut Step, all: &[Step]) {
        let Some(feed) = step.sink.as_mut().filter(|feed| feed.snapshot.is_some()) else { return };
        feed.replaces_history = self.live.steps.iter().any(|live| {
            let same_target = |old: &&SinkFeed| old.snapshot.is_some() && old.target == feed.target;
            let Some(old) = live.sink.as_ref().filter(same_target) else { return false };
            let has_written =
                self.progress.logs.get(&old.node).is_some_and(|log| log.read_epoch > 0);
            self.loses_history(live, all) || old.replaces_history && !has_written
        });
    }

    /// Adds a candidate for each tap on a rebuilt relation that has none yet. A tap whose reader
    /// could not take the new rows is left out, and so ends at the switch. If that reader is a sink
    /// made over SQL, which `pipelines` tell, the tap is frozen instead.
    pub fn add_taps(&mut self, pipelines: &[Pipeline]) -> Result<()> {
        let taps = self.live.steps.iter().filter(|step| step.kind() == StepKind::Tap);
        for tap in taps.filter(|tap| !is_frozen(tap)) {
            let planned = |name: &String| self.preparation.steps.iter().find(|s| s.name == *name);
            let Some(name) = tap.upstream.first() else { continue };
            let (Some(new), Some(old)) = (planned(name), self.live.step(name)) else { continue };
            let node = |step: &Step| step.relation.as_ref().map(|relation| relation.node);
            if planned(&tap.name).is_none()
                && node(new) != node(old)
                && let (Some(relation), Some(new), Some(old)) =
                    (node(new), &new.stream, &old.stream)
            {
                let (new, is_sinks) =
                    (Stream { node: relation, ..new.clone() }, feeds_sql_sink(tap, pipelines));
                let is_same = shown_shape(old) == shown_shape(&new);
                let goes_on = (is_same || !is_sinks) && self.add_tap(tap, old, &new).is_some();
                self.builder.take_nodes();
                if is_sinks && !goes_on {
                    self.preparation.steps.push(frozen(tap));
                }
            }
        }
        crate::check_size(&mut self.builder, self.block)
    }

    fn add_tap(&mut self, tap: &Step, old: &Stream, new: &Stream) -> Option<()> {
        self.builder.set_step(&tap.name, true);
        let mut feed = SinkFeed { switches: Vec::new(), ..tap.sink.clone()? };
        // A subscriber sees no hidden column, so those may change.
        let is_followed = tap::subscription(tap).is_none();
        let shown = |column: &Column| is_followed || !column.hidden;
        if is_followed {
            // The reader was planned with what the relation promised when the tap was made.
            let is_first = matches!(tap.nodes.first()?.op, Some(Op::Backfill(_)));
            feed.key = if is_first { old.key.clone() } else { feed.key };
            if is_first && old.append_only || !is_unique(new, &feed.columns, feed.key.as_ref()) {
                return None;
            }
        }
        let new = pick(new, &feed.columns, shown, &mut self.builder)?;
        let mut nodes = self.builder.take_nodes();
        let (before, logged) = self.logged_rows(tap)?;
        let old = pick(&logged, &feed.columns, shown, &mut self.builder)?;
        self.take_over(&mut feed, before);
        let difference = Some(difference(Some(&old), Some(&new), &mut self.builder));
        feed.switches.push(Switch { difference, ..Switch::default() });

        let candidate = [nodes.clone(), self.builder.take_nodes()].concat();
        self.add_candidate(tap, candidate);
        nodes.push(Node {
            id: feed.node,
            step: tap.name.clone(),
            inputs: vec![Input::local(new.node)],
            single: new.single,
            op: Some(Op::Log(Log {})),
            ..Node::default()
        });
        self.preparation.steps.push(Step { nodes, sink: Some(feed), ..tap.clone() });
        Some(())
    }

    fn take_over(&self, feed: &mut SinkFeed, before: &SinkFeed) {
        let unread = before.switches.iter().filter(|s| !self.progress.has_read(before.node, s));
        (feed.node, feed.switches) = (before.node, unread.cloned().collect());
    }

    /// A live reader's feed, and a stream of all the rows that its log has been given.
    fn logged_rows<'s>(&mut self, reader: &'s Step) -> Option<(&'s SinkFeed, Stream)> {
        let (feed, input) = (reader.sink.as_ref()?, log_of(reader)?.inputs.first()?);
        let rows = recompute::rows_of(self.live, input.node, &mut self.builder)?;
        Some((feed, Stream { columns: feed.columns.clone(), ..rows }))
    }

    /// The live sink with the same target: of the same name, or else one that is being removed.
    fn previous_sink(&self, sink: &Step, all: &[Step]) -> Option<&'a Step> {
        let feed = sink.sink.as_ref()?;
        let taken = self.preparation.steps.iter().filter_map(|step| Some(step.sink.as_ref()?.node));
        let taken: HashSet<u64> = taken.collect();
        let is_free = |own: &SinkFeed| own.target == feed.target && !taken.contains(&own.node);
        let matching = || {
            let sinks = self.live.steps.iter().filter(|step| log_of(step).is_some());
            sinks.filter(|step| step.sink.as_ref().is_some_and(is_free))
        };
        let is_removed =
            |live: &&Step| self.live.is_playbook && all.iter().all(|s| s.name != live.name);
        matching().find(|live| live.name == sink.name).or_else(|| matching().find(is_removed))
    }

    /// Whether a live sink's rows come from a step that holds history, and that starts again.
    fn loses_history(&self, sink: &Step, all: &[Step]) -> bool {
        let kept: HashSet<u64> = all.iter().flat_map(|step| &step.nodes).map(|n| n.id).collect();
        let mut above = HashSet::from([&sink.name]);
        self.live.is_playbook
            && self.live.steps.iter().rev().any(|step| {
                let is_above = above.contains(&step.name);
                above.extend(step.upstream.iter().filter(|_| is_above));
                is_above && step.irreplaceable && step.nodes.iter().any(|n| !kept.contains(&n.id))
            })
    }
}

fn feeds_sql_sink(tap: &Step, pipelines: &[Pipeline]) -> bool {
    let connectors = pipelines.iter().filter(|pipeline| pipeline.connector.is_some());
    let sinks = connectors.flat_map(|own| &own.steps).filter(|step| step.kind() == StepKind::Sink);
    sinks.flat_map(follows).any(|follow| feeds(tap, follow))
}

/// The tap with only its log, which its reader can still finish.
fn frozen(tap: &Step) -> Step {
    let log = log_of(tap).map(|log| Node { inputs: Vec::new(), single: true, ..log.clone() });
    Step { nodes: log.into_iter().collect(), ..tap.clone() }
}

/// Whether no two rows of a stream are equal in these of `columns`.
fn is_unique(rows: &Stream, columns: &[Column], key: Option<&Indices>) -> bool {
    let Some(key) = key else { return true };
    let is_in_key = |own: &u32| {
        key.columns.iter().any(|index| columns[*index as usize] == rows.columns[*own as usize])
    };
    rows.key.as_ref().is_some_and(|own| own.columns.iter().all(is_in_key))
}

/// These columns of a stream, with NULL in those that are not `shown`. `None` if it lacks one.
fn pick(
    rows: &Stream,
    columns: &[Column],
    shown: impl Fn(&Column) -> bool,
    builder: &mut Builder,
) -> Option<Stream> {
    let expr = |(index, column): (usize, &Column)| {
        // Hidden columns may share a name.
        let earlier = columns[..index].iter().filter(|other| *other == column).count();
        let mut same = (0..).zip(&rows.columns).filter(|(_, own)| *own == column);
        let kind = match shown(column) {
            true => Kind::Column(same.nth(earlier)?.0),
            false => Kind::Literal(Literal::default()),
        };
        Some(Expr { r#type: column.r#type.clone(), kind: Some(kind) })
    };
    let exprs = columns.iter().enumerate().map(expr).collect::<Option<_>>()?;
    let (input, single) = (vec![Input::local(rows.node)], rows.single);
    let node = builder.add(Op::Project(Project { exprs }), input, columns.to_vec(), single);
    Some(Stream { node, columns: columns.to_vec(), single, ..Stream::default() })
}
