//! The manual's playbooks, links and tutorial are checked as a reader would use them.

use std::{fs, path::PathBuf, process::Command};

use noetl_testkit::{Noetl, binary, in_repository};

fn files(folder: &str, extension: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(in_repository(folder)).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(files(path.to_str().unwrap(), extension));
        } else if path.extension().is_some_and(|own| own == extension) {
            found.push(path);
        }
    }
    found
}

fn pages() -> Vec<PathBuf> {
    [files("docs", "md"), files("examples", "md"), vec![in_repository("README.md")]].concat()
}

fn code_blocks(page: &str, language: &str) -> Vec<String> {
    let blocks =
        page.split(&format!("```{language}\n")).skip(1).map(str::to_owned).collect::<Vec<_>>();
    blocks.iter().map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

#[test]
fn every_playbook_in_the_manual_and_the_examples_is_valid() {
    let noetl = Noetl::new();
    let mut playbooks = files("examples", "yaml");
    for page in pages() {
        let blocks = code_blocks(&fs::read_to_string(&page).unwrap(), "yaml");
        // Helm values that hold a playbook are not one.
        let is_playbook = |block: &&String| {
            block.lines().any(|line| line == "workflow:") || block.starts_with("- ")
        };
        for block in blocks.iter().filter(is_playbook) {
            let name = format!("{}_{}.yaml", page.file_stem().unwrap().display(), playbooks.len());
            playbooks.push(noetl.write(&name, block));
        }
    }
    assert!(playbooks.len() > files("examples", "yaml").len());
    for playbook in playbooks {
        noetl.cli(&["validate", playbook.to_str().unwrap()]);
    }
}

#[test]
fn every_link_leads_to_a_file() {
    let mut broken = Vec::new();
    for page in pages() {
        for rest in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let target = rest.split([')', '#']).next().unwrap();
            if !target.contains("://") && !page.parent().unwrap().join(target).exists() {
                broken.push(format!("{}: {target}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_tutorial_works_as_written() {
    let tutorial = fs::read_to_string(in_repository("docs/tutorial.md")).unwrap();
    let noetl = Noetl::new();
    let path = format!("{}:/usr/bin:/bin", binary("noetl").parent().unwrap().display());
    for script in code_blocks(&tutorial, "sh") {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-ec", &script]).current_dir(noetl.dir()).env_clear().env("PATH", &path);
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    }
    let server = noetl.serve();
    let statements = code_blocks(&tutorial, "sql").concat();
    let printed = noetl.cli(&["sql", &statements, "--format", "csv", "--server", &server.address]);
    assert!(printed.ends_with("region,total\nwest,250.00\n"), "{printed}");
}

#[test]
fn the_mirror_example_works_as_written() {
    let page = fs::read_to_string(in_repository("examples/mirror/README.md")).unwrap();
    let (noetl, postgres) = (Noetl::new(), noetl_testkit::Postgres::start());
    noetl.write("shop.sql", fs::read(in_repository("examples/mirror/shop.sql")).unwrap());
    let path = format!("{}:/usr/bin:/bin", binary("noetl").parent().unwrap().display());
    let mut shell = Command::new("/bin/sh");
    shell.args(["-ec", &code_blocks(&page, "sh").concat()]).current_dir(noetl.dir()).env_clear();
    shell.env("PATH", path).env("PGPORT", postgres.port().to_string());
    let output = shell.envs([("PGHOST", "127.0.0.1"), ("PGUSER", "postgres")]).output().unwrap();
    let [printed, errors] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.success() && printed.contains("\n1|1|12.50|open|1|Ada\n"),
        "{printed}{errors}"
    );
    assert_eq!(postgres.psql("SELECT count(*) FROM pg_replication_slots"), "0");
}
