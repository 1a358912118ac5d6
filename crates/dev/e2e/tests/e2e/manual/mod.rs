//! The manual is checked as a reader would use it.

mod guides;
mod reference;

use std::{fs, path::PathBuf};

use noetl_testkit::{Noetl, in_repository};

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

/// The blocks of one language, in a page of the checkout.
fn code_blocks(page: &str, language: &str) -> Vec<String> {
    let page = fs::read_to_string(in_repository(page)).unwrap();
    let blocks =
        page.split(&format!("```{language}\n")).skip(1).map(str::to_owned).collect::<Vec<_>>();
    blocks.iter().map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

#[test]
fn every_playbook_in_the_manual_and_the_examples_is_valid() {
    let noetl = Noetl::new();
    let mut playbooks = files("examples", "yaml");
    for page in pages() {
        let blocks = code_blocks(page.to_str().unwrap(), "yaml");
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

/// As GitHub makes them.
fn anchors(page: &str) -> Vec<String> {
    let headings = page.lines().filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    headings.map(anchor).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        for rest in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let link = rest.split(')').next().unwrap();
            let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if path.is_empty() { page.clone() } else { page.with_file_name("").join(path) };
            let has_anchor =
                || anchors(&fs::read_to_string(&target).unwrap()).iter().any(|own| own == anchor);
            if !(link.contains("://") || target.exists() && (anchor.is_empty() || has_anchor())) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_lists_every_page() {
    let readme = fs::read_to_string(in_repository("README.md")).unwrap();
    for page in files("docs", "md") {
        let path = page.strip_prefix(in_repository("")).unwrap();
        crate::assert_has(&readme, &format!("({})", path.display()));
    }
}

#[test]
fn every_promise_names_tests_that_exist() {
    let page = fs::read_to_string(in_repository("docs/internals/promises.md")).unwrap();
    let cells = page.lines().filter_map(|row| row.strip_suffix(" |")?.rsplit("| ").next());
    let tests = Vec::from_iter(cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)));
    assert!(!tests.is_empty());
    for test in tests {
        let (module, name) = test.rsplit_once("::").unwrap();
        let path = format!("crates/dev/e2e/tests/e2e/{}", module.replace("::", "/"));
        let source = fs::read_to_string(in_repository(&format!("{path}.rs")))
            .or_else(|_| fs::read_to_string(in_repository(&format!("{path}/mod.rs"))));
        assert!(source.is_ok_and(|text| text.contains(&format!("fn {name}("))), "no test {test}");
    }
}
