//! A real Kubernetes API server on loopback, with no nodes and no controllers.

use std::{path::PathBuf, process::Command};

use noetl_testkit::{Noetl, Process, free_port, in_repository, program};
use serde_json::{Value, json};

use super::{output, try_output};

pub(super) struct ControlPlane {
    _processes: Vec<Process>,
    config: PathBuf,
    pub(super) folder: Noetl,
}

impl ControlPlane {
    pub(super) fn start() -> Self {
        let folder = Noetl::new();
        let command = |name: &str, flags: &str| {
            let mut command = Command::new(program(name));
            command.args(flags.split_whitespace()).current_dir(folder.dir());
            command
        };
        let start = |name: &str, flags: &str| {
            Process::start(command(name, flags), &folder.dir().join(format!("{name}.log")))
        };
        let [client, peer] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let etcd = start(
            "etcd",
            &format!(
                "--listen-client-urls={client} --advertise-client-urls={client} \
                 --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} \
                 --initial-cluster=default={peer}"
            ),
        );
        output(command("openssl", "genrsa -out accounts.key 2048"));
        let (port, token) = (free_port(), rand::random::<u128>().to_string());
        folder.write("tokens.csv", format!("{token},admin,admin,system:masters\n"));
        let mut api = start(
            "kube-apiserver",
            &format!(
                "--etcd-servers={client} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
                 --secure-port={port} --endpoint-reconciler-type=none --cert-dir=certs \
                 --token-auth-file=tokens.csv --authorization-mode=RBAC \
                 --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=noetl-test \
                 --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key"
            ),
        );
        let server = json!({
            "server": format!("https://127.0.0.1:{port}"),
            "certificate-authority": folder.dir().join("certs/apiserver.crt"),
        });
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        let config = folder.write("kubeconfig", config.to_string());
        api.wait_until("kube-apiserver", || {
            try_output(command("kubectl", "--kubeconfig=kubeconfig get --raw=/readyz")).is_ok()
        });
        Self { _processes: vec![api, etcd], config, folder }
    }

    /// `kubectl` or `helm`, which can reach no cluster but this one.
    pub(super) fn tool(&self, name: &str, namespace: &str, arguments: &str) -> Command {
        let mut command = Command::new(program(name));
        command.env_clear().env("KUBECONFIG", &self.config).env("HOME", self.folder.dir());
        command.current_dir(in_repository("")).args(["--namespace", namespace]);
        command.args(arguments.split_whitespace());
        command
    }

    pub(super) fn kubectl(&self, namespace: &str, arguments: &str) -> String {
        output(self.tool("kubectl", namespace, arguments))
    }

    pub(super) fn get(&self, namespace: &str, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(namespace, &format!("get {what} -o json"))).unwrap()
    }
}
