//! NoETL's own binaries, run as a user runs them: in a folder, with settings in the environment.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use tempfile::TempDir;

use crate::{Process, free_port, http_status, spawn};

/// One of the four binaries, from the same build as this test or benchmark.
pub fn binary(name: &str) -> PathBuf {
    let own = env::current_exe().unwrap();
    let found =
        own.ancestors().skip(1).take(2).map(|dir| dir.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("`{name}` is not built: `ci/dev test` builds it"))
}

/// A path in the checkout.
pub fn in_repository(path: &str) -> PathBuf {
    let here = env::current_dir().unwrap();
    let root = here.ancestors().find(|dir| dir.join("ci/dev").is_file());
    root.expect("tests and benchmarks run inside the checkout").join(path)
}

/// How a command ended. The code is -1 after a signal.
#[derive(Debug)]
pub struct Finished {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// A temporary working folder, whose `.noetl` is the data directory.
pub struct Noetl {
    dir: TempDir,
    env: Vec<(String, String)>,
    logs: AtomicUsize,
    /// The folder of another release's binaries, to run in place of this build's.
    pub release: Option<PathBuf>,
}

impl Default for Noetl {
    fn default() -> Self {
        Self::new()
    }
}

impl Noetl {
    pub fn new() -> Self {
        let dir = TempDir::with_prefix("noetl-").unwrap();
        let env = vec![("NOETL_FILE_ROOT".to_owned(), dir.path().display().to_string())];
        Self { dir, env, logs: AtomicUsize::new(0), release: None }
    }

    /// Sets a variable for every command from now on.
    pub fn set(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.env.push((name.to_owned(), value.to_string()));
        self
    }

    pub fn with(mut self, variables: Vec<(String, String)>) -> Self {
        self.env.extend(variables);
        self
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    /// Writes a file at once, so that a poll never sees half of it.
    pub fn replace(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::rename(self.write("next", contents), self.dir().join(name)).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir().join(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// None of the caller's own NoETL, NATS or cloud settings reach it.
    pub fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let released = self.release.as_ref().map(|folder| folder.join(program));
        let mut command = Command::new(released.unwrap_or_else(|| binary(program)));
        let is_setting = |name: &str| {
            ["NOETL_", "NATS_", "AWS_", "GOOGLE_", "OTEL_"]
                .iter()
                .any(|start| name.starts_with(start))
                && name != "NOETL_DUCKDB_LIBRARY"
        };
        for (name, _) in env::vars().filter(|(name, _)| is_setting(name)) {
            command.env_remove(name);
        }
        command.args(arguments).current_dir(self.dir()).envs(self.env.iter().cloned());
        command
    }

    /// Runs `noetl` to its end.
    pub fn try_cli(&self, arguments: &[&str]) -> Finished {
        let mut command = self.command("noetl", arguments);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let output = spawn(command).wait_with_output().unwrap();
        Finished {
            code: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// The output of a `noetl` command that must succeed.
    pub fn cli(&self, arguments: &[&str]) -> String {
        let Finished { code, stdout, stderr } = self.try_cli(arguments);
        assert_eq!(code, 0, "noetl {arguments:?} failed:\n{stderr}");
        stdout
    }

    /// The error of a `noetl` command that must exit with this code.
    pub fn fails(&self, code: i32, arguments: &[&str]) -> String {
        let finished = self.try_cli(arguments);
        assert_eq!(finished.code, code, "noetl {arguments:?}:\n{}", finished.stderr);
        finished.stderr
    }

    /// A query's rows as CSV lines, with no header.
    pub fn sql(&self, query: &str) -> Vec<String> {
        self.cli(&["sql", query, "--format", "csv"]).lines().skip(1).map(str::to_owned).collect()
    }

    /// The lines of `noetl status` of one kind.
    pub fn status(&self, kind: &str) -> Vec<serde_json::Value> {
        let lines = self.try_cli(&["status", "--format", "json"]).stdout;
        let objects =
            lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        objects.filter(|object| object["kind"] == kind).collect()
    }

    /// The place of meta's leader among its members, whose ids start at 1.
    pub fn leader(&self) -> usize {
        let mut leader = None;
        crate::wait_until("a leader", || {
            leader = self.status("member").into_iter().find(|member| member["role"] == "leader");
            leader.is_some()
        });
        leader.unwrap()["id"].as_u64().unwrap() as usize - 1
    }

    /// Starts one of the binaries in the background, with a log file of its own.
    pub fn start(&self, program: &str, arguments: &[&str]) -> Process {
        let log = format!("{program}-{}.log", self.logs.fetch_add(1, Relaxed));
        Process::start(self.command(program, arguments), &self.dir().join(log))
    }

    /// `noetl serve` on the data directory.
    pub fn serve(&self) -> Server {
        let mut server = Server::on_free_ports();
        self.restart(&mut server);
        server
    }

    /// `kill -9` on a `noetl serve`, if it runs, and the same command again.
    pub fn restart(&self, server: &mut Server) {
        server.processes.clear();
        let (http, pg) = (loopback(server.http_port), loopback(server.pg_port));
        let arguments =
            ["serve", "--listen", &server.address, "--http-listen", &http, "--pg-listen", &pg];
        server.processes.push(ready(self.start("noetl", &arguments), server.http_port));
    }

    /// One meta, then a compactor, then workers, as processes of their own on the data directory.
    /// The server's HTTP and SQL ports are the first worker's.
    pub fn cluster(&self, workers: usize) -> Server {
        let mut server = Server::on_free_ports();
        let meta = server.address.clone();
        let role = |program: &str, arguments: &[&str], port: u16| {
            ready(
                self.start(program, &[arguments, &["--http-listen", &loopback(port)]].concat()),
                port,
            )
        };
        server.processes.push(role("noetl-meta", &["--id", "1", "--listen", &meta], free_port()));
        server.processes.push(role("noetl-compactor", &["--meta", &meta], free_port()));
        for index in 0..workers {
            let (http, pg) = if index == 0 {
                (server.http_port, server.pg_port)
            } else {
                (free_port(), free_port())
            };
            let (listen, pg) = (loopback(free_port()), loopback(pg));
            server.processes.push(role(
                "noetl-worker",
                &["--meta", &meta, "--listen", &listen, "--pg-listen", &pg],
                http,
            ));
        }
        server
    }
}

/// NoETL, listening. Dropping it is `kill -9`.
pub struct Server {
    /// Meta's, for `--server`.
    pub address: String,
    pub http_port: u16,
    pub pg_port: u16,
    pub processes: Vec<Process>,
}

impl Server {
    fn on_free_ports() -> Self {
        Self {
            address: loopback(free_port()),
            http_port: free_port(),
            pg_port: free_port(),
            processes: Vec::new(),
        }
    }

    /// For Postgres clients.
    pub fn url(&self) -> String {
        format!("postgresql://root@127.0.0.1:{}/dev", self.pg_port)
    }

    pub fn log(&self) -> String {
        self.processes.iter().map(Process::log).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}

fn loopback(port: u16) -> String {
    format!("127.0.0.1:{port}")
}

fn ready(mut process: Process, http_port: u16) -> Process {
    process.wait_until("NoETL to be ready", || http_status(http_port, "/readyz") == Some(200));
    process
}
