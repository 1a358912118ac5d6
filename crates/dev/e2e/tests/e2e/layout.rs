//! The direction of the dependencies between the workspace's crates.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    process::Command,
};

use noetl_testkit::in_repository;
use serde_json::Value;

/// A crate may use its own area and those before it.
const AREAS: [&str; 8] =
    ["base", "storage", "connectors", "engine", "sql", "playbook", "bin", "dev"];

/// The crates in `crates/connectors` that are not connectors.
const SHARED_BY_CONNECTORS: [&str; 5] =
    ["noetl-connect", "noetl-database", "noetl-format", "noetl-messages", "noetl-connectors"];

struct Crate {
    area: String,
    /// Crates of the workspace, each with whether only tests use it.
    uses: Vec<(String, bool)>,
}

fn workspace() -> BTreeMap<String, Crate> {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--format-version=1", "--no-deps", "--offline", "--manifest-path"])
        .arg(in_repository("Cargo.toml"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let describe = |package: &Value| {
        let manifest = text(&package["manifest_path"]);
        let area = Path::new(&manifest).ancestors().nth(2).unwrap().file_name().unwrap();
        let uses = package["dependencies"].as_array().unwrap().iter();
        let uses = uses.filter(|used| used["path"].is_string());
        let uses = uses.map(|used| (text(&used["name"]), used["kind"] == "dev")).collect();
        (text(&package["name"]), Crate { area: area.to_string_lossy().into(), uses })
    };
    metadata["packages"].as_array().unwrap().iter().map(describe).collect()
}

/// All that a crate links, directly or not.
fn linked<'a>(crates: &'a BTreeMap<String, Crate>, name: &str) -> BTreeSet<&'a str> {
    let direct = crates[name].uses.iter().filter(|(_, for_tests)| !for_tests);
    direct.flat_map(|(used, _)| linked(crates, used).into_iter().chain([used.as_str()])).collect()
}

#[test]
fn a_crate_uses_only_its_own_area_and_those_above() {
    let crates = workspace();
    let rank = |name: &str| AREAS.iter().position(|area| *area == crates[name].area).unwrap();
    for (name, Crate { uses, .. }) in &crates {
        for (used, for_tests) in uses {
            let is_testkit = *for_tests && used == "noetl-testkit";
            assert!(is_testkit || rank(used) <= rank(name), "{name} uses {used}");
            let is_for_users = |name: &str| ["noetl-client", "noetl-proto"].contains(&name);
            assert!(*for_tests || !is_for_users(used) || is_for_users(name), "{name} uses {used}");
        }
    }
    assert!(linked(&crates, "noetl-worker").contains("noetl-options-derive"));
    for (name, unwanted) in [
        ("noetl-meta", &["noetl-playbook", "noetl-connect"][..]),
        ("noetl-pipeline", &["noetl-ingest", "noetl-store", "noetl-serve"]),
    ] {
        let linked = linked(&crates, name);
        for used in unwanted {
            assert!(!linked.contains(used), "{name} links {used}");
        }
    }
}

#[test]
fn only_the_registry_uses_a_connector_and_only_binaries_link_the_registry() {
    let crates = workspace();
    let is_connector =
        |name: &str| crates[name].area == "connectors" && !SHARED_BY_CONNECTORS.contains(&name);
    assert!(is_connector("noetl-postgres"));
    for (name, Crate { area, uses }) in &crates {
        for (used, for_tests) in uses {
            assert!(!is_connector(used) || name == "noetl-connectors", "{name} uses {used}");
            assert!(
                used != "noetl-connectors" || *for_tests || area == "bin",
                "{name} links {used}"
            );
        }
    }
}
