//! The Helm chart, as Helm and a real API server see it. `kubernetes` runs its pods.

use std::process::Command;

use noetl_testkit::{in_repository, needs, program};

use super::{control_plane::ControlPlane, output, try_output};
use crate::assert_has;

const ENVIRONMENTS: [&str; 3] = ["kind", "gke-dev", "gke-prod"];
pub(super) const PLAYBOOK: &str = "
- {step: events, kind: table, schema: [{id: int}], primary_key: [id]}
- {step: total, kind: mv, upstream: events, query: SELECT count(*) AS n FROM events}
- {step: out, kind: sink, upstream: total, tool: {kind: blackhole}}
";

fn helm(arguments: &str) -> Result<String, String> {
    let mut command = Command::new(program("helm"));
    command.env_clear().args(arguments.split(' ')).current_dir(in_repository("helm/noetl"));
    try_output(command)
}

#[test]
fn the_chart_lints_and_refuses_values_that_cannot_work() {
    needs!("helm");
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
        ("seaweedfs.enabled=false", "set storage.s3.bucket"),
        ("worker.volume.setOwner=true", "needs worker.volume.shared"),
        ("cache.recoverMode=Loud", "recoverMode"),
        ("worker.replica=3", "replica"),
    ] {
        assert!(render(values).unwrap_err().contains(refusal), "{values}");
    }
}

#[test]
fn each_environment_is_admitted_and_an_upgrade_keeps_the_store_that_has_the_data() {
    needs!("helm", "kubectl", "etcd");
    let plane = ControlPlane::start();
    let upgrade = |namespace: &str, flags: &str| {
        try_output(plane.tool("helm", namespace, &format!("upgrade -i noetl helm/noetl {flags}")))
    };
    for (namespace, level) in ENVIRONMENTS.into_iter().zip(["restricted", "baseline", "restricted"])
    {
        plane.kubectl(namespace, &format!("create namespace {namespace}"));
        let label = format!("pod-security.kubernetes.io/warn={level}");
        plane.kubectl(namespace, &format!("label namespace {namespace} {label}"));
        let options = "--set worker.autoscaling.enabled=true,worker.autoscaling.maxReplicas=3 \
            --set secrets.tls=a,secrets.credentials=b,secrets.environment=c,service.annotations.a=b";
        let values = format!("-f helm/noetl/values-{namespace}.yaml");
        let rendered = format!("template noetl helm/noetl {values} {options}");
        let rendered =
            plane.folder.write("all.yaml", output(plane.tool("helm", namespace, &rendered)));
        let apply =
            format!("apply --dry-run=server --warnings-as-errors -f {}", rendered.display());
        plane.kubectl(namespace, &apply);
        upgrade(namespace, &values).unwrap();
    }
    let worker = |namespace| plane.get(namespace, "statefulset noetl-worker").to_string();
    assert_has(&worker("gke-prod"), r#""name":"NOETL_GCS_BUCKET","value":"noetl.example.com""#);
    assert_has(
        &upgrade("kind", "--reuse-values --set meta.replicas=5").unwrap_err(),
        "cannot change",
    );

    assert_has(&worker("kind"), "http://noetl-seaweedfs.kind.svc:9000");
    upgrade("kind", "--reuse-values --set minio.image=own,minio.size=7Gi").unwrap();
    let minio = plane.get("kind", "statefulset noetl-minio").to_string();
    assert!(minio.contains(r#""image":"own""#) && minio.contains("7Gi"), "{minio}");
    let claim = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data-noetl-minio-0}, \
        spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}}";
    let claim = plane.folder.write("claim.yaml", format!("---\n{claim}"));
    plane.kubectl("gke-dev", &format!("apply -f {}", claim.display()));
    upgrade("gke-dev", "-f helm/noetl/values-gke-dev.yaml").unwrap();
    assert_has(&worker("gke-dev"), "http://noetl-minio.gke-dev.svc:9000");
}
