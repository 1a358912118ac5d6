//! An execution's figures on stderr: live on a terminal, and once at the end elsewhere.

use std::time::Duration;

use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use noetl_core::now_micros;
use noetl_pb::Execution;

use crate::{errors::Counts, output::say};

/// The `kind` of a plain step, which is in no pipeline and so is no `StepKind`.
pub(crate) const PLAIN_KIND: i32 = -1;

pub(crate) struct Progress {
    quiet: bool,
    /// Draws nothing unless stderr is a terminal.
    live: ProgressBar,
    notices_shown: usize,
}

impl Progress {
    pub(crate) fn new(quiet: bool) -> Self {
        let live = if quiet { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
        if !live.is_hidden()
            && let Ok(style) = ProgressStyle::with_template("{spinner} {prefix}, {elapsed}{msg}")
        {
            live.set_style(style);
            live.enable_steady_tick(Duration::from_millis(100));
        }
        Self { quiet, live, notices_shown: 0 }
    }

    pub(crate) fn show(&mut self, execution: &Execution) {
        for notice in execution.notices.iter().skip(self.notices_shown) {
            self.live.suspend(|| say(format_args!("note: {notice}")));
        }
        self.notices_shown = execution.notices.len();
        self.live.set_prefix(headline(execution));
        self.live.set_message(steps(execution));
    }

    pub(crate) fn finish(self, execution: &Execution, set_aside: &Counts) {
        self.live.finish_and_clear();
        if !self.quiet {
            let (headline, seconds) = (headline(execution), seconds(execution));
            say(format_args!("{headline} in {seconds:.2} s{}", steps(execution)));
            for (step, rows) in set_aside {
                let (noun, playbook) =
                    (if *rows == 1 { "row" } else { "rows" }, &execution.playbook);
                let rows = HumanCount(*rows);
                say(format_args!(
                    "`{step}` has {rows} {noun} set aside: see `noetl errors {playbook}`"
                ));
            }
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.live.finish_and_clear();
    }
}

pub(crate) fn seconds(execution: &Execution) -> f64 {
    (execution.ended_micros.unwrap_or_else(now_micros) - execution.started_micros) as f64 / 1e6
}

pub(crate) fn headline(execution: &Execution) -> String {
    format!("{}: execution {} {}", execution.playbook, execution.id, execution.status().word())
}

/// A line for each step, each after a line break.
pub(crate) fn steps(execution: &Execution) -> String {
    let width = execution.steps.iter().map(|step| step.name.chars().count()).max().unwrap_or(0);
    let lines = execution.steps.iter().map(|step| {
        if step.kind == PLAIN_KIND {
            return format!("\n  {:width$}  plain", step.name);
        }
        let kind = step.kind().word();
        let [rows_in, rows_out] = [step.rows_in, step.rows_out].map(|n| HumanCount(n).to_string());
        format!("\n  {:width$}  {kind:6} {rows_in:>13} in {rows_out:>13} out", step.name)
    });
    lines.collect()
}
