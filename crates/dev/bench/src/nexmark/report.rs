//! The benchmark's tables, in Markdown, and its chart.

use std::collections::BTreeMap;

use super::engines::{Engine, Timing};

const COLORS: [&str; 4] = ["#1f6feb", "#d9730d", "#e8b339", "#8b949e"];
const BAR_HEIGHT: usize = 9;
const BAR_START: usize = 50;
const LONGEST_BAR: f64 = 600.0;

impl Engine {
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Noetl => "NoETL",
            Self::FlinkRocksdb => "Flink, RocksDB",
            Self::FlinkHeap => "Flink, heap",
            Self::Duckdb => "DuckDB",
            Self::NoetlRareCheckpoints => "NoETL, 60 s checkpoints",
            Self::NoetlOneCore => "NoETL, one core",
            Self::NoetlTenth => "NoETL, a tenth of the events",
        }
    }
}

pub(super) struct Report {
    pub(super) events: u64,
    pub(super) cores: u64,
    /// A run that failed, or gave a wrong result, has no timing.
    pub(super) queries: Vec<(String, BTreeMap<Engine, Timing>)>,
}

impl Report {
    fn events_per_second(&self, engine: Engine, timing: &Timing) -> f64 {
        (if engine == Engine::NoetlTenth { self.events / 10 } else { self.events }) as f64
            / timing.seconds
    }

    fn thousands_per_core(&self, engine: Engine, timing: &Timing) -> f64 {
        let cores = if engine == Engine::NoetlOneCore { 1 } else { self.cores };
        self.events_per_second(engine, timing) / cores as f64 / 1000.0
    }

    /// NoETL's events a second over another's. A query that NoETL failed counts as zero.
    fn ratio(&self, timings: &BTreeMap<Engine, Timing>, other: Engine) -> Option<f64> {
        let own = timings
            .get(&Engine::Noetl)
            .map_or(0.0, |own| self.events_per_second(Engine::Noetl, own));
        Some(own / self.events_per_second(other, timings.get(&other)?))
    }

    pub(super) fn tables(&self, engines: &[Engine]) -> String {
        let compared = engines.contains(&Engine::Noetl);
        let others: Vec<Engine> =
            engines.iter().copied().filter(|e| compared && *e != Engine::Noetl).collect();
        let mut text = format!(
            "{} events on {} cores. Each engine's cell is thousands of events a second a core, \
             then its peak MB. × is NoETL's speed over the other's.\n\n",
            self.events, self.cores
        );
        let labels = engines.iter().map(|engine| engine.label().to_owned());
        text += &header(
            "query",
            labels.chain(others.iter().map(|other| format!("× {}", other.label()))),
        );
        for (name, timings) in &self.queries {
            let speeds = engines.iter().map(|engine| match timings.get(engine) {
                Some(timing) => format!(
                    "{}{:.0} ({:.0})",
                    mark_unfinished(Some(timing), "<"),
                    self.thousands_per_core(*engine, timing),
                    timing.peak_mb
                ),
                None => "failed".to_owned(),
            });
            let ratios = others.iter().map(|other| {
                let bound = mark_unfinished(timings.get(other), ">");
                self.ratio(timings, *other)
                    .map_or("–".into(), |ratio| format!("{bound}{ratio:.2}"))
            });
            text += &row(name, speeds.chain(ratios));
        }

        let columns =
            ["queries", "geometric mean", "worst", "NoETL is slower on", "most memory against its"];
        text += &format!("\n{}", header("against", columns.map(str::to_owned).into_iter()));
        for other in others {
            let ratios = self
                .queries
                .iter()
                .filter_map(|(name, timings)| Some((&name[..], self.ratio(timings, other)?)));
            let ratios: Vec<(&str, f64)> = ratios.collect();
            let Some((worst, least)) = ratios.iter().min_by(|a, b| a.1.total_cmp(&b.1)) else {
                continue;
            };
            let mean = (ratios.iter().map(|(_, ratio)| ratio.ln()).sum::<f64>()
                / ratios.len() as f64)
                .exp();
            let lost: Vec<&str> =
                ratios.iter().filter(|(_, ratio)| *ratio < 1.0).map(|(name, _)| *name).collect();
            let memory = self.queries.iter().filter_map(|(name, timings)| {
                Some((name, timings.get(&Engine::Noetl)?.peak_mb / timings.get(&other)?.peak_mb))
            });
            let timings = self.queries.iter().filter_map(|(_, timings)| timings.get(&other));
            let cells = [
                ratios.len().to_string(),
                format!("{}{mean:.2}×", mark_unfinished(timings, ">")),
                format!("{least:.2}× ({worst})"),
                if lost.is_empty() { "none".to_owned() } else { lost.join(", ") },
                memory
                    .max_by(|a, b| a.1.total_cmp(&b.1))
                    .map_or("–".into(), |(name, most)| format!("{most:.2}× ({name})")),
            ];
            text += &row(other.label(), cells.into_iter());
        }
        text
    }

    /// An SVG with a bar for each query and engine.
    pub(super) fn chart(&self, engines: &[Engine]) -> String {
        let shown: Vec<_> =
            engines.iter().copied().filter(|engine| *engine <= Engine::Duckdb).collect();
        let speed = |timings: &BTreeMap<Engine, Timing>, engine| {
            timings.get(&engine).map_or(0.0, |timing| self.thousands_per_core(engine, timing))
        };
        let speeds = self
            .queries
            .iter()
            .flat_map(|(_, timings)| shown.iter().map(|engine| speed(timings, *engine)));
        let scale = LONGEST_BAR / speeds.fold(1.0, f64::max);
        let mut shapes = format!(
            "<text x='8' y='18' font-size='13'>Nexmark, {} events: thousands of events a second a core</text>\n",
            self.events
        );
        for (place, engine) in shown.iter().enumerate() {
            let (x, color, label) =
                (BAR_START + 130 * place, COLORS[*engine as usize], engine.label());
            shapes +=
                &format!("<text x='{x}' y='38' font-size='12' fill='{color}'>■ {label}</text>\n");
        }
        let mut y = 52;
        for (name, timings) in &self.queries {
            shapes += &format!("<text x='8' y='{}' font-size='12'>{name}</text>\n", y + BAR_HEIGHT);
            for engine in &shown {
                let (speed, color) = (speed(timings, *engine), COLORS[*engine as usize]);
                let (width, end) = (speed * scale, BAR_START as f64 + speed * scale + 4.0);
                let bound = mark_unfinished(timings.get(engine), "&lt;");
                shapes += &format!(
                    "<rect x='{BAR_START}' y='{y}' width='{width:.1}' height='{}' fill='{color}'/>\
                     <text x='{end:.1}' y='{}' font-size='9'>{bound}{speed:.0}</text>\n",
                    BAR_HEIGHT - 1,
                    y + BAR_HEIGHT - 2
                );
                y += BAR_HEIGHT;
            }
            y += BAR_HEIGHT;
        }
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 700 {y}' font-family='sans-serif'>\n\
             <rect width='700' height='{y}' fill='white'/>\n{shapes}</svg>\n"
        )
    }
}

/// Returns `mark` if any of these jobs was stopped at its time limit, and else an empty string.
fn mark_unfinished<'a>(timings: impl IntoIterator<Item = &'a Timing>, mark: &str) -> &str {
    if timings.into_iter().any(|timing| timing.unfinished) { mark } else { "" }
}

fn row(first: &str, cells: impl Iterator<Item = String>) -> String {
    format!("| {first} | {} |\n", cells.collect::<Vec<_>>().join(" | "))
}

fn header(first: &str, cells: impl Iterator<Item = String> + Clone) -> String {
    format!("{}|---|{}\n", row(first, cells.clone()), "--:|".repeat(cells.count()))
}
