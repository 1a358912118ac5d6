//! Three meta members, three workers and a compactor, each a process with a disk of its own.

use std::{fs, ops::Range, path::PathBuf};

use crate::{Network, Noetl, Process, free_port, http_status};

/// The nodes' numbers.
pub const METAS: Range<usize> = 0..3;
pub const WORKERS: Range<usize> = 3..6;
pub const COMPACTOR: usize = 6;

struct Node {
    name: String,
    program: &'static str,
    arguments: Vec<String>,
    http_port: u16,
    pg_port: u16,
    process: Option<Process>,
}

/// Dropping it is `kill -9`.
pub struct Cluster {
    nodes: Vec<Node>,
    /// Set to use the cluster.
    pub noetl: Noetl,
    network: Option<Network>,
}

fn loopback(port: u16) -> String {
    format!("127.0.0.1:{port}")
}

impl Cluster {
    /// With a network, all gRPC goes through its proxies.
    pub fn start(mut noetl: Noetl, network: Option<Network>) -> Self {
        let ports: Vec<_> = (0..COMPACTOR).map(|_| free_port()).collect();
        let front =
            |node: usize| network.as_ref().map_or(ports[node], |net| net.proxy(node, ports[node]));
        let addresses: Vec<_> = (0..COMPACTOR).map(front).map(loopback).collect();
        let meta = addresses[METAS].join(",");
        let peers: Vec<_> = METAS.map(|node| format!("{}={}", node + 1, addresses[node])).collect();

        let nodes = (0..=COMPACTOR).map(|node| {
            let (http_port, pg_port) = (free_port(), free_port());
            let (role, program, own) = if METAS.contains(&node) {
                let (id, listen, peers) = (node + 1, loopback(ports[node]), peers.join(","));
                ("meta", "noetl-meta", format!("--id {id} --listen {listen} --peers {peers}"))
            } else if WORKERS.contains(&node) {
                let (listen, advertise, pg) =
                    (loopback(ports[node]), &addresses[node], loopback(pg_port));
                let own = format!("--listen {listen} --advertise {advertise} --pg-listen {pg}");
                ("worker", "noetl-worker", format!("--name worker-{node} --meta {meta} {own}"))
            } else {
                ("compactor", "noetl-compactor", format!("--meta {meta}"))
            };
            let name = format!("{role}-{node}");
            let arguments =
                format!("{own} --data-dir {name} --http-listen {}", loopback(http_port));
            let arguments = arguments.split(' ').map(str::to_owned).collect();
            Node { name, program, arguments, http_port, pg_port, process: None }
        });
        let nodes = nodes.collect();
        let objects = noetl.dir().join("objects");
        noetl.set("NOETL_OBJECT_DIR", objects.display()).set("NOETL_SERVER", &meta);
        let mut cluster = Self { nodes, noetl, network };
        cluster.revive();
        cluster
    }

    pub fn network(&self) -> &Network {
        self.network.as_ref().expect("the cluster was started with a network")
    }

    /// Starts or thaws a node, and does not wait for it.
    pub fn launch(&mut self, index: usize) {
        let log = self.log_path(index);
        let node = &mut self.nodes[index];
        let arguments: Vec<_> = node.arguments.iter().map(String::as_str).collect();
        let start = || Process::start(self.noetl.command(node.program, &arguments), &log);
        let process = node.process.get_or_insert_with(start);
        process.signal(libc::SIGCONT);
        self.network.iter().for_each(|network| network.set_process(index, process.id()));
    }

    pub fn is_ready(&self, node: usize) -> bool {
        http_status(self.nodes[node].http_port, "/readyz") == Some(200)
    }

    /// Starts or thaws every node, and waits until each is ready.
    pub fn revive(&mut self) {
        (0..self.nodes.len()).for_each(|node| self.launch(node));
        for Node { name, http_port, process, .. } in &mut self.nodes {
            let ready = || http_status(*http_port, "/readyz") == Some(200);
            process.as_mut().unwrap().wait_until(&format!("{name} to be ready"), ready);
        }
    }

    /// Sends a signal that ends the process, and waits for that.
    pub fn stop(&mut self, node: usize, signal: i32) {
        if let Some(mut process) = self.nodes[node].process.take() {
            process.stop(signal);
        }
    }

    pub fn freeze(&mut self, node: usize) {
        self.nodes[node].process.iter_mut().for_each(|process| process.signal(libc::SIGSTOP));
    }

    /// Kills the node and deletes its disk.
    pub fn wipe(&mut self, node: usize) {
        self.stop(node, libc::SIGKILL);
        fs::remove_dir_all(self.noetl.dir().join(&self.nodes[node].name)).unwrap();
    }

    /// A worker's address for Postgres clients.
    pub fn url(&self, worker: usize) -> String {
        format!("postgresql://root@{}/dev", loopback(self.nodes[worker].pg_port))
    }

    pub fn log(&self, node: usize) -> String {
        fs::read_to_string(self.log_path(node)).unwrap_or_default()
    }

    fn log_path(&self, node: usize) -> PathBuf {
        self.noetl.dir().join(format!("{}.log", self.nodes[node].name))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for node in (0..self.nodes.len()).filter(|_| std::thread::panicking()) {
            let log = self.log(node);
            let lines: Vec<_> = log.lines().collect();
            let last = lines[lines.len().saturating_sub(20)..].join("\n");
            eprintln!("the end of {}'s log:\n{last}", self.nodes[node].name);
        }
    }
}
