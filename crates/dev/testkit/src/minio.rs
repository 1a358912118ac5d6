//! MinIO, with one bucket.

use std::{fs, process::Command, sync::Mutex};

use tempfile::TempDir;

use crate::{BUCKET, Process, free_port, http_status, owned, program};

const ACCESS_KEY: &str = "noetl-test";
const SECRET_KEY: &str = "noetl-test-secret";

pub struct Minio {
    process: Mutex<Option<Process>>,
    port: u16,
    dir: TempDir,
}

impl Minio {
    pub fn start() -> Self {
        let dir = tempfile::Builder::new().prefix("noetl-minio-").tempdir().unwrap();
        let server = Self { process: Mutex::new(None), port: free_port(), dir };
        server.create_bucket(BUCKET);
        server.restart();
        server
    }

    pub fn create_bucket(&self, name: &str) {
        fs::create_dir_all(self.dir.path().join("data").join(name)).unwrap();
    }

    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// The JSON of a credential that names this server.
    pub fn credential(&self) -> String {
        let keys = format!(r#""access_key_id":"{ACCESS_KEY}","secret_access_key":"{SECRET_KEY}""#);
        format!(r#"{{{keys},"endpoint":"{}"}}"#, self.endpoint())
    }

    /// Makes the bucket the cloud tier.
    pub fn env(&self) -> Vec<(String, String)> {
        owned(&[
            ("NOETL_S3_BUCKET", BUCKET),
            ("NOETL_S3_ENDPOINT", &self.endpoint()),
            ("NOETL_S3_REGION", "us-east-1"),
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
            ("AWS_SECRET_ACCESS_KEY", SECRET_KEY),
        ])
    }

    /// `kill -9`.
    pub fn stop(&self) {
        self.process.lock().unwrap().take();
    }

    /// Starts it again on the same port and data, stopping it first if it runs.
    pub fn restart(&self) {
        self.stop();
        let mut command = Command::new(program("minio"));
        command.args(["server", "--quiet", "--address", &format!("127.0.0.1:{}", self.port)]);
        command.arg("--certs-dir").arg(self.dir.path().join("certs"));
        command.arg(self.dir.path().join("data")).envs([
            ("MINIO_ROOT_USER", ACCESS_KEY),
            ("MINIO_ROOT_PASSWORD", SECRET_KEY),
            ("MINIO_BROWSER", "off"),
            ("MINIO_UPDATE", "off"),
            // Takes less memory, and accepts a folder on the root disk.
            ("MINIO_CI_CD", "on"),
        ]);
        let mut process = Process::start(command, &self.dir.path().join("log"));
        let ready = || http_status(self.port, "/minio/health/cluster") == Some(200);
        process.wait_until("MinIO", ready);
        *self.process.lock().unwrap() = Some(process);
    }
}
