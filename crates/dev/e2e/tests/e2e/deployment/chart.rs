//! The Helm chart, installed on a real control plane whose pods run as local processes.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use noetl_testkit::{Gcs, Postgres, in_repository, program, wait_until};
use serde_json::json;

use super::{control_plane::ControlPlane, kubelet::Kubelet, output, try_output};

const ENVIRONMENTS: [&str; 3] = ["kind", "gke-dev", "gke-prod"];
pub(super) const PLAYBOOK: &str = "
- {step: events, kind: table, schema: [{id: int}], primary_key: [id]}
- {step: total, kind: mv, upstream: events, query: SELECT count(*) AS n FROM events}
- {step: out, kind: sink, upstream: total, tool: {kind: blackhole}}
";
const ADDED_STEP: &str =
    "- {step: top, kind: mv, upstream: events, query: SELECT max(id) AS id FROM events}";

fn helm(arguments: &str) -> Result<String, String> {
    let mut command = Command::new(program("helm"));
    command.env_clear().args(arguments.split(' ')).current_dir(in_repository("helm/noetl"));
    try_output(command)
}

#[test]
fn the_chart_lints_and_refuses_values_that_cannot_work() {
    for environment in ENVIRONMENTS {
        helm(&format!("lint --strict . -f values-{environment}.yaml")).unwrap();
    }
    let render = |values: &str| helm(&format!("template noetl . --set {values}"));
    render("worker.volume.size=2880Mi,cache.meta.capacityMb=256").unwrap();
    assert!(
        render("telemetry.serviceMonitor.enabled=true").unwrap().contains("kind: ServiceMonitor")
    );
    for (values, refusal) in [
        ("worker.volume.size=2879Mi", "need 2880Mi"),
        ("worker.volume.shared=true,worker.replicas=4", "need 11520Mi"),
        ("cache.meta.capacityMb=127", "at least 128 MB"),
        ("minio.enabled=false", "set storage.s3.bucket"),
        ("cache.recoverMode=Loud", "recoverMode"),
        ("worker.replica=3", "replica"),
    ] {
        assert!(render(values).unwrap_err().contains(refusal), "{values}");
    }
}

/// Ends a thread's loop when the test ends, however it does.
struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn each_environment_installs_upgrades_and_keeps_its_data() {
    let (plane, postgres, gcs) = (ControlPlane::start(), Postgres::start(), Gcs::start());
    for namespace in ENVIRONMENTS {
        plane.kubectl(namespace, &format!("create namespace {namespace}"));
        let restricted = "pod-security.kubernetes.io/enforce=restricted";
        plane.kubectl(namespace, &format!("label namespace {namespace} {restricted}"));
        // The bundled servers' pods name no account, and no controller here makes the default one.
        plane.kubectl(namespace, "create serviceaccount default");
        let kubelet = Kubelet::new(&plane, namespace, &postgres);
        let release = Release { plane: &plane, kubelet: &kubelet, namespace, gcs: &gcs };
        thread::scope(|scope| {
            let _stop = Raise(&kubelet.stop);
            scope.spawn(|| kubelet.run());
            release.exercise();
        });
        postgres.psql("DROP SCHEMA IF EXISTS noetl CASCADE");
    }
}

struct Release<'a> {
    plane: &'a ControlPlane,
    kubelet: &'a Kubelet<'a>,
    namespace: &'a str,
    gcs: &'a Gcs,
}

impl Drop for Release<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.kubelet.print_logs();
        }
    }
}

impl Release<'_> {
    fn exercise(&self) {
        output(self.helm("install", PLAYBOOK, ""));
        self.wait_for_rollout();
        self.noetl(&["sql", "INSERT INTO demo.events VALUES (1), (2)"]);
        self.plane.folder.write(&format!("{}/root/result", self.namespace), "kept");
        let tier = if self.namespace == "gke-prod" { "disk" } else { "kv" };
        let envelope = self.noetl(&["store", "put", "result", "--tier", tier]);
        let envelope: serde_json::Value = serde_json::from_str(&envelope).unwrap();

        // A changed setting restarts every pod.
        let edited = format!("{PLAYBOOK}{ADDED_STEP}");
        output(self.helm("upgrade", &edited, "--set engine.barrierIntervalMs=500"));
        self.wait_for_rollout();
        assert_eq!(
            self.noetl(&["sql", "SELECT * FROM demo.total, demo.top", "--format=csv"]),
            "n,id\n2,2\n"
        );
        assert_eq!(self.noetl(&["store", "get", envelope["ref"].as_str().unwrap()]), "kept");

        if self.namespace == "gke-prod" {
            let members = try_output(self.helm("upgrade", &edited, "--set meta.replicas=5"));
            assert!(members.unwrap_err().contains("members cannot change"));
            let options = "worker.autoscaling.enabled=true,secrets.tls=a,secrets.credentials=b,secrets.environment=c";
            output(self.helm("upgrade", &edited, &format!("--dry-run=server --set {options}")));
            self.scale_and_restart_under_writes();
        }
    }

    fn scale_and_restart_under_writes(&self) {
        let done = AtomicBool::new(false);
        let last = thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let mut id = 2;
                while !done.load(SeqCst) {
                    id += 1;
                    self.noetl(&["sql", &format!("INSERT INTO demo.events VALUES ({id})")]);
                }
                id
            });
            let stop = Raise(&done);
            self.plane.kubectl(self.namespace, "scale statefulset/noetl-worker --replicas=2");
            self.plane.kubectl(
                self.namespace,
                "rollout restart statefulset/noetl-worker statefulset/noetl-meta",
            );
            self.wait_for_rollout();
            drop(stop);
            writer.join().unwrap()
        });
        let query = "SELECT n, (SELECT count(*) FROM noetl.workers) AS workers FROM demo.total";
        assert_eq!(self.noetl(&["sql", query, "--format=csv"]), format!("n,workers\n{last},2\n"));
    }

    fn helm(&self, verb: &str, playbook: &str, flags: &str) -> Command {
        let values = json!({
            "playbooks": {"demo": {"text": playbook, "follow": true}},
            "storage": {"gcs": {"endpoint": self.gcs.endpoint(), "bucket": noetl_testkit::BUCKET}},
        });
        let (namespace, values) =
            (self.namespace, self.plane.folder.write("values.json", values.to_string()));
        let files = format!("-f helm/noetl/values-{namespace}.yaml -f {}", values.display());
        self.plane.tool(
            "helm",
            namespace,
            &format!("{verb} noetl helm/noetl {files} --timeout=3m {flags}"),
        )
    }

    fn wait_for_rollout(&self) {
        self.plane.kubectl(self.namespace, "rollout status statefulsets,deployments --timeout=4m");
    }

    /// In a worker's pod. Each command here can be repeated, and is until the cluster answers.
    fn noetl(&self, arguments: &[&str]) -> String {
        let mut answer = Err(String::new());
        wait_until(&format!("noetl {arguments:?}"), || {
            let pods = self.plane.get(self.namespace, "pods -l app.kubernetes.io/component=worker");
            answer = try_output(
                self.kubelet.command(&pods["items"][0], &[&["noetl"], arguments].concat()),
            );
            answer.as_ref().inspect_err(|failure| eprintln!("{failure}")).is_ok()
        });
        answer.unwrap()
    }
}
