//! `ci/cluster`, and the dashboard and alerts against its metrics.

use std::{collections::BTreeSet, fs, process::Command};

use noetl_testkit::{Noetl, Process, binary, in_repository, program, wait_until};

use super::{chart::PLAYBOOK, http_get, output, private_network};

const HTTP_PORTS: [u16; 6] = [5691, 5693, 5695, 8081, 8082, 8083];

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("noetl_")).collect()
}

/// SIGTERM, so that the script stops its processes.
struct Cluster(Process);

impl Drop for Cluster {
    fn drop(&mut self) {
        self.0.stop(libc::SIGTERM);
    }
}

#[test]
fn the_alerts_fire_for_a_failed_a_stalled_and_a_lagging_pipeline() {
    let mut promtool = Command::new(program("promtool"));
    promtool.args(["test", "rules"]).arg(in_repository("deploy/alerts.test.yaml"));
    assert!(output(promtool).contains("SUCCESS"));
}

#[test]
fn the_local_cluster_has_every_metric_that_the_dashboard_and_alerts_name() {
    let (mut noetl, host) = (Noetl::new(), format!("{}.1", private_network()));
    let mut command = Command::new(in_repository("ci/cluster"));
    command
        .current_dir(noetl.dir())
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .env("NOETL_FILE_ROOT", noetl.dir())
        .env("HOME", noetl.dir());
    command.env("NOETL_BIN", binary("noetl").parent().unwrap()).env("NOETL_CLUSTER_HOST", &host);
    let mut cluster = Cluster(Process::start(command, &noetl.dir().join("log")));
    let get = |port: u16, path| http_get(&format!("{host}:{port}"), path);
    cluster.0.wait_until("the cluster", || {
        HTTP_PORTS.iter().all(|port| get(*port, "/readyz").is_some())
    });

    noetl.set("NOETL_SERVER", format!("{host}:5690")).write("in.csv", "id\n1\n");
    let source = "- {step: file, kind: source, tool: {kind: file, path: in.csv}}
- {step: copy, kind: table, upstream: file}";
    noetl.write("demo.yaml", [PLAYBOOK, source].concat());
    noetl.cli(&["run", "demo.yaml"]);
    noetl.cli(&["sql", "INSERT INTO demo.events VALUES (1)"]);
    for file in ["deploy/grafana-dashboard.json", "deploy/alerts.yaml"] {
        let text = fs::read_to_string(in_repository(file)).unwrap();
        let named = metric_names(&text);
        assert!(named.len() > 10);
        wait_until(&format!("the metrics of {file}"), || {
            let scraped: String =
                HTTP_PORTS.iter().filter_map(|port| get(*port, "/metrics")).collect();
            let samples: BTreeSet<_> =
                scraped.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
            let missing: Vec<_> = named.difference(&samples).collect();
            eprintln!("no sample yet of {missing:?}");
            missing.is_empty()
        });
    }
    drop(cluster);
    assert!(HTTP_PORTS.iter().all(|port| get(*port, "/healthz").is_none()));
}
