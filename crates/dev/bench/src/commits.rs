//! What a commit costs meta's leader, by the size of the cluster. Every process is a real one.

use std::{
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Args;
use noetl_testkit::{Nats, Noetl, free_port, metric_sum, output, program, wait_until};

use crate::measure::cpu_seconds;

const WORKFLOW: &str = "
workflow:
- {step: events, kind: source, schema: [{k: int}], tool: {kind: nats, stream: events}}
- {step: counts, kind: mv, upstream: events, query: 'SELECT k, count(*) AS n FROM events GROUP BY k'}";

/// The leader's bytes and CPU for a commit, with 4 and 40 workers, and 10 and 100 pipelines
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long, value_delimiter = ',', default_value = "4,40")]
    workers: Vec<usize>,
    #[arg(long, value_delimiter = ',', default_value = "10,100")]
    pipelines: Vec<usize>,
    /// Each pipeline's slots, or 0 for one on every worker
    #[arg(long, value_delimiter = ',', default_value = "2")]
    parallelism: Vec<usize>,
    /// How long each case is measured
    #[arg(long, default_value = "20s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

/// The leader's counters at one moment.
struct Reading {
    commits: f64,
    cpu_seconds: f64,
    sent: f64,
    received: f64,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    println!(
        "| workers | pipelines | slots each | commits a second | KB sent | KB received | CPU, ms |"
    );
    for &parallelism in &options.parallelism {
        for &workers in &options.workers {
            for &pipelines in &options.pipelines {
                case(workers, pipelines, parallelism, options.duration)?;
            }
        }
    }
    Ok(())
}

fn case(workers: usize, pipelines: usize, parallelism: usize, duration: Duration) -> Result<()> {
    let (nats, mut noetl) = (Nats::start(), Noetl::new());
    nats.create_stream("events", Default::default());
    let address = || format!("127.0.0.1:{}", free_port());
    let (members, http) = ([(); 3].map(|()| address()), [(); 3].map(|()| free_port()));
    let meta = members.join(",");
    noetl.set("NOETL_META", &meta).set("NOETL_SERVER", &meta).set("NOETL_PARALLELISM", 1);
    noetl.set("NOETL_PEERS", format!("1={},2={},3={}", members[0], members[1], members[2]));
    noetl.set("NOETL_OBJECT_DIR", "objects").set("NOETL_MEMORY_LIMIT_MB", 1024);
    let start = |program: &str, arguments: String| {
        noetl.start(program, &arguments.split(' ').collect::<Vec<_>>())
    };
    let metas = [0, 1, 2].map(|n| {
        let (id, listen, http) = (n + 1, &members[n], http[n]);
        start(
            "noetl-meta",
            format!(
                "--id {id} --data-dir meta{id} --listen {listen} --http-listen 127.0.0.1:{http}"
            ),
        )
    });
    let _compactor = start("noetl-compactor", "--http-listen 127.0.0.1:0".into());
    let ports = "--listen 127.0.0.1:0 --http-listen 127.0.0.1:0 --pg-listen 127.0.0.1:0";
    let _workers: Vec<_> = (0..workers)
        .map(|n| start("noetl-worker", format!("--name w{n} --nats-url {} {ports}", nats.url())))
        .collect();
    wait_until("the workers", || noetl.status("worker").len() == workers);

    let slots = if parallelism == 0 { workers } else { parallelism };
    for n in 0..pipelines {
        let file = format!("p{n}.yaml");
        noetl.write(&file, format!("parallelism: {slots}{WORKFLOW}"));
        noetl.cli(&["run", &file, "--follow", "--detach"]);
    }
    let load = |time: Duration| {
        let started = Instant::now();
        while started.elapsed() < time {
            nats.publish("events", (0..8).map(|k| format!(r#"{{"k":{k}}}"#)));
            sleep(Duration::from_millis(500));
        }
        started.elapsed().as_secs_f64()
    };
    load(duration / 2);
    let leader = noetl.leader();
    let read = || reading(metas[leader].id(), http[leader]);
    let (before, seconds, after) = (read()?, load(duration), read()?);
    ensure!(noetl.leader() == leader, "the leader changed");
    let commits = after.commits - before.commits;
    let each = |of: fn(&Reading) -> f64| (of(&after) - of(&before)) / commits;
    println!(
        "| {workers} | {pipelines} | {slots} | {:.1} | {:.1} | {:.1} | {:.2} |",
        commits / seconds,
        each(|now| now.sent) / 1e3,
        each(|now| now.received) / 1e3,
        each(|now| now.cpu_seconds) * 1e3,
    );
    Ok(())
}

/// The bytes are those of its open TCP connections: to the other members, workers and the compactor.
fn reading(process: u32, http_port: u16) -> Result<Reading> {
    let mut sockets = Command::new(program("ss"));
    sockets.args(["--tcp", "--info", "--processes", "--oneline", "--numeric"]);
    let (sockets, owner) = (output(sockets), format!("pid={process},"));
    let total = |field: &str| {
        let own = sockets.lines().filter(|line| line.contains(&owner));
        let words = own.flat_map(str::split_whitespace);
        words.filter_map(|word| word.strip_prefix(field)?.parse::<f64>().ok()).sum()
    };
    Ok(Reading {
        commits: metric_sum(http_port, "noetl_barrier_seconds_count"),
        cpu_seconds: cpu_seconds(process)?,
        sent: total("bytes_sent:"),
        received: total("bytes_received:"),
    })
}
