//! A client of the Postgres protocol for what drivers hide: portals, warnings and cancel requests.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

pub(super) struct RawClient {
    socket: TcpStream,
    /// The process id and the secret.
    key: Vec<u8>,
}

/// What the server sent until it was ready again, or closed the connection.
#[derive(Debug, Default)]
pub(super) struct Answer {
    /// The first value of each row.
    pub values: Vec<String>,
    pub warnings: Vec<String>,
    /// The SQLSTATE, or nothing.
    pub error: String,
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

fn field(report: &[u8], code: u8) -> String {
    let found = report.split(|byte| *byte == 0).find(|field| field.first() == Some(&code));
    String::from_utf8_lossy(&found.unwrap()[1..]).into_owned()
}

impl RawClient {
    /// The URL has a user and a database, and needs no password.
    pub(super) fn connect(url: &str) -> Self {
        let (user, place) = url.strip_prefix("postgresql://").unwrap().split_once('@').unwrap();
        let (address, database) = place.split_once('/').unwrap();
        let mut socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let startup = format!("\0\x03\0\0user\0{user}\0database\0{database}\0\0");
        socket.write_all(&framed(startup.as_bytes())).unwrap();
        let mut client = Self { socket, key: Vec::new() };
        assert_eq!(client.answer().error, "");
        client
    }

    fn send(&mut self, kind: u8, body: &[u8]) {
        self.socket.write_all(&[&[kind][..], &framed(body)].concat()).unwrap();
    }

    pub(super) fn answer(&mut self) -> Answer {
        let (mut answer, mut header) = (Answer::default(), [0; 5]);
        while self.socket.read_exact(&mut header).is_ok() {
            let [kind, length @ ..] = header;
            let mut body = vec![0; u32::from_be_bytes(length) as usize - 4];
            self.socket.read_exact(&mut body).unwrap();
            match kind {
                b'Z' => break,
                b'K' => self.key = body,
                b'E' => answer.error = field(&body, b'C'),
                b'N' if field(&body, b'S') == "WARNING" => answer.warnings.push(field(&body, b'M')),
                b'D' => {
                    let length = i32::from_be_bytes(body[2..6].try_into().unwrap()).max(0) as usize;
                    answer.values.push(String::from_utf8_lossy(&body[6..6 + length]).into_owned());
                }
                _ => {}
            }
        }
        answer
    }

    /// Sends a simple query, and does not wait for it.
    pub(super) fn start(&mut self, sql: &str) {
        self.send(b'Q', format!("{sql}\0").as_bytes());
    }

    pub(super) fn run(&mut self, sql: &str) -> Answer {
        self.start(sql);
        self.answer()
    }

    /// Binds the portal `p`.
    pub(super) fn open_portal(&mut self, sql: &str) {
        self.send(b'P', format!("\0{sql}\0\0\0").as_bytes());
        self.send(b'B', b"p\0\0\0\0\0\0\0\0");
    }

    /// This many more rows of the portal, or with 0 all.
    pub(super) fn fetch(&mut self, rows: u32) -> Answer {
        self.send(b'E', &[&b"p\0"[..], &rows.to_be_bytes()].concat());
        self.send(b'S', b"");
        self.answer()
    }

    pub(super) fn cancel(&self) {
        let request = [&80_877_102_u32.to_be_bytes()[..], &self.key].concat();
        let mut socket = TcpStream::connect(self.socket.peer_addr().unwrap()).unwrap();
        socket.write_all(&framed(&request)).unwrap();
        socket.read_to_end(&mut Vec::new()).unwrap();
    }
}
