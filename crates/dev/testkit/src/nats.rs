//! A stock NATS server with JetStream.

use std::{io::Read, net::TcpStream, process::Command, sync::Mutex};

use async_nats::jetstream::{self, consumer::pull, stream};
use futures::{StreamExt, TryStreamExt};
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

    /// Works on a connection of its own.
    pub fn with<T>(&self, work: impl AsyncFnOnce(jetstream::Context) -> T) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            work(jetstream::new(async_nats::connect(self.url()).await.unwrap())).await
        })
    }

    /// A stream of the subject `name`, and of those under it.
    pub fn create_stream(&self, name: &str, config: stream::Config) {
        let subjects = vec![name.to_owned(), format!("{name}.>")];
        let config = stream::Config { name: name.to_owned(), subjects, ..config };
        self.with(async |jetstream| drop(jetstream.create_stream(config).await.unwrap()));
    }

    /// Returns once the server has stored them all.
    pub fn publish<P: Into<Vec<u8>>>(&self, subject: &str, payloads: impl IntoIterator<Item = P>) {
        self.with(async |jetstream| {
            let mut payloads = payloads.into_iter().peekable();
            while payloads.peek().is_some() {
                let mut acks = Vec::new();
                for payload in payloads.by_ref().take(2000) {
                    acks.push(
                        jetstream.publish(subject.to_owned(), payload.into().into()).await.unwrap(),
                    );
                }
                for ack in acks {
                    ack.await.unwrap();
                }
            }
        });
    }

    /// The subject and the text of each message that a stream has.
    pub fn messages(&self, name: &str) -> Vec<(String, String)> {
        self.with(async |jetstream| {
            let stream = jetstream.get_stream(name).await.unwrap();
            let count = stream.cached_info().state.messages as usize;
            let consumer = stream.create_consumer(pull::OrderedConfig::default()).await.unwrap();
            let shown = |own: jetstream::Message| {
                (own.subject.to_string(), String::from_utf8_lossy(&own.payload).into_owned())
            };
            consumer
                .messages()
                .await
                .unwrap()
                .take(count)
                .map_ok(shown)
                .try_collect()
                .await
                .unwrap()
        })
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
