//! HTTP servers on loopback for playbooks to call.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    sync::{Arc, Mutex},
    thread,
};

use noetl_testkit::{Noetl, Process, free_port, http_status, in_repository};

#[derive(Clone, Debug)]
pub(crate) struct Call {
    /// With its query.
    pub path: String,
    pub idempotency_key: String,
    pub body: String,
}

/// Answers each path as it was last told to, and any other with 404.
pub(crate) struct Api {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    answers: HashMap<String, (u16, String)>,
    calls: Vec<Call>,
    /// A request whose body has this gets 422.
    refused: Option<String>,
}

impl Api {
    pub(crate) fn start(pages: &[(&str, &str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let api = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
        };
        pages.iter().for_each(|(path, body)| api.answer(path, 200, body));
        let state = api.state.clone();
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                serve(&connection, &state);
            }
        });
        api
    }

    pub(crate) fn answer(&self, path: &str, status: u16, body: &str) {
        self.state.lock().unwrap().answers.insert(path.to_owned(), (status, body.to_owned()));
    }

    pub(crate) fn refuse(&self, part: Option<&str>) {
        self.state.lock().unwrap().refused = part.map(str::to_owned);
    }

    pub(crate) fn calls(&self) -> Vec<Call> {
        self.state.lock().unwrap().calls.clone()
    }

    /// The paths asked for since this was last called, sorted.
    pub(crate) fn take_paths(&self) -> String {
        let mut paths: Vec<_> =
            self.state.lock().unwrap().calls.drain(..).map(|c| c.path).collect();
        paths.sort();
        paths.join(" ")
    }
}

fn serve(mut connection: &TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut reader = BufReader::new(connection);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |name| head.iter().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    let mut body = vec![0; header("content-length: ").parse().unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let path = head.first()?.split(' ').nth(1)?.to_owned();
    let mut state = state.lock().unwrap();
    let body = String::from_utf8(body).ok()?;
    let refusal = state.refused.as_ref().filter(|part| body.contains(*part));
    let answer = refusal.map(|_| (422, "no".into())).or(state.answers.get(&path).cloned());
    let (status, answer) = answer.unwrap_or((404, "unknown".into()));
    let idempotency_key = header("idempotency-key: ").to_owned();
    state.calls.push(Call { path, idempotency_key, body });
    let headers = format!("connection: close\r\ncontent-length: {}", answer.len());
    connection.write_all(format!("HTTP/1.1 {status} \r\n{headers}\r\n\r\n{answer}").as_bytes()).ok()
}

/// An example's own mock API.
pub(super) struct Mock {
    pub port: u16,
    pub process: Process,
}

impl Mock {
    pub(super) fn start(noetl: &Noetl, example: &str, arguments: &[&str]) -> Self {
        let port = free_port();
        let mut command = Command::new(in_repository(&format!("examples/{example}/mock_api.py")));
        command.args(["--port", &port.to_string()]).args(arguments);
        let mut process = Process::start(command, &noetl.dir().join("mock.log"));
        process.wait_until("the mock API", || http_status(port, "/calls").is_some());
        Self { port, process }
    }

    pub(super) fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// For `--set`.
    pub(super) fn setting(&self) -> String {
        format!("api_url={}", self.url())
    }

    pub(super) fn calls(&self) -> u32 {
        let mut connection = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        connection.write_all(b"GET /calls HTTP/1.1\r\n\r\n").unwrap();
        connection.shutdown(std::net::Shutdown::Write).unwrap();
        std::io::read_to_string(connection).unwrap().lines().last().unwrap().parse().unwrap()
    }
}
