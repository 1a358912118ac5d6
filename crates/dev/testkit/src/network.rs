//! Loopback proxies between numbered nodes, which a test can cut, slow down or make fail.
//!
//! A proxy tells who is calling from which node's process holds the caller's socket, so a node is
//! cut off in both directions however it learned an address.

use std::{
    collections::BTreeMap,
    fs,
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    path::Path,
    sync::{Arc, Mutex, Weak},
    thread,
    time::Duration,
};

use crate::free_port;

const POLL: Duration = Duration::from_millis(5);
const SERVER_ERROR: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// Nothing passes to or from the node. What was sent arrives once it is over.
    Cut,
    /// Everything to or from the node waits this long.
    Slow(Duration),
    /// Every request to the node gets HTTP's 503.
    Failing,
}

#[derive(Default)]
struct Conditions {
    processes: BTreeMap<usize, u32>,
    troubles: BTreeMap<usize, Trouble>,
    /// Two nodes between which nothing passes, though each reaches the rest.
    broken_link: Option<[usize; 2]>,
}

/// Its proxies stop when it is dropped.
#[derive(Default)]
pub struct Network(Arc<Mutex<Conditions>>);

impl Network {
    /// A new port that leads to a node's own.
    pub fn proxy(&self, node: usize, port: u16) -> u16 {
        let front = free_port();
        let listener = TcpListener::bind(("127.0.0.1", front)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let conditions = Arc::downgrade(&self.0);
        thread::spawn(move || {
            while conditions.strong_count() > 0 {
                let conditions = conditions.clone();
                match listener.accept() {
                    Ok((caller, _)) => {
                        drop(thread::spawn(move || relay(caller, node, port, conditions)))
                    }
                    Err(_) => thread::sleep(POLL),
                }
            }
        });
        front
    }

    pub fn set_process(&self, node: usize, process: u32) {
        self.0.lock().unwrap().processes.insert(node, process);
    }

    pub fn trouble(&self, node: usize, trouble: Trouble) {
        self.0.lock().unwrap().troubles.insert(node, trouble);
    }

    pub fn break_link(&self, ends: [usize; 2]) {
        self.0.lock().unwrap().broken_link = Some(ends);
    }

    pub fn heal(&self) {
        let mut conditions = self.0.lock().unwrap();
        conditions.troubles.clear();
        conditions.broken_link = None;
    }
}

fn relay(
    caller: TcpStream,
    node: usize,
    port: u16,
    conditions: Weak<Mutex<Conditions>>,
) -> Option<()> {
    let processes = conditions.upgrade()?.lock().unwrap().processes.clone();
    let ends = [Some(node), node_holding(&caller, &processes)];
    let trouble = || {
        let conditions = conditions.upgrade()?;
        let Conditions { troubles, broken_link, .. } = &*conditions.lock().unwrap();
        if broken_link.is_some_and(|link| link.iter().all(|end| ends.contains(&Some(*end)))) {
            return Some(Trouble::Cut);
        }
        ends.iter().flatten().find_map(|node| troubles.get(node).copied())
    };
    let callee = TcpStream::connect(("127.0.0.1", port)).ok()?;
    let pump = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = to.set_nodelay(true);
        let mut buffer = vec![0; 256 * 1024];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            while trouble() == Some(Trouble::Cut) {
                thread::sleep(POLL);
            }
            match trouble() {
                Some(Trouble::Slow(delay)) => thread::sleep(delay),
                // Also in place of an answer, so that some requests fail after taking effect.
                Some(Trouble::Failing) => {
                    let _ = (&caller).write_all(SERVER_ERROR);
                    break;
                }
                _ => {}
            }
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    };
    thread::scope(|scope| {
        scope.spawn(|| pump(&callee, &caller));
        pump(&caller, &callee);
    });
    Some(())
}

/// The node whose process has the other end of this connection open.
fn node_holding(accepted: &TcpStream, processes: &BTreeMap<usize, u32>) -> Option<usize> {
    let ports = [accepted.peer_addr().ok()?, accepted.local_addr().ok()?].map(|end| end.port());
    let [local, remote] = ports.map(|port| format!("0100007F:{port:04X}"));
    let sockets = fs::read_to_string("/proc/net/tcp").ok()?;
    let line = sockets.lines().find(|line| line.contains(&format!("{local} {remote}")))?;
    let socket = format!("socket:[{}]", line.split_whitespace().nth(9)?);
    let holds = |process: u32| {
        let mut files = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
        files
            .any(|file| fs::read_link(file.path()).is_ok_and(|target| target == Path::new(&socket)))
    };
    processes.iter().find(|(_, process)| holds(**process)).map(|(node, _)| *node)
}
