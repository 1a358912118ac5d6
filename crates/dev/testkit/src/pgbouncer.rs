//! PgBouncer in transaction mode, where a client has no session of its own.

use std::{fs, net::TcpStream, os::unix::process::CommandExt, process::Command};

use tempfile::TempDir;

use crate::{Postgres, Process, free_port, postgres::NOBODY, process::user_id, program};

pub struct PgBouncer {
    _process: Process,
    _dir: TempDir,
    port: u16,
}

impl PgBouncer {
    /// It resets a server connection after each transaction, so nothing can rest on one by luck.
    pub fn start(postgres: &Postgres) -> Self {
        let (dir, port) = (tempfile::tempdir().unwrap(), free_port());
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\n\
             listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\nserver_reset_query_always = 1\n",
            postgres.port()
        );
        fs::write(dir.path().join("pgbouncer.ini"), settings).unwrap();
        let mut command = Command::new(program("pgbouncer"));
        command.arg(dir.path().join("pgbouncer.ini"));
        if user_id() == 0 {
            command.uid(NOBODY).gid(NOBODY);
        }
        let mut process = Process::start(command, &dir.path().join("log"));
        process.wait_until("PgBouncer", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { _process: process, _dir: dir, port }
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }
}
