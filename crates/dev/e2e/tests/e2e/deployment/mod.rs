//! What an operator meets: the chart, the local cluster, the dashboard, and other gRPC clients.

mod chart;
mod clients;
mod control_plane;
mod kubelet;
mod local;

use std::process::{Command, Stdio};

/// Standard output, or the failure with standard error.
fn try_output(mut command: Command) -> Result<String, String> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let name = format!("{:?} {:?}", command.get_program(), command.get_args().collect::<Vec<_>>());
    let output = noetl_testkit::spawn(command).wait_with_output().unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(format!("{name}: {}", String::from_utf8_lossy(&output.stderr))),
    }
}

fn output(command: Command) -> String {
    try_output(command).unwrap_or_else(|failure| panic!("{failure}"))
}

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
