//! Stands in for a kubelet: runs each pod's own command and environment as a local process, runs its
//! readiness probe, and reports its status, so that the real controllers do the rest.
//!
//! A pod gets a loopback address in place of `0.0.0.0` and of its DNS name, and a folder in place
//! of each volume. NoETL's paths outside the volumes cannot be written, as on a read-only root.

use std::{
    collections::BTreeMap,
    fs,
    net::TcpStream,
    path::PathBuf,
    process::{Child, Command},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use noetl_testkit::{Postgres, binary, program, spawn};
use serde_json::{Value, json};

use super::{control_plane::ControlPlane, http_get, private_network, try_output};

pub(super) struct Kubelet<'a> {
    plane: &'a ControlPlane,
    namespace: &'a str,
    /// Stands in for the bundled one, whose command exists only in its image.
    postgres: &'a Postgres,
    network: String,
    hosts: Mutex<Vec<String>>,
    pub(super) stop: AtomicBool,
}

struct Running {
    uid: Value,
    child: Option<Child>,
    reported: Value,
    stopping: bool,
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

impl<'a> Kubelet<'a> {
    pub(super) fn new(plane: &'a ControlPlane, namespace: &'a str, postgres: &'a Postgres) -> Self {
        let (network, hosts, stop) = (private_network(), Mutex::default(), AtomicBool::new(false));
        Self { plane, namespace, postgres, network, hosts, stop }
    }

    pub(super) fn run(&self) {
        let mut running = BTreeMap::<String, Running>::new();
        while !self.stop.load(SeqCst) {
            let listed = self.plane.get(self.namespace, "pods");
            let pods = || {
                items(&listed["items"])
                    .iter()
                    .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
            };
            running.retain(|_, process| {
                pods().any(|pod| pod["metadata"]["uid"] == process.uid) || !process.terminate()
            });
            for pod in pods()
                .filter(|pod| !matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed"))
            {
                // A pod's successor waits for it to end.
                let process = running
                    .entry(text(&pod["metadata"]["name"]).to_owned())
                    .or_insert_with(|| Running {
                        uid: pod["metadata"]["uid"].clone(),
                        child: self.start(pod),
                        reported: Value::Null,
                        stopping: false,
                    });
                if !process.stopping {
                    self.report(pod, process);
                }
            }
            thread::sleep(Duration::from_millis(300));
        }
    }

    fn start(&self, pod: &Value) -> Option<Child> {
        let container = &pod["spec"]["containers"][0];
        if container["name"] == "postgres" {
            return None;
        }
        let words = items(&container["command"]).iter().chain(items(&container["args"]));
        let mut command = self.command(pod, &words.map(text).collect::<Vec<_>>());
        let log = self.folder("logs").join(text(&pod["metadata"]["name"]));
        let log = fs::File::options().create(true).append(true).open(log).unwrap();
        command.stdout(log.try_clone().unwrap()).stderr(log);
        Some(spawn(command))
    }

    fn report(&self, pod: &Value, process: &mut Running) {
        let status = match process.child.as_mut().and_then(|child| child.try_wait().unwrap()) {
            Some(exit) if pod["spec"]["restartPolicy"] == "Never" => {
                let container = json!({
                    "name": pod["spec"]["containers"][0]["name"], "image": "", "imageID": "",
                    "ready": false, "restartCount": 0,
                    "state": {"terminated": {"exitCode": exit.code().unwrap_or(137)}},
                });
                let phase = if exit.success() { "Succeeded" } else { "Failed" };
                json!({"phase": phase, "containerStatuses": [container]})
            }
            Some(_) => {
                process.child = self.start(pod);
                return;
            }
            None => {
                let ready = if process.child.is_none() || self.passes_probes(pod) {
                    "True"
                } else {
                    "False"
                };
                json!({"phase": "Running", "conditions": [{"type": "Ready", "status": ready}]})
            }
        };
        if status != process.reported {
            let (name, patch) = (
                text(&pod["metadata"]["name"]),
                json!({"metadata": {"uid": process.uid}, "status": status}),
            );
            let arguments =
                format!("patch pod {name} --subresource=status --type=merge -p {patch}");
            if try_output(self.plane.tool("kubectl", self.namespace, &arguments)).is_ok() {
                process.reported = status;
            }
        }
    }

    fn passes_probes(&self, pod: &Value) -> bool {
        let (container, host) =
            (&pod["spec"]["containers"][0], self.host(text(&pod["metadata"]["name"])));
        ["startupProbe", "livenessProbe", "readinessProbe"]
            .iter()
            .filter_map(|name| container.get(name))
            .all(|probe| {
                let Some(get) = probe.get("httpGet") else {
                    return TcpStream::connect(format!("{host}:{}", probe["tcpSocket"]["port"]))
                        .is_ok();
                };
                let port = items(&container["ports"])
                    .iter()
                    .find(|port| port["name"] == get["port"])
                    .unwrap();
                http_get(&format!("{host}:{}", port["containerPort"]), text(&get["path"])).is_some()
            })
    }

    /// What `kubectl exec` would run.
    pub(super) fn command(&self, pod: &Value, words: &[&str]) -> Command {
        let (container, name) = (&pod["spec"]["containers"][0], text(&pod["metadata"]["name"]));
        let mounts: Vec<_> = (items(&container["volumeMounts"]).iter())
            .map(|mount| (text(&mount["mountPath"]), self.volume(pod, &mount["name"])))
            .chain([("/opt/noetl", PathBuf::from("/dev/null"))])
            .collect();
        let secrets = self.plane.get(self.namespace, "secrets noetl-generated");
        let mut env = BTreeMap::new();
        let expand = |text: &str, env: &BTreeMap<&str, String>| {
            env.iter().fold(text.to_owned(), |text, (name, value)| {
                text.replace(&format!("$({name})"), value)
            })
        };
        for variable in items(&container["env"]) {
            let from = &variable["valueFrom"];
            let value = if let Some(key) = from.get("secretKeyRef") {
                let encoded = text(&secrets["data"][text(&key["key"])]);
                String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap()).unwrap()
            } else if from["fieldRef"]["fieldPath"] == "metadata.name" {
                name.to_owned()
            } else {
                expand(text(&variable["value"]), &env)
            };
            env.insert(text(&variable["name"]), value);
        }
        for provider in ["S3", "GCS"] {
            let has = |setting| env.contains_key(&*format!("NOETL_{provider}_{setting}"));
            assert!(has("ENDPOINT") || !has("BUCKET"), "{name} would reach the real {provider}");
        }
        let local = |text: &str| self.localise(text, name, &mounts);
        let mut command = Command::new(if words[0].starts_with("noetl") {
            binary(words[0])
        } else {
            program(words[0])
        });
        command.args(words[1..].iter().map(|word| local(&expand(word, &env))));
        command.env_clear().envs(env.iter().map(|(name, value)| (name, local(value))));
        let path = format!("{}:/usr/bin:/bin", program("minio").parent().unwrap().display());
        command.env("PATH", path).current_dir(self.folder("root"));
        command
    }

    fn localise(&self, text: &str, pod: &str, mounts: &[(&str, PathBuf)]) -> String {
        let domain = format!(".{}.svc", self.namespace);
        let text = text.replace(
            &format!("noetl-postgres{domain}:5432"),
            &format!("127.0.0.1:{}", self.postgres.port()),
        );
        let is_separator = |c| " =,:@".contains(c);
        let words = text.split_inclusive(is_separator).map(|word| {
            let bare = word.trim_end_matches(is_separator).trim_start_matches("//");
            if let Some(names) = bare.strip_suffix(&domain) {
                // A pod's own name, or that of a Service with one pod.
                let pod =
                    names.split_once('.').map_or(format!("{names}-0"), |(pod, _)| pod.to_owned());
                word.replace(bare, &self.host(&pod))
            } else if let Some((path, folder)) =
                mounts.iter().find(|(path, _)| word.starts_with(path))
            {
                word.replacen(path, &folder.to_string_lossy(), 1)
            } else {
                word.replace("0.0.0.0", &self.host(pod))
            }
        });
        words.collect()
    }

    fn host(&self, pod: &str) -> String {
        let mut hosts = self.hosts.lock().unwrap();
        let index = hosts.iter().position(|known| known == pod).unwrap_or_else(|| {
            hosts.push(pod.to_owned());
            hosts.len() - 1
        });
        format!("{}.{}", self.network, index + 1)
    }

    fn volume(&self, pod: &Value, name: &Value) -> PathBuf {
        let volume =
            items(&pod["spec"]["volumes"]).iter().find(|volume| volume["name"] == *name).unwrap();
        if let Some(claim) = volume["persistentVolumeClaim"]["claimName"].as_str() {
            // It must exist, though no provisioner here can bind it.
            self.plane.kubectl(self.namespace, &format!("get persistentvolumeclaim {claim}"));
            return self.folder(claim);
        }
        let folder = self.folder(&format!("{}-{}", text(&pod["metadata"]["uid"]), text(name)));
        if let Some(map) = volume["configMap"]["name"].as_str() {
            for (file, contents) in
                self.plane.get(self.namespace, &format!("configmap {map}"))["data"]
                    .as_object()
                    .unwrap()
            {
                fs::write(folder.join(file), text(contents)).unwrap();
            }
        }
        folder
    }

    fn folder(&self, name: &str) -> PathBuf {
        let folder = self.plane.folder.dir().join(self.namespace).join(name);
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    pub(super) fn print_logs(&self) {
        for log in fs::read_dir(self.folder("logs")).unwrap().flatten() {
            let text = fs::read_to_string(log.path()).unwrap_or_default();
            let lines: Vec<_> = text.lines().collect();
            eprintln!(
                "{:?}:\n{}",
                log.file_name(),
                lines[lines.len().saturating_sub(15)..].join("\n")
            );
        }
    }
}

impl Running {
    /// Sends SIGTERM once, and says whether the process has ended.
    fn terminate(&mut self) -> bool {
        let Some(child) = &mut self.child else { return true };
        let ended = child.try_wait().unwrap().is_some();
        if !ended && !std::mem::replace(&mut self.stopping, true) {
            // SAFETY: the child has not been reaped, so the id is still its own.
            unsafe { libc::kill(child.id() as i32, libc::SIGTERM) };
        }
        ended
    }
}
