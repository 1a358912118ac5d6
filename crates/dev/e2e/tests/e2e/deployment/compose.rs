//! The last release's Compose file, replaced by this one's on the same volumes.

use std::{env, path::PathBuf, process::Command};

use noetl_testkit::{
    Noetl,
    docker::{self, SERVERS},
    free_port, in_repository, needs, program, try_output, wait_until,
};

use super::chart::PLAYBOOK;

const PASSWORD: &str = "a-password-for-tests";

/// Dropping it removes its containers and volumes.
struct Project {
    name: String,
    folder: Noetl,
    files: Vec<PathBuf>,
}

impl Project {
    fn compose(&self, arguments: &[&str]) -> Result<String, String> {
        let mut command = Command::new(program("docker-compose"));
        command.env("NOETL_API_TOKEN", PASSWORD).env("SERVICE_PASSWORD", PASSWORD);
        command.args(["--project-name", &self.name]);
        self.files.iter().for_each(|file| _ = command.arg("--file").arg(file));
        command.args(arguments);
        try_output(command)
    }

    /// Starts what the files describe, with local images and no published port.
    fn up(&mut self, files: &[PathBuf], image: &str) {
        self.files = files.to_vec();
        let mut overrides = String::from("services:\n");
        for service in self.compose(&["config", "--services"]).unwrap().lines() {
            let is_server = ["minio", "store", "nats", "postgres"].contains(&service);
            let image = if is_server { SERVERS } else { image };
            overrides += &format!("  {service}: {{image: '{image}', ports: !reset []}}\n");
        }
        self.files.push(self.folder.write("override.yaml", overrides));
        self.compose(&["up", "--detach", "--no-build", "--remove-orphans"]).unwrap();
    }

    /// Runs the command line in a worker's container.
    fn cli(&self, arguments: &[&str]) -> Result<String, String> {
        self.compose(&[&["exec", "-T", "worker-1", "noetl"], arguments].concat())
    }

    fn sql(&self, sql: &str) -> String {
        let printed = self.cli(&["sql", "--format=csv", sql]).unwrap();
        printed.lines().last().unwrap_or_default().to_owned()
    }

    fn wait_for(&self, members: usize) {
        wait_until("the members and the workers", || {
            let status = self.cli(&["status", "--format=json"]).unwrap_or_default();
            let count = |kind| status.matches(&format!(r#""kind":"{kind}""#)).count();
            (count("member"), count("worker")) == (members, 2)
                && self.cli(&["sql", "SELECT 1"]).is_ok()
        });
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.compose(&["logs", "--tail=25"]).unwrap_or_default());
        }
        _ = self.compose(&["down", "--volumes", "--remove-orphans", "--timeout=0"]);
        // Only some of the files name each of these.
        for volume in ["store", "minio"].map(|volume| format!("{}_{volume}", self.name)) {
            _ = try_output(docker::command(&["volume", "rm", &volume]));
        }
    }
}

#[test]
#[ignore = "it needs the last release's binaries: run `just upgrade`"]
fn the_release_is_upgraded_by_compose_even_after_a_start_on_the_wrong_store() {
    needs!("docker", "docker-compose");
    let released =
        PathBuf::from(env::var_os("NOETL_RELEASED_BIN").expect("`just upgrade` sets it"));
    docker::build_images(&["servers"]);
    let name = format!("noetl-test-{}", free_port());
    let mut project = Project { name, folder: Noetl::new(), files: vec![] };
    project.up(&[released.join("compose.yaml")], &docker::build_image(&released, "released"));
    project.wait_for(1);
    let run = r#"echo "$0" | noetl run /dev/stdin --base-dir="#;
    let run = [
        "exec",
        "-T",
        "worker-1",
        "sh",
        "-c",
        run,
        &format!("metadata: {{name: demo}}\nworkflow:{PLAYBOOK}"),
    ];
    project.compose(&run).unwrap();
    project.sql("INSERT INTO demo.events SELECT generate_series(1, 20000)");

    let files = ["deploy/compose.yaml", "deploy/compose.minio.yaml"].map(in_repository);
    project.up(&files[..1], docker::image());
    for service in ["worker-1", "worker-2", "compactor"] {
        let log = || project.compose(&["logs", service]).unwrap();
        wait_until("a refusal", || log().contains("not where this cluster's tables are kept"));
    }

    project.up(&files, docker::image());
    project.wait_for(3);
    project.compose(&run).unwrap();
    project.sql("INSERT INTO demo.events VALUES (0)");
    assert_eq!(project.sql("SELECT sum(id) FROM demo.events"), "200010000");

    // The two members that have joined now hold the catalog without the first.
    project.compose(&["kill", "meta"]).unwrap();
    project.sql("INSERT INTO demo.events VALUES (-1)");
    assert_eq!(project.sql("TABLE demo.total"), "20002");
}
