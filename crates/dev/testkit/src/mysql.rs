//! MySQL or MariaDB, with a binary log of rows and GTIDs.

use std::{fs, path::PathBuf, process::Command, sync::Mutex};

use tempfile::TempDir;

use crate::{Process, free_port, owned, process::run_script, program};

const SETTINGS: &[&str] = &[
    "--user=root",
    "--bind-address=127.0.0.1",
    "--innodb-buffer-pool-size=32M",
    "--performance-schema=OFF",
    "--log-bin=binlog",
    "--relay-log=relay",
    "--binlog-format=ROW",
    "--log-slave-updates",
    "--default-time-zone=+05:45",
    "--character-set-server=utf8mb4",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavor {
    Mysql,
    Mariadb,
}

pub struct Mysql {
    process: Mutex<Option<Process>>,
    flavor: Flavor,
    port: u16,
    dir: TempDir,
}

impl Mysql {
    /// A new server with the database `shop`. The user `root` needs no password.
    pub fn start(flavor: Flavor) -> Self {
        let dir = tempfile::Builder::new().prefix("noetl-mysql-").tempdir().unwrap();
        let server = Self { process: Mutex::new(None), flavor, port: free_port(), dir };
        let mut initialize = match flavor {
            Flavor::Mysql => server.command("mysqld"),
            Flavor::Mariadb => server.command("mariadb-install-db"),
        };
        initialize.arg("--innodb-buffer-pool-size=32M").args(match flavor {
            Flavor::Mysql => &["--initialize-insecure"][..],
            Flavor::Mariadb => &["--auth-root-authentication-method=normal", "--skip-test-db"],
        });
        run_script(initialize, "").unwrap_or_else(|error| panic!("{error}"));
        server.restart();
        server.client("mysql", "SET sql_log_bin = 0; CREATE DATABASE shop").unwrap();
        server
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(program(name));
        command.arg("--no-defaults").arg(format!("--datadir={}", self.data_dir().display()));
        command
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("mysql://root@127.0.0.1:{}/shop", self.port)
    }

    /// The credential that a `mysql` tool uses by default.
    pub fn env(&self) -> Vec<(String, String)> {
        owned(&[("NOETL_CREDENTIAL_MYSQL", &self.url())])
    }

    fn client(&self, database: &str, sql: &str) -> Result<String, String> {
        let mut client = Command::new(program("mariadb"));
        client.args([
            "--no-defaults",
            "-h127.0.0.1",
            "-uroot",
            "-NBr",
            "--default-character-set=utf8mb4",
        ]);
        client.arg(format!("-P{}", self.port)).arg(database);
        run_script(client, sql).map(|rows| rows.replace('\t', "|"))
    }

    /// Runs a script in `shop`. The rows are one a line, with `|` between columns.
    pub fn try_sql(&self, sql: &str) -> Result<String, String> {
        self.client("shop", sql)
    }

    pub fn sql(&self, sql: &str) -> String {
        self.try_sql(sql).unwrap_or_else(|error| panic!("{error}\nin: {sql}"))
    }

    /// `kill -9`. What was committed stays.
    pub fn stop(&self) {
        self.process.lock().unwrap().take();
    }

    /// Starts it again on the same port and data, killing it first if it runs.
    pub fn restart(&self) {
        self.stop();
        let (name, own) = match self.flavor {
            Flavor::Mysql => {
                ("mysqld", &["--mysqlx=OFF", "--gtid-mode=ON", "--enforce-gtid-consistency=ON"][..])
            }
            Flavor::Mariadb => ("mariadbd", &[][..]),
        };
        let (mut command, socket) = (self.command(name), self.dir.path().join("socket"));
        _ = fs::remove_file(socket.with_extension("lock"));
        command.args(SETTINGS).args(own).arg(format!("--socket={}", socket.display()));
        command.arg(format!("--tmpdir={}", self.dir.path().display()));
        command.args(["port", "server-id"].map(|option| format!("--{option}={}", self.port)));
        let mut process = Process::start(command, &self.dir.path().join("log"));
        process.wait_until(name, || self.client("mysql", "SELECT 1").is_ok());
        *self.process.lock().unwrap() = Some(process);
    }
}
