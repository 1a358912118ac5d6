//! What a test needs that Debian does not have. Without it the test is skipped by name, or, in CI,
//! fails.

use std::{
    cell::RefCell,
    env,
    io::{self, Write},
    path::Path,
    process::Command,
    thread,
};

use crate::{postgres::find_version, process::find_program};

/// The programs that only conda-forge has.
const FROM_CONDA: [&str; 8] =
    ["docker-compose", "duckdb", "etcd", "grpcurl", "helm", "kubectl", "minio", "mysqld"];

thread_local!(static DECLARED: RefCell<Vec<String>> = RefCell::default());

/// Returns from a test unless it has each of these programs. `docker` means a running engine and
/// the means to make images; `libduckdb` is the library, and `postgres18` that version.
#[macro_export]
macro_rules! needs {
    ($($name:expr),+) => {
        if !$crate::can_run(&[$($name),+]) {
            return;
        }
    };
}

/// What [`needs!`] asks.
pub fn can_run(needs: &[&str]) -> bool {
    DECLARED.with_borrow_mut(|declared| declared.extend(needs.iter().map(|name| name.to_string())));
    let Some(missing) = needs.iter().find(|name| !is_there(name)) else { return true };
    let test = thread::current().name().unwrap_or("a test").to_owned();
    assert!(env::var_os("CI").is_none(), "{test} cannot run without {missing}");
    // Not with `eprintln!`, whose text is shown only for a test that fails.
    _ = writeln!(io::stderr(), "SKIPPED {test}: it needs {missing}");
    false
}

fn is_there(name: &str) -> bool {
    let answer = |program, argument| {
        let output = Command::new(find_program(program)?).arg(argument).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    };
    match name {
        "docker" => {
            answer("docker", "info").is_some() && is_there("debootstrap") && is_there("micromamba")
        }
        // A container or a distribution's policy may forbid them.
        "user namespaces" => {
            let tried =
                Command::new("unshare").args(["--map-root-user", "--mount", "true"]).output();
            tried.is_ok_and(|output| output.status.success())
        }
        "libduckdb" => {
            env::var_os("NOETL_DUCKDB_LIBRARY").is_some_and(|at| Path::new(&at).exists())
        }
        "postgres15" | "postgres18" => find_version(&name["postgres".len()..]).is_some(),
        // MariaDB has a program of this name too.
        "mysqld" => answer("mysqld", "--version").is_some_and(|text| !text.contains("MariaDB")),
        program => find_program(program).is_some(),
    }
}

/// Keeps a test from passing here that would fail, and not be skipped, where the program is missing.
pub(crate) fn assert_declared(program: &str) {
    let is_test = thread::current().name().is_some_and(|name| name.contains("::"));
    let is_declared = DECLARED.with_borrow(|declared| declared.iter().any(|name| name == program));
    assert!(
        is_declared || !is_test || !FROM_CONDA.contains(&program),
        "start this test with `needs!({program:?})`"
    );
}
