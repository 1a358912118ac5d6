//! A SASL login. The mock cluster takes none, so a proxy in front of it asks for one.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
};

use serde_json::json;

use super::{
    RUN, into_table,
    kafka::{Kafka, TOOL},
    numbered, run_and_read,
};
use crate::assert_has;

const SASL_HANDSHAKE: u8 = 17;
const API_VERSIONS: u8 = 18;
const SASL_AUTHENTICATE: u8 = 36;
const AUTHENTICATION_FAILED: u8 = 58;

fn receive(socket: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    socket.read_exact(&mut frame).map(|()| frame)
}

fn send(socket: &mut TcpStream, frame: &[u8]) -> io::Result<()> {
    socket.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat())
}

/// A request starts with its kind, its version and its number. An answer starts with that number.
fn serve(mut client: TcpStream, broker: SocketAddr) -> io::Result<()> {
    let spelled = |port: u16| [&b"127.0.0.1\0\0"[..], &port.to_be_bytes()].concat();
    let (theirs, ours) = (spelled(broker.port()), spelled(client.local_addr()?.port()));
    let (mut broker, mut is_logged_in) = (TcpStream::connect(broker)?, false);
    loop {
        let request = receive(&mut client)?;
        let (kind, number) = (request[1], &request[4..8]);
        let answer = match kind {
            SASL_HANDSHAKE => [number, b"\0\0\0\0\0\x01\0\x05PLAIN"].concat(),
            SASL_AUTHENTICATE => {
                is_logged_in = request.ends_with(b"\0ann\0hunter2");
                let code = if is_logged_in { 0 } else { AUTHENTICATION_FAILED };
                [number, &[0, code], b"\0\x0awrong user\0\0\0\0"].concat()
            }
            _ if kind != API_VERSIONS && !is_logged_in => return Ok(()),
            _ => {
                send(&mut broker, &request)?;
                let mut answer = receive(&mut broker)?;
                if kind == API_VERSIONS && answer[4..6] == [0, 0] {
                    // The mock takes no version above 2, where the list's length has four bytes.
                    answer[9] += 2;
                    let added = [0, SASL_HANDSHAKE, 0, 0, 0, 1, 0, SASL_AUTHENTICATE, 0, 0, 0, 0];
                    answer.splice(10..10, added);
                }
                while let Some(at) = answer.windows(theirs.len()).position(|own| own == theirs) {
                    answer[at..at + ours.len()].copy_from_slice(&ours);
                }
                answer
            }
        };
        send(&mut client, &answer)?;
    }
}

#[test]
fn the_source_and_the_sink_log_in_and_a_wrong_password_is_named_but_not_shown() {
    let (kafka, proxy) = (Kafka::start(1), TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, broker) = (proxy.local_addr().unwrap(), kafka.cluster.bootstrap_servers());
    let broker = broker.parse().unwrap();
    thread::spawn(move || {
        for client in proxy.incoming().flatten() {
            thread::spawn(move || serve(client, broker));
        }
    });
    let sink = "- {step: o, kind: sink, upstream: t, tool: {kind: kafka, auth: k, topic: out}}";
    let mut noetl = kafka.noetl(&(into_table(TOOL, "schema: {id: int}, primary_key: id") + sink));
    let credential = |password| json!({"brokers": address.to_string(), "username": "ann", "password": password, "tls": false});
    kafka.publish(0, numbered([1]));

    let error = noetl.set("NOETL_CREDENTIAL_K", credential("hunter3")).fails(1, RUN);
    assert_has(&error, "wrong user");
    assert!(!error.contains("hunter"), "{error}");

    noetl.set("NOETL_CREDENTIAL_K", credential("hunter2"));
    assert_eq!(run_and_read(&noetl), "1");
    assert_eq!(kafka.messages(), [r#"1={"id":1}"#]);
}
