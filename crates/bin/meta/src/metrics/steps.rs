//! The metrics that say whether pipelines and their steps are healthy.

use std::{
    collections::HashSet,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use noetl_core::metrics::{Counter, Family, Gauge, Labels, register};
use noetl_pb::{StepKind, StepState, StepStatus};

use super::{ByLabels, of_pipeline};

type Number = Gauge<f64, AtomicU64>;

fn numbers(name: &str, help: &str) -> Family<Labels, Number> {
    register(name, help, Family::default())
}

static FAILED: ByLabels<Number> = LazyLock::new(|| {
    numbers("pipeline_failed", "1 if its last execution failed, or it has stopped for good")
});
static CHECKPOINT_AGE: ByLabels<Number> = LazyLock::new(|| {
    numbers("pipeline_checkpoint_age_seconds", "Since a barrier last passed through it")
});
static STATE: ByLabels<Number> =
    LazyLock::new(|| numbers("step_state", "1 for the state that a source or sink is in"));
static LAG: ByLabels<Number> = LazyLock::new(|| {
    numbers("step_lag_seconds", "How long the oldest input of a source or sink has waited")
});
static LAST_ERROR: ByLabels<Number> = LazyLock::new(|| {
    numbers("step_last_error_timestamp_seconds", "When a source or sink last failed, or 0")
});
static SOURCE_LAG: ByLabels<Number> = LazyLock::new(|| {
    numbers("source_lag_bytes", "The part of its server's log that a source has yet to commit")
});
static RETAINED: ByLabels<Number> = LazyLock::new(|| {
    numbers("source_retained_bytes", "The log, such as WAL, that a server keeps for a source")
});
static CPU: ByLabels<Counter<f64, AtomicU64>> = LazyLock::new(|| {
    register("step_cpu_seconds", "Time that cores have worked for a step", Family::default())
});

/// The series that one leader has set. They go with it.
#[derive(Default)]
pub(crate) struct Shown {
    earlier: HashSet<Labels>,
    current: HashSet<Labels>,
}

impl Shown {
    fn set(&mut self, family: &Family<Labels, Number>, labels: &Labels, value: f64) {
        family.get_or_create(labels).set(value);
        if !self.current.contains(labels) {
            self.current.insert(labels.clone());
        }
    }

    pub(crate) fn pipeline(&mut self, name: &str, has_failed: bool, checkpoint_age: Duration) {
        let labels = of_pipeline(name);
        self.set(&FAILED, &labels, u8::from(has_failed).into());
        self.set(&CHECKPOINT_AGE, &labels, checkpoint_age.as_secs_f64());
    }

    pub(crate) fn step(&mut self, step: &StepStatus) {
        let mut labels = of_pipeline(&step.pipeline);
        labels.extend([("step", step.name.clone()), ("kind", step.kind().word().to_owned())]);
        // A float counter keeps its value's bits.
        CPU.get_or_create(&labels).inner().store((step.cpu_micros as f64 / 1e6).to_bits(), Relaxed);
        self.current.insert(labels.clone());
        let is_connector = matches!(step.kind(), StepKind::Source | StepKind::Sink);
        let Some(health) = step.health.as_ref().filter(|_| is_connector) else { return };
        self.set(&LAG, &labels, health.lag_micros as f64 / 1e6);
        self.set(&LAST_ERROR, &labels, health.last_error_micros.unwrap_or(0) as f64 / 1e6);
        if step.kind() == StepKind::Source {
            self.set(&SOURCE_LAG, &labels, health.lag_bytes.unwrap_or(0) as f64);
            self.set(&RETAINED, &labels, health.retained_bytes.unwrap_or(0) as f64);
        }
        for state in StepState::ALL {
            let labels = [labels.clone(), vec![("state", state.word().to_owned())]].concat();
            self.set(&STATE, &labels, u8::from(state == health.state()).into());
        }
    }

    /// Removes the series that have not been set since this was last called.
    pub(crate) fn remove_the_rest(&mut self) {
        for labels in self.earlier.difference(&self.current) {
            for family in
                [&FAILED, &CHECKPOINT_AGE, &STATE, &LAG, &LAST_ERROR, &SOURCE_LAG, &RETAINED]
            {
                family.remove(labels);
            }
            CPU.remove(labels);
        }
        self.earlier = std::mem::take(&mut self.current);
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        self.earlier.extend(std::mem::take(&mut self.current));
        self.remove_the_rest();
    }
}
