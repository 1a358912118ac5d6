//! The bounded history behind `noetl.event`, `noetl.command` and `noetl.errors`.

use std::collections::BTreeMap;

use noetl_pb::{Command, Event, Execution, Pipeline, Placement, RowError, StepKind};
use serde_json::{Value, json};

use super::{History, Mirrored};

const KEPT_EVENTS: usize = 10_000;
const KEPT_COMMANDS: usize = 5_000;
const KEPT_ERRORS: usize = 5_000;

const ISSUED: &str = "issued";

/// Adds an entry under the next id, and returns that.
fn push<T>(
    entries: &mut BTreeMap<u64, T>,
    floor: u64,
    kept: usize,
    entry: impl FnOnce(u64) -> T,
) -> u64 {
    let id = entries.last_key_value().map_or(0, |(last, _)| *last).max(floor) + 1;
    entries.insert(id, entry(id));
    if entries.len() > kept {
        entries.pop_first();
    }
    id
}

/// Ascending vnodes as `0-127,200`.
fn ranges(vnodes: &[u32]) -> String {
    let runs = vnodes.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

impl History {
    pub(super) fn add_event(&mut self, event: Event) {
        if Execution::is_for_connector(event.execution) {
            return;
        }
        push(&mut self.events, self.floor, KEPT_EVENTS, |id| Event { id, ..event });
    }

    pub(super) fn add_error(&mut self, error: RowError) {
        push(&mut self.errors, self.floor, KEPT_ERRORS, |_| error);
    }

    pub(super) fn record(
        &mut self,
        execution: u64,
        kind: &str,
        step: &str,
        about: Value,
        now: i64,
    ) {
        self.add_event(Event {
            id: 0,
            execution,
            r#type: kind.to_owned(),
            step: step.to_owned(),
            at_micros: now,
            payload_json: about.to_string(),
        });
    }

    /// Issues a command for each step in each slot that runs it. If those differ from the ones
    /// that are open, as after a rescale, they replace them.
    pub(super) fn issue_commands(
        &mut self,
        execution: u64,
        pipeline: &Pipeline,
        placement: &Placement,
        now: i64,
    ) {
        let mut commands = Vec::new();
        for step in pipeline.steps.iter().filter(|step| step.kind() != StepKind::Tap) {
            let slots = if step.nodes.iter().all(|node| node.single) { 1 } else { usize::MAX };
            commands.extend(placement.slots.iter().take(slots).zip(0..).map(|(slot, actor)| {
                Command {
                    execution,
                    step: step.name.clone(),
                    actor,
                    worker: slot.worker,
                    vnodes: ranges(&slot.vnodes),
                    status: ISSUED.to_owned(),
                    ..Command::default()
                }
            }));
        }
        let open =
            self.commands.values().filter(|c| c.execution == execution && c.status == ISSUED);
        let open = open.map(|command| Command { id: 0, issued_micros: 0, ..command.clone() });
        if open.eq(commands.iter().cloned()) {
            return;
        }
        self.end_commands(execution, "cancelled", now);
        for command in commands {
            let issued = |id| Command { id, issued_micros: now, ..command };
            let id = push(&mut self.commands, self.floor, KEPT_COMMANDS, issued);
            self.announce(id, now);
        }
    }

    pub(super) fn end_commands(&mut self, execution: u64, status: &str, now: i64) {
        let mut ended = Vec::new();
        for command in self.commands.values_mut() {
            if command.execution == execution && command.status == ISSUED {
                command.status = status.to_owned();
                command.ended_micros = Some(now);
                ended.push(command.id);
            }
        }
        for id in ended {
            self.announce(id, now);
        }
    }

    fn announce(&mut self, command: u64, now: i64) {
        let Command { execution, step, actor, worker, vnodes, status, .. } =
            self.commands[&command].clone();
        let about = json!({"command": command, "actor": actor, "worker": worker, "vnodes": vnodes});
        self.record(execution, &format!("command.{status}"), &step, about, now);
    }

    pub(super) fn note_mirrored(&mut self, now: Mirrored) {
        let before = self.mirrored;
        self.mirrored = Mirrored {
            postgres_event: before.postgres_event.max(now.postgres_event),
            postgres_error: before.postgres_error.max(now.postgres_error),
            nats_event: before.nats_event.max(now.nats_event),
        };
    }
}
