//! The chart on a real kubelet, operated with `helm` and `kubectl` alone. The cluster is one
//! container with no network, which `ci/images/node` describes.

use std::{
    env,
    path::PathBuf,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use noetl_testkit::{
    Noetl,
    docker::{self, Container, SERVERS},
    in_repository, needs, spawn, wait_until,
};
use serde_json::{Value, json};

use super::chart::PLAYBOOK;
use crate::assert_has;

const ADDED_STEP: &str =
    "- {step: top, kind: mv, upstream: events, query: SELECT max(id) AS id FROM events}";
/// Kubernetes would try to pull an image whose tag is `latest`.
const LOCAL_SERVERS: &str = "localhost/servers:local";

struct Cluster {
    node: Container,
    /// It is `/work` in the node.
    folder: Noetl,
}

impl Cluster {
    fn start(security_level: &str) -> Self {
        docker::build_images(&["node", "pause", "servers"]);
        let folder = Noetl::new();
        let node = Container::run(&[
            // Less than `--privileged`, which fails on a machine that lacks any one capability.
            "--cap-add=SYS_ADMIN",
            "--cap-add=NET_ADMIN",
            "--cap-add=SYS_PTRACE",
            "--security-opt=seccomp=unconfined",
            "--security-opt=apparmor=unconfined",
            "--security-opt=systempaths=unconfined",
            "--device-cgroup-rule=c *:* rwm",
            "--cgroupns=private",
            "--network=none",
            "--tmpfs=/run:exec",
            &format!("--volume={}:/chart:ro", in_repository("helm/noetl").display()),
            &format!("--volume={}:/work:ro", folder.dir().display()),
            "localhost/noetl-test/node",
        ]);
        let cluster = Self { node, folder };
        wait_until("the node", || cluster.try_run("test -e /etc/node/ready").is_ok());
        cluster.import(&["localhost/noetl-test/pause:latest", SERVERS, docker::image()]);
        cluster.run(&format!("ctr --namespace k8s.io images tag {SERVERS} {LOCAL_SERVERS}"));
        cluster.run("kubectl wait --for=condition=Ready node/node --timeout=2m");
        cluster.run(&format!(
            "kubectl label namespace default pod-security.kubernetes.io/enforce={security_level}"
        ));
        cluster
    }

    fn import(&self, images: &[&str]) {
        let mut save = docker::command(&[&["save"], images].concat());
        save.stdout(Stdio::piped());
        let mut saving = spawn(save);
        let mut import = docker::command(&["exec", "-i", &self.node.0]);
        import.args("ctr --namespace k8s.io images import -".split(' ')).stdout(Stdio::null());
        import.stdin(saving.stdout.take().unwrap());
        assert!(spawn(import).wait().unwrap().success() && saving.wait().unwrap().success());
    }

    fn try_run(&self, script: &str) -> Result<String, String> {
        self.node.exec(&["bash", "-euc", script])
    }

    fn run(&self, script: &str) -> String {
        eprintln!("$ {script}");
        self.try_run(script).unwrap_or_else(|failure| panic!("{failure}"))
    }

    /// Installs or upgrades, and waits for the pods.
    fn helm(&self, flags: &str) {
        let (repository, tag) = docker::image().rsplit_once(':').unwrap();
        let small = json!({"resources": {"requests": {"cpu": "50m"}}});
        let values = json!({
            "image": {"repository": repository, "tag": tag, "pullPolicy": "Never"},
            "meta": small, "worker": small, "compactor": small,
            "seaweedfs": {"image": LOCAL_SERVERS}, "nats": {"image": LOCAL_SERVERS}, "postgres": {"image": LOCAL_SERVERS},
        });
        self.folder.write("here.json", values.to_string());
        self.run(&format!(
            "helm upgrade -i noetl /chart --force-conflicts {flags} -f /work/here.json --wait --timeout=8m"
        ));
        self.wait_for_pods();
    }

    fn wait_for_pods(&self) {
        self.run("kubectl rollout status statefulsets,deployments --timeout=8m");
    }

    /// Each command here can be repeated, and is until the cluster answers.
    fn noetl(&self, arguments: &str) -> String {
        let mut answer = Err(String::new());
        wait_until(arguments, || {
            answer = self.try_run(&format!("kubectl exec service/noetl -- noetl {arguments}"));
            answer
                .as_ref()
                .inspect_err(|said| eprint!("{}", said.rsplit("]: ").next().unwrap()))
                .is_ok()
        });
        answer.unwrap()
    }

    fn sql(&self, query: &str) -> String {
        let csv = self.noetl(&format!("sql --format=csv \"{query}\""));
        csv.lines().skip(1).collect::<Vec<_>>().join("\n")
    }

    fn status(&self, kind: &str) -> Vec<Value> {
        let lines = self.noetl("status --format=json");
        let all = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        all.filter(|line| line["kind"] == kind).collect()
    }

    /// Inserts rows while `change` runs. Every one must then be there, and counted once.
    fn under_writes(&self, change: impl FnOnce() + Send) {
        let mut id: u64 = self.sql("SELECT n FROM demo.total").parse().unwrap();
        thread::scope(|scope| {
            let (changing, mut is_done) = (scope.spawn(change), false);
            let mut longest = Duration::ZERO;
            while !is_done {
                is_done = changing.is_finished();
                id += 1;
                let started = Instant::now();
                self.sql(&format!("INSERT INTO demo.events VALUES ({id})"));
                longest = longest.max(started.elapsed());
            }
            eprintln!("the slowest write took {longest:.1?}");
        });
        let counts = self.sql("SELECT n, (SELECT count(*) FROM demo.events) FROM demo.total");
        assert_eq!(counts, format!("{id},{id}"));
    }

    fn assert_no_restarts(&self) {
        let counts = self.run("kubectl get pods -o jsonpath='{..restartCount}'");
        assert!(counts.split(' ').all(|count| count == "0"), "{}", self.run("kubectl get pods"));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            let script = "exec 2>&1; tail -n 5 /var/log/*.log; kubectl get pods,pvc; kubectl get events | tail -n 20; \
                kubectl logs --prefix --tail=15 --max-log-requests=20 -l app.kubernetes.io/name=noetl; true";
            eprintln!("{}", self.node.exec(&["bash", "-c", script]).unwrap_or_else(|said| said));
        }
    }
}

#[test]
#[ignore = "it takes a quarter of an hour: run `just kubernetes`"]
fn a_release_is_installed_scaled_restarted_upgraded_restored_and_uninstalled() {
    needs!("docker");
    let cluster = Cluster::start("restricted");
    cluster.folder.write("demo.yaml", PLAYBOOK);
    let playbook =
        "--set-file playbooks.demo.text=/work/demo.yaml --set playbooks.demo.follow=true";
    let values =
        format!("{playbook} --set worker.replicas=1,nats.enabled=true,postgres.enabled=true");
    cluster.helm(&values);
    cluster.assert_no_restarts();
    cluster.sql("INSERT INTO demo.events SELECT generate_series(1, 20000)");
    assert_eq!(cluster.sql("SELECT n FROM demo.total"), "20000");
    // A client in another pod, through the Service.
    let psql = "PGPASSWORD=$(kubectl get secret noetl-generated -o jsonpath='{.data.api-token}' | base64 -d); \
        kubectl exec noetl-postgres-0 -- env PGPASSWORD=$PGPASSWORD psql -Ath noetl -p 4566 -U root";
    assert_eq!(cluster.run(&format!("{psql} -c 'TABLE demo.total'")), "20000\n");

    for workers in [3, 1] {
        cluster.under_writes(|| {
            cluster.run(&format!("kubectl scale statefulset/noetl-worker --replicas={workers}"));
            wait_until("the vnodes to move", || {
                cluster.status("pipeline")[0]["actors"] == 2 * workers
            });
        });
    }
    let leader = cluster.status("member").into_iter().find(|member| member["role"] == "leader");
    let leader = format!("noetl-meta-{}", leader.unwrap()["id"]);
    for pod in [&leader, "noetl-worker-0", "noetl-seaweedfs-0"] {
        cluster.under_writes(|| {
            cluster.run(&format!("kubectl delete pod {pod} --grace-period=1"));
            cluster.wait_for_pods();
        });
    }

    let sum = "SELECT sum(id) FROM demo.events WHERE id <= 20000";
    assert_eq!(cluster.sql(sum), "200010000");
    cluster.run("kubectl rollout restart statefulset/noetl-worker");
    cluster.wait_for_pods();
    assert_eq!(cluster.sql(sum), "200010000");
    wait_until("reads to be served by the cache that the last pod filled", || {
        let pools = cluster.status("cache");
        let total =
            |field: &str| pools.iter().map(|pool| pool[field].as_u64().unwrap()).sum::<u64>();
        eprintln!("{} hits, {} misses", total("hits"), total("misses"));
        total("hits") > total("misses")
    });

    // A changed setting replaces every pod, and the playbook is edited meanwhile.
    cluster.folder.write("demo.yaml", format!("{PLAYBOOK}{ADDED_STEP}"));
    cluster.run("kubectl scale statefulset/noetl-worker --replicas=2");
    cluster.wait_for_pods();
    let values = format!("{values} --set engine.barrierIntervalMs=500,worker.replicas=2");
    cluster.under_writes(|| cluster.helm(&values));
    let kept = cluster.sql("SELECT n FROM demo.total");
    wait_until("the new view", || cluster.sql("SELECT id FROM demo.top") == kept);

    cluster.run("kubectl exec noetl-meta-0 -- noetl-meta backup --name nightly");
    cluster.sql("DELETE FROM demo.events");
    cluster.helm("--reuse-values --set maintenance=true");
    cluster.run(
        "kubectl wait --for=delete pod -l 'app.kubernetes.io/component in (meta,worker,compactor)' --timeout=3m
         for n in 0 1 2; do kubectl exec noetl-maintenance-$n -- mv data/meta data/meta.old; done
         kubectl exec noetl-maintenance-0 -- noetl-meta restore --id 0 --name nightly",
    );
    cluster.helm("--reuse-values --set maintenance=false");
    assert_eq!(cluster.sql("SELECT n FROM demo.total"), kept);
    cluster.under_writes(|| ());
    cluster.assert_no_restarts();

    let kept = cluster.sql("SELECT n FROM demo.total");
    cluster.run("helm uninstall noetl --wait; kubectl wait --for=delete pod --all --timeout=3m");
    assert_has(&cluster.run("kubectl get pvc"), "data-noetl-meta-0");
    cluster.helm(&values);
    assert_eq!(cluster.sql("SELECT n FROM demo.total"), kept);
}

#[test]
#[ignore = "it needs the last release's binaries: run `just upgrade`"]
fn the_release_is_upgraded_by_helm_and_keeps_minio_and_its_shared_volume() {
    needs!("docker");
    let released =
        PathBuf::from(env::var_os("NOETL_RELEASED_BIN").expect("`just upgrade` sets it"));
    let cluster = Cluster::start("baseline");
    cluster.import(&[&docker::build_image(&released, "released")]);
    docker::docker(&[
        "cp",
        released.join("chart").to_str().unwrap(),
        &format!("{}:/released", cluster.node.0),
    ]);
    cluster.folder.write("demo.yaml", PLAYBOOK);
    let values = "--set-file playbooks.demo.text=/work/demo.yaml --set playbooks.demo.follow=true \
        --set worker.volume.shared=true,worker.volume.hostPath=/var/lib/share";
    cluster.run(&format!(
        "ctr --namespace k8s.io images tag {SERVERS} quay.io/minio/minio:RELEASE.2025-04-22T22-12-26Z
         install -d -o 10001 /var/lib/share
         helm install noetl /released {values} --wait --timeout=8m --set worker.resources.requests.cpu=50m \
           --set image.repository=localhost/noetl-test/noetl,image.tag=released"
    ));
    cluster.sql("INSERT INTO demo.events SELECT generate_series(1, 20000)");

    // Kubernetes applies `fsGroup` to a hostPath no more than to Filestore.
    cluster.run("chown root:root /var/lib/share");
    cluster.under_writes(|| cluster.helm(&format!("{values} --set worker.volume.setOwner=true")));
    wait_until("the level to rise", || cluster.status("cluster")[0]["feature_level"] == 3);
    assert_eq!(cluster.run("stat -c %u /var/lib/share"), "10001\n");
    assert!(!cluster.run("kubectl get pods").contains("seaweedfs"));
    cluster.assert_no_restarts();
}
