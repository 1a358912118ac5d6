//! PostgreSQL, with logical replication on and the C collation.

use std::{
    env, fs,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use tempfile::TempDir;

use crate::{
    Process, free_port, owned,
    process::{run_script, user_id},
    program,
};

/// PostgreSQL refuses to run as root.
pub(crate) const NOBODY: u32 = 65534;
const SETTINGS: &[&str] = &[
    "listen_addresses=127.0.0.1",
    "unix_socket_directories=",
    "wal_level=logical",
    "max_replication_slots=64",
    "max_wal_senders=64",
    "max_connections=200",
    "timezone=UTC",
    "jit=off",
];

const UNSYNCED: &[&str] = &["fsync=off", "full_page_writes=off"];

pub struct Postgres {
    process: Mutex<Option<Process>>,
    port: u16,
    dir: TempDir,
    /// The folder of the server's programs.
    programs: PathBuf,
    is_durable: bool,
}

impl Postgres {
    /// A new cluster. The user `postgres` needs no password.
    pub fn start() -> Self {
        Self::without_data().initialized()
    }

    /// The same, of a major version such as `18`.
    pub fn start_version(major: &str) -> Self {
        let mut server = Self::without_data();
        server.programs = programs_of(major);
        server.initialized()
    }

    fn initialized(self) -> Self {
        let mut initdb = self.command("initdb");
        initdb.args(["-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"]);
        run(initdb);
        self.restart();
        self
    }

    /// A new cluster that waits for the disk at each commit, as one in production does.
    pub fn start_durable() -> Self {
        let mut server = Self::start();
        server.is_durable = true;
        server.restart();
        server
    }

    /// A cluster on the data directory in a tar archive, run by the major version that wrote it.
    pub fn from_archive(archive: &Path) -> Self {
        let mut server = Self::without_data();
        let mut tar = server.as_owner("tar".into());
        tar.args(["-xJ", "--one-top-level=data"]).stdin(fs::File::open(archive).unwrap());
        run(tar);
        fs::set_permissions(server.data_dir(), fs::Permissions::from_mode(0o700)).unwrap();
        let major = fs::read_to_string(server.data_dir().join("PG_VERSION")).unwrap();
        server.programs = programs_of(major.trim());
        server.restart();
        server
    }

    fn without_data() -> Self {
        let dir = tempfile::Builder::new().prefix("noetl-postgres-").tempdir().unwrap();
        if user_id() == 0 {
            chown(dir.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        Self {
            process: Mutex::new(None),
            port: free_port(),
            dir,
            programs: default_programs(),
            is_durable: false,
        }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }

    /// The DB tier, and the credential that a Postgres tool uses by default.
    pub fn env(&self) -> Vec<(String, String)> {
        owned(&[("NOETL_POSTGRES_URL", &self.url()), ("NOETL_CREDENTIAL_POSTGRES", &self.url())])
    }

    /// Runs a script, and returns its rows one a line, with `|` between columns and no final line
    /// break. Panics on an error.
    pub fn psql(&self, sql: &str) -> String {
        self.try_psql(sql).unwrap_or_else(|error| panic!("{error}\nin: {sql}"))
    }

    pub fn try_psql(&self, sql: &str) -> Result<String, String> {
        let mut psql = Command::new(self.programs.join("psql"));
        psql.args(["-XAtq", "-v", "ON_ERROR_STOP=1", &self.url()]).env("PGCLIENTENCODING", "UTF8");
        run_script(psql, sql)
    }

    /// Stops it at once, as a crash would. What was committed stays.
    pub fn stop(&self) {
        if let Some(mut process) = self.process.lock().unwrap().take() {
            process.stop(libc::SIGQUIT);
        }
    }

    /// Starts it again on the same port and data, stopping it first if it runs.
    pub fn restart(&self) {
        self.stop();
        let mut command = self.command("postgres");
        command.args(["-p", &self.port.to_string()]);
        let unsynced = UNSYNCED.iter().filter(|_| !self.is_durable);
        command.args(SETTINGS.iter().chain(unsynced).flat_map(|setting| ["-c", setting]));
        let mut process = Process::start(command, &self.dir.path().join("log"));
        let status_file = self.data_dir().join("postmaster.pid");
        let id = process.id().to_string();
        process.wait_until("PostgreSQL", || {
            let status = fs::read_to_string(&status_file).unwrap_or_default();
            status.starts_with(&id) && status.trim_end().ends_with("ready")
        });
        *self.process.lock().unwrap() = Some(process);
    }

    fn command(&self, name: &str) -> Command {
        let mut command = self.as_owner(self.programs.join(name));
        command.arg("-D").arg(self.data_dir());
        command
    }

    fn as_owner(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.dir.path());
        if user_id() == 0 {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run(mut command: Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// The folder of `initdb`, which skips Debian's slow wrapper and keeps the versions together.
fn default_programs() -> PathBuf {
    program("initdb").canonicalize().unwrap().parent().unwrap().to_owned()
}

/// Only the major version that made a data directory can open it.
fn programs_of(major: &str) -> PathBuf {
    find_version(major).unwrap_or_else(|| {
        panic!("PostgreSQL {major} is not installed: put its `postgres` and `psql` on the path")
    })
}

pub(crate) fn find_version(major: &str) -> Option<PathBuf> {
    let is_that_version = |folder: &PathBuf| {
        let output = Command::new(folder.join("postgres")).arg("--version").output();
        output.is_ok_and(|output| {
            String::from_utf8_lossy(&output.stdout).contains(&format!("(PostgreSQL) {major}."))
        })
    };
    let debian = PathBuf::from(format!("/usr/lib/postgresql/{major}/bin"));
    let from_conda = PathBuf::from(format!("/var/tmp/noetl-{}/postgres{major}/bin", user_id()));
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    [debian, from_conda].into_iter().chain(on_path).find(is_that_version)
}
