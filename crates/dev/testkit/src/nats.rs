//! A stock NATS server with JetStream.

use std::{io::Read, net::TcpStream, process::Command, sync::Mutex};

use tempfile::TempDir;

use crate::{Process, free_port, owned, program};

pub struct Nats {
    process: Mutex<Option<Process>>,
    port: u16,
    dir: TempDir,
}

impl Nats {
    pub fn start() -> Self {
        let dir = tempfile::Builder::new().prefix("noetl-nats-").tempdir().unwrap();
        let server = Self { process: Mutex::new(None), port: free_port(), dir };
        server.restart();
        server
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    pub fn env(&self) -> Vec<(String, String)> {
        owned(&[("NATS_URL", &self.url())])
    }

    /// `kill -9`.
    pub fn stop(&self) {
        self.process.lock().unwrap().take();
    }

    /// Starts it again on the same port and data, stopping it first if it runs.
    pub fn restart(&self) {
        self.stop();
        let mut command = Command::new(program("nats-server"));
        command.args(["-js", "-a", "127.0.0.1", "-p", &self.port.to_string(), "-sd"]);
        command.arg(self.dir.path());
        let mut process = Process::start(command, &self.dir.path().join("log"));
        process.wait_until("NATS", || {
            let socket = TcpStream::connect(("127.0.0.1", self.port));
            socket.and_then(|mut socket| socket.read_exact(&mut [0; 4])).is_ok()
        });
        *self.process.lock().unwrap() = Some(process);
    }
}
