//! The campaign on `deploy/compose.yaml`, with a third worker. Packets are dropped by iptables,
//! and the kernel kills for memory.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use noetl_testkit::{
    COMPACTOR, METAS, Noetl, WORKERS,
    docker::{self, Container, SERVERS, docker},
    free_port, in_repository, needs, output, program, try_output, wait_until,
};
use rand::{rngs::StdRng, seq::SliceRandom};
use serde_json::json;

use super::{Campaign, Fault, Fault::*, Site, Victim::*, next_worker};

/// By node.
const SERVICES: [&str; 9] = [
    "meta",
    "meta-2",
    "meta-3",
    "worker-1",
    "worker-2",
    "worker-3",
    "compactor",
    "store",
    "postgres",
];
const POSTGRES: usize = 8;
const PASSWORD: &str = "a-password-for-tests";

const FAULTS: [Fault; 20] = [
    NewAddress(Leader),
    OutOfMemory(Worker),
    Partition(Follower),
    BrokenLink,
    NewAddress(Worker),
    Partition(Leader),
    Partition(Worker),
    Partition(Store),
    NewAddress(Store),
    NewAddress(Follower),
    OutOfMemory(Leader),
    OutOfMemory(Compactor),
    Kill(Everyone),
    NewAddress(Everyone),
    Wipe(Leader),
    Wipe(Worker),
    Freeze(Leader),
    KillDuringEdit(Worker),
    ScaleDuringBackfill,
    SinkTargetDown,
];

struct Containers {
    noetl: Noetl,
    project: String,
    /// On loopback, by node.
    ports: Vec<u16>,
    cut: Vec<usize>,
    frozen: Vec<usize>,
    /// Each keeps an address that a node had, so that the node gets another.
    placeholders: Vec<Container>,
}

impl Containers {
    fn start(random: &mut StdRng) -> Self {
        docker::build_images(&["servers"]);
        let ports: Vec<_> = SERVICES.iter().map(|_| free_port()).collect();
        let members: Vec<_> = METAS.map(|node| format!("127.0.0.1:{}", ports[node])).collect();
        let mut noetl = Noetl::new();
        noetl.set("NOETL_SERVER", members.join(",")).set("NOETL_API_TOKEN", PASSWORD);
        fs::set_permissions(noetl.dir(), fs::Permissions::from_mode(0o755)).unwrap();
        let (project, (cut, frozen, placeholders)) =
            (format!("noetl-test-{}", ports[0]), Default::default());
        let site = Self { noetl, project, ports, cut, frozen, placeholders };
        site.noetl.write("override.yaml", site.overrides());

        // In any order, and with no second try from Docker.
        output(site.compose(&["create"]));
        let mut order: Vec<_> = SERVICES.iter().chain(&["nats"]).collect();
        order.shuffle(random);
        order.sort_by_key(|service| **service == "store");
        order.iter().for_each(|service| _ = docker(&["start", &site.name(service)]));
        wait_until("the workers", || site.noetl.status("worker").len() == WORKERS.len());
        for service in order {
            assert_eq!(docker::inspect(&site.name(service), ".RestartCount"), "0", "{service}");
        }
        site
    }

    fn overrides(&self) -> String {
        let folder = self.noetl.dir().display();
        let base = in_repository("deploy/compose.yaml");
        let mut text =
            format!("volumes: {{worker-3: {{}}}}\nservices:\n  nats: {{image: '{SERVERS}'}}\n");
        for (node, service) in SERVICES.iter().enumerate() {
            let mut own = json!({"image": SERVERS, "pull_policy": "never"});
            if node <= COMPACTOR {
                own["image"] = docker::image().into();
                own["mem_limit"] = "1g".into();
                own["memswap_limit"] = "1g".into();
                own["volumes"] = json!([format!("{folder}:{folder}:ro")]);
                own["environment"] =
                    json!({"NOETL_PARALLELISM": "1", "NOETL_FILE_ROOT": folder.to_string()});
            }
            text += &format!("  {service}:\n");
            if *service == "worker-3" {
                own["extends"] = json!({"file": base, "service": "compactor"});
                own["command"] =
                    "noetl-worker --listen=0.0.0.0:5688 --advertise=worker-3:5688".into();
                own["volumes"].as_array_mut().unwrap().push("worker-3:/opt/noetl/data".into());
            }
            own.as_object()
                .unwrap()
                .iter()
                .for_each(|(key, value)| text += &format!("    {key}: {value}\n"));
            let inner = match node {
                POSTGRES => 5432,
                _ if WORKERS.contains(&node) => 4566,
                _ => 5690,
            };
            text += &format!("    ports: !override ['127.0.0.1:{}:{inner}']\n", self.ports[node]);
        }
        text
    }

    fn compose(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(program("docker-compose"));
        command
            .args(["--project-name", &self.project, "--file"])
            .arg(in_repository("deploy/compose.yaml"));
        command.arg("--file").arg(self.noetl.dir().join("override.yaml")).args(arguments);
        command.env("NOETL_API_TOKEN", PASSWORD).env("SERVICE_PASSWORD", PASSWORD);
        command
    }

    fn name(&self, service: &str) -> String {
        format!("{}-{service}-1", self.project)
    }

    fn address(&self, node: usize) -> String {
        docker::inspect(
            &self.name(SERVICES[node]),
            "range .NetworkSettings.Networks}}{{.IPAddress}}{{end",
        )
    }

    /// Runs a script in a node's network namespace.
    fn in_network_of(&self, node: usize, script: &str) {
        let network = format!("--network=container:{}", self.name(SERVICES[node]));
        docker(&["run", "--rm", "--cap-add=NET_ADMIN", &network, SERVERS, "sh", "-ec", script]);
    }

    /// Clients on this machine still reach it.
    fn cut(&mut self, node: usize, from: impl Iterator<Item = usize>) {
        let from: Vec<_> =
            from.filter(|other| *other != node).map(|other| self.address(other)).collect();
        let from = from.join(",");
        self.in_network_of(
            node,
            &format!("iptables -A INPUT -s {from} -j DROP; iptables -A OUTPUT -d {from} -j DROP"),
        );
        self.cut.push(node);
    }
}

impl Site for Containers {
    fn noetl(&self) -> &Noetl {
        &self.noetl
    }

    fn urls(&self) -> Vec<String> {
        let url = |node| format!("postgresql://root:{PASSWORD}@127.0.0.1:{}/dev", self.ports[node]);
        WORKERS.map(|node: usize| url(node)).collect()
    }

    fn target(&self) -> String {
        format!("postgresql://postgres:{PASSWORD}@127.0.0.1:{}/postgres", self.ports[POSTGRES])
    }

    fn inflict(&mut self, fault: Fault, node: usize, _: &mut StdRng) {
        let name = self.name(SERVICES[node]);
        match fault {
            Kill(_) | KillDuringEdit(_) => drop(docker(&["kill", &name])),
            ScaleDuringBackfill => drop(docker(&["stop", &name])),
            SinkTargetDown => drop(docker(&["kill", &self.name("postgres")])),
            Freeze(_) => {
                docker(&["pause", &name]);
                self.frozen.push(node);
            }
            Partition(_) => self.cut(node, 0..SERVICES.len()),
            BrokenLink => self.cut(node, [next_worker(node)].into_iter()),
            Wipe(_) => {
                docker(&["rm", "--force", &name]);
                docker(&["volume", "rm", &format!("{}_{}", self.project, SERVICES[node])]);
            }
            NewAddress(_) => {
                // With no farewell, so that its peers' connections to the old address stay open.
                let (old, network) = (self.address(node), format!("{}_default", self.project));
                docker(&["network", "disconnect", &network, &name]);
                docker(&["rm", "--force", &name]);
                let keep = ["--network", &network, "--cap-add=NET_ADMIN", SERVERS];
                let silent = ["sh", "-c", "iptables -P INPUT DROP; sleep infinity"];
                let placeholder = Container::run(&[&keep[..], &silent].concat());
                let taken =
                    placeholder.inspect("range .NetworkSettings.Networks}}{{.IPAddress}}{{end");
                assert_eq!(taken, old);
                self.placeholders.push(placeholder);
            }
            OutOfMemory(_) => {
                let restarts = docker::inspect(&name, ".RestartCount");
                let fill = "echo 1000 >/proc/1/oom_score_adj; tail /dev/zero";
                wait_until("the kernel to kill it", || {
                    _ = try_output(docker::command(&["exec", &name, "sh", "-c", fill]));
                    docker::inspect(&name, ".RestartCount") != restarts
                });
            }
            StoreErrors | StoreDelays => unreachable!("{fault:?} needs a proxy"),
        }
    }

    fn mend(&mut self) {
        for node in std::mem::take(&mut self.cut) {
            self.in_network_of(node, "iptables -F INPUT; iptables -F OUTPUT");
        }
        for node in std::mem::take(&mut self.frozen) {
            docker(&["unpause", &self.name(SERVICES[node])]);
        }
        output(self.compose(&["up", "--detach", "--no-build", "--no-recreate"]));
    }
}

impl Drop for Containers {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", try_output(self.compose(&["logs", "--tail=25"])).unwrap_or_default());
        }
        self.placeholders.clear();
        _ = try_output(self.compose(&["down", "--volumes", "--timeout=0"]));
    }
}

#[test]
fn the_books_stay_right_in_containers() {
    needs!("docker", "docker-compose");
    let site = Containers::start(&mut rand::SeedableRng::seed_from_u64(1));
    Campaign::run(site, &FAULTS, 3);
}
