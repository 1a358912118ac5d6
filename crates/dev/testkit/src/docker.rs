//! Containers, and NoETL's image with the binaries of this build in it.

use std::{env, fs, path::Path, process::Command, sync::LazyLock};

use tempfile::TempDir;

use crate::{binary, in_repository, output, program, try_output};

/// SeaweedFS, MinIO, NATS and PostgreSQL in one. `ci/images/build` makes it.
pub const SERVERS: &str = "localhost/noetl-test/servers:latest";

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(program("docker"));
    command.args(arguments);
    command
}

pub fn docker(arguments: &[&str]) -> String {
    output(command(arguments)).trim_end().to_owned()
}

/// Makes those of `ci/images` that are not there yet.
pub fn build_images(names: &[&str]) {
    let mut build = Command::new(in_repository("ci/images/build"));
    build.args(names);
    output(build);
}

/// The name of an image with this build's binaries, or else that in `NOETL_IMAGE`.
pub fn image() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        let own = || build_image(binary("noetl").parent().unwrap(), "latest");
        env::var("NOETL_IMAGE").unwrap_or_else(|_| own())
    });
    &NAME
}

/// Builds `deploy/Dockerfile` around a folder of binaries, and returns the image's name.
pub fn build_image(binaries: &Path, tag: &str) -> String {
    build_images(&["micromamba"]);
    let (context, name) = (TempDir::new().unwrap(), format!("localhost/noetl-test/noetl:{tag}"));
    let mut stage = Command::new(in_repository("ci/stage"));
    stage.arg(context.path().join("staged")).env("NOETL_BIN", binaries);
    output(stage);
    fs::copy(in_repository("deploy/Dockerfile"), context.path().join("Dockerfile")).unwrap();
    let last = try_output(command(&["image", "inspect", "--format={{.Id}}", &name]));
    let mut build = command(&["build", "--quiet", "--force-rm", "--tag", &name]);
    for argument in [
        "BASE_IMAGE=localhost/noetl-test/debian",
        "MAMBA_IMAGE=localhost/noetl-test/micromamba",
        "RUST_IMAGE=localhost/noetl-test/debian",
        "STAGED=staged",
    ] {
        build.args(["--build-arg", argument]);
    }
    build.arg(context.path());
    let built = output(build);
    if let Some(last) = last.ok().filter(|last| *last != built) {
        _ = try_output(command(&["image", "rm", last.trim()]));
    }
    name
}

/// Dropping it removes it, with its volumes.
pub struct Container(pub String);

impl Container {
    /// Takes the arguments of `docker run`.
    pub fn run(arguments: &[&str]) -> Self {
        Self(docker(&[&["run", "--detach", "--pull=never"], arguments].concat()))
    }

    pub fn exec(&self, arguments: &[&str]) -> Result<String, String> {
        try_output(command(&[&["exec", &self.0], arguments].concat()))
    }

    /// One of its properties, such as `.State.ExitCode`.
    pub fn inspect(&self, field: &str) -> String {
        inspect(&self.0, field)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if std::thread::panicking() {
            _ = command(&["logs", "--tail=30", &self.0]).status();
        }
        _ = try_output(command(&["rm", "--force", "--volumes", &self.0]));
    }
}

pub fn inspect(object: &str, field: &str) -> String {
    docker(&["inspect", &format!("--format={{{{{field}}}}}"), object])
}
