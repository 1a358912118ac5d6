//! Starting programs that cannot outlive the test, and waiting for them.

use std::{
    env,
    fs::{self, File},
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{LazyLock, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

static PATIENCE: LazyLock<Duration> = LazyLock::new(|| {
    Duration::from_secs(env::var("TEST_PATIENCE_S").map_or(120, |text| text.parse().unwrap()))
});
/// Below the range that the system takes the ports of outgoing connections from.
const PORTS: std::ops::Range<u16> = 20000..32000;

/// A loopback port that is free, and that no other test process will be given while this one runs.
pub fn free_port() -> u16 {
    static CLAIMS: Mutex<Vec<File>> = Mutex::new(Vec::new());
    let dir = env::temp_dir().join(format!("noetl-test-ports-{}", user_id()));
    fs::create_dir_all(&dir).expect("a folder for port claims");
    let mut claims = CLAIMS.lock().unwrap();
    let start = std::process::id() as usize * 61 % PORTS.len() + claims.len();
    for port in PORTS.cycle().skip(start).take(PORTS.len()) {
        let claim = File::create(dir.join(port.to_string())).expect("a port claim");
        if claim.try_lock().is_ok() && TcpListener::bind(("127.0.0.1", port)).is_ok() {
            claims.push(claim);
            return port;
        }
    }
    panic!("no loopback port is free");
}

pub(crate) fn user_id() -> u32 {
    // SAFETY: the call takes nothing and cannot fail.
    unsafe { libc::geteuid() }
}

/// Polls until the condition holds, and panics after two minutes, or `TEST_PATIENCE_S`.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < *PATIENCE, "gave up waiting for {what}");
        thread::sleep((started.elapsed() / 10).clamp(ms(5), ms(200)));
    }
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Where `ci/dev` installs programs.
fn dev_home() -> PathBuf {
    env::var_os("NOETL_DEV_HOME")
        .map(PathBuf::from)
        .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache/noetl"))
}

/// Runs a database's client on a script. Returns what it prints, or its error, with no final line break.
pub(crate) fn run_script(mut client: Command, script: &str) -> Result<String, String> {
    client.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut client = client.spawn().unwrap();
    let mut input = client.stdin.take().unwrap();
    let output = thread::scope(|scope| {
        scope.spawn(move || input.write_all(script.as_bytes()));
        client.wait_with_output().unwrap()
    });
    let text = |bytes: &[u8]| {
        let text = String::from_utf8_lossy(bytes);
        text.strip_suffix('\n').unwrap_or(&text).to_owned()
    };
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// Runs a command to its end. Returns its standard output, or the command with its standard error.
pub fn try_output(mut command: Command) -> Result<String, String> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let name = format!("{:?} {:?}", command.get_program(), command.get_args().collect::<Vec<_>>());
    let output = spawn(command).wait_with_output().unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(format!("{name}: {}", String::from_utf8_lossy(&output.stderr))),
    }
}

/// The standard output of a command that must succeed.
pub fn output(command: Command) -> String {
    try_output(command).unwrap_or_else(|failure| panic!("{failure}"))
}

/// Finds a program on the path, or where `ci/dev` or Debian puts it.
pub fn program(name: &str) -> PathBuf {
    crate::needs::assert_declared(name);
    let found = find_program(name);
    found.unwrap_or_else(|| panic!("`{name}` is not installed: `ci/dev test` installs it"))
}

pub(crate) fn find_program(name: &str) -> Option<PathBuf> {
    let home = dev_home();
    let mut dirs: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    dirs.extend(["tools/bin", "venv/bin", "clients/bin", "/usr/sbin"].map(|dir| home.join(dir)));
    // MariaDB puts a `mysqld` of its own on the path, and Debian an old `docker-compose`.
    dirs.splice(..0, [home.join("mysql/bin"), home.join("compose/bin")]);
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    dirs.extend(versions.map(|version| version.path().join("bin")));
    dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file())
}

/// Sends a plain GET on loopback, and gives the socket to read the answer from.
fn get(port: u16, path: &str) -> io::Result<TcpStream> {
    let mut socket = TcpStream::connect(("127.0.0.1", port))?;
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    let request = format!("GET {path} HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\n\r\n");
    socket.write_all(request.as_bytes())?;
    Ok(socket)
}

/// The status of a plain GET on loopback, or `None` if nothing answers.
pub fn http_status(port: u16, path: &str) -> Option<u16> {
    let mut start = [0; 12];
    get(port, path).ok()?.read_exact(&mut start).ok()?;
    str::from_utf8(&start[9..]).ok()?.parse().ok()
}

/// The value of a process's metric that has no labels.
pub fn metric(port: u16, name: &str) -> u64 {
    let text = get(port, "/metrics").and_then(io::read_to_string).unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).expect(name)
}

/// The sum of a process's metric over all its labels.
pub fn metric_sum(port: u16, name: &str) -> f64 {
    let text = get(port, "/metrics").and_then(io::read_to_string).unwrap();
    let samples = text.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('{'));
    samples.filter_map(|rest| rest.rsplit(' ').next()?.parse::<f64>().ok()).sum()
}

/// Starts a child that Linux kills when this process dies.
pub fn spawn(mut command: Command) -> Child {
    type Request = (Command, mpsc::SyncSender<io::Result<Child>>);
    // The signal comes when the starting thread ends, so one thread that never ends starts them all.
    static STARTER: LazyLock<mpsc::SyncSender<Request>> = LazyLock::new(|| {
        let (requests, inbox) = mpsc::sync_channel::<Request>(1);
        thread::spawn(move || {
            for (mut command, answer) in inbox {
                let _ = answer.send(command.spawn());
            }
        });
        requests
    });
    #[cfg(target_os = "linux")]
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut command, || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        });
    }
    let name = command.get_program().to_owned();
    let (answer, answered) = mpsc::sync_channel(1);
    STARTER.send((command, answer)).unwrap();
    answered.recv().unwrap().unwrap_or_else(|error| panic!("cannot start {name:?}: {error}"))
}

/// A running program whose output goes to a log file. Dropping it is `kill -9`.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(mut command: Command, log: &Path) -> Self {
        let file = File::options().create(true).append(true).open(log).expect("a log file");
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        Self { child: spawn(command), log: log.to_owned() }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Like `wait_until`, but panics with the log as soon as the program exits.
    pub fn wait_until(&mut self, what: &str, mut condition: impl FnMut() -> bool) {
        wait_until(what, || {
            if let Some(status) = self.child.try_wait().unwrap() {
                panic!("waiting for {what}, it ended with {status}:\n{}", self.log());
            }
            condition()
        });
    }

    /// Sends a signal such as `libc::SIGSTOP`, unless the program has ended.
    pub fn signal(&mut self, signal: i32) {
        if let Ok(None) = self.child.try_wait() {
            // SAFETY: the child has not been reaped, so the id is still its own.
            unsafe { libc::kill(self.child.id() as i32, signal) };
        }
    }

    /// Sends a signal and waits for the program to end.
    pub fn stop(&mut self, signal: i32) -> std::process::ExitStatus {
        self.signal(signal);
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop(libc::SIGKILL);
    }
}
