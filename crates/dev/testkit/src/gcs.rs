//! A GCS emulator with one bucket: gcp-storage-emulator, started by `gcs_emulator.py`.

use std::process::Command;

use tempfile::TempDir;

use crate::{BUCKET, Process, free_port, http_status, owned, program};

pub struct Gcs {
    _process: Process,
    port: u16,
    _dir: TempDir,
}

impl Gcs {
    pub fn start() -> Self {
        let dir = tempfile::Builder::new().prefix("noetl-gcs-").tempdir().unwrap();
        let port = free_port();
        let mut command = Command::new(program("gcp-storage-emulator").with_file_name("python3"));
        command.args(["-c", include_str!("gcs_emulator.py"), &port.to_string(), BUCKET]);
        command.current_dir(dir.path());
        let mut process = Process::start(command, &dir.path().join("log"));
        process.wait_until("the GCS emulator", || http_status(port, "/") == Some(200));
        Self { _process: process, port, _dir: dir }
    }

    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Makes the bucket the cloud tier.
    pub fn env(&self) -> Vec<(String, String)> {
        owned(&[
            ("NOETL_STORAGE_CLOUD_TIER", "gcs"),
            ("NOETL_GCS_BUCKET", BUCKET),
            ("NOETL_GCS_ENDPOINT", &self.endpoint()),
        ])
    }
}
