//! What an operator meets: the image, the chart, the local cluster, the dashboard, and other gRPC clients.

mod chart;
mod clients;
mod compose;
mod control_plane;
mod image;
mod kubernetes;
mod lifecycle;
mod local;
mod rust_client;

use noetl_testkit::{output, try_output};

/// Three parts of a loopback address that no other test has, for programs with fixed ports.
fn private_network() -> String {
    let [high, low] = noetl_testkit::free_port().to_be_bytes();
    format!("127.{high}.{low}")
}

/// The answer to a GET, if its status is 200.
fn http_get(address: &str, path: &str) -> Option<String> {
    use std::io::{Read, Write};
    let mut socket = std::net::TcpStream::connect(address).ok()?;
    socket.set_read_timeout(Some(std::time::Duration::from_secs(1))).ok()?;
    socket.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes()).ok()?;
    let mut answer = String::new();
    socket.read_to_string(&mut answer).ok()?;
    (answer.split(' ').nth(1) == Some("200")).then_some(answer)
}
