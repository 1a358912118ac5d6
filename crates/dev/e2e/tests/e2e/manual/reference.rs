//! Makes two reference pages from what the binaries say of themselves, and compares them with those
//! in the checkout. With `UPDATE_DOCS` set, it writes them.

use std::{collections::HashMap, env, fs};

use noetl_testkit::{Noetl, in_repository, output};
use serde_json::Value;

const GENERATED: &str = "<!-- Generated from the code by `just docs`. -->";

fn check(page: &str, text: &str) {
    let path = in_repository(page);
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, text).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == text, "{page} is out of date: run `just docs`");
}

fn row(cells: &[&str]) -> String {
    let cells = Vec::from_iter(cells.iter().map(|cell| cell.replace('|', "\\|")));
    format!("| {} |\n", cells.join(" | "))
}

/// An argument or a command, as `--help` lists it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct HelpEntry {
    heading: String,
    name: String,
    text: String,
}

impl HelpEntry {
    fn row(&self) -> String {
        let mut text = Vec::from_iter(self.text.split_whitespace()).join(" ");
        // Removes clap's `[label: value]` from the text.
        let mut take = |label: &str| {
            let (before, rest) = text.split_once(&format!(" [{label}: "))?;
            let (value, after) = rest.split_once(']')?;
            let value = value.to_owned();
            text = format!("{before}{after}");
            Some(value)
        };
        let variable = take("env").map(|name| format!("`{}`", name.split('=').next().unwrap()));
        let (default, choices) = (take("default"), take("possible values"));
        if let Some((meaning, described)) = text.split_once(" Possible values: - ") {
            text = format!("{meaning}:<br>{}", described.replace(" - ", "<br>"));
        }
        text.extend(choices.map(|choices| format!(": {choices}")));
        let flag = Vec::from_iter(self.name.split(' ').filter(|word| !word.ends_with(',')));
        let flag = if variable.is_some() { flag[0].to_owned() } else { flag.join(" ") };
        row(&[
            &format!("`{flag}`"),
            &variable.unwrap_or_default(),
            &text,
            &default.unwrap_or_default(),
        ])
    }
}

/// A command's summary, and its entries. Each starts near the margin, and its text may wrap.
fn help(noetl: &Noetl, command: &str) -> (String, Vec<HelpEntry>) {
    let words = Vec::from_iter(command.split(' ').chain(["--help"]));
    let text = output(noetl.command(words[0], &words[1..]));
    let (mut heading, mut entries) = ("", Vec::<HelpEntry>::new());
    for line in text.lines().skip_while(|line| !line.starts_with("Usage:")) {
        match line.len() - line.trim_start().len() {
            0 => heading = line.strip_suffix(':').unwrap_or(heading),
            _ if heading.is_empty() || heading.starts_with("Example") => {}
            1..=6 => {
                let (name, text) = line.trim().split_once("  ").unwrap_or((line.trim(), ""));
                entries.push(HelpEntry {
                    heading: heading.into(),
                    name: name.into(),
                    text: text.into(),
                });
            }
            _ => entries.last_mut().unwrap().text += line,
        }
    }
    entries.retain(|entry| !["help", "-h, --help", "-V, --version"].contains(&&*entry.name));
    entries
        .iter_mut()
        .for_each(|entry| entry.text = Vec::from_iter(entry.text.split_whitespace()).join(" "));
    (text.split("\n\n").next().unwrap().replace('\n', " "), entries)
}

#[test]
fn the_flags_and_settings_are_those_of_the_binaries() {
    const HEADER: &str = "| flag | variable | meaning | default |\n|---|---|---|---|\n";
    let noetl = Noetl::new();
    let programs = ["noetl", "noetl-meta", "noetl-worker", "noetl-compactor"];
    let mut counts = HashMap::new();
    for entry in programs.iter().flat_map(|program| help(&noetl, program).1) {
        *counts.entry(entry.name).or_insert(0) += 1;
    }
    let is_setting = |entry: &HelpEntry| counts.get(&entry.name) == Some(&programs.len());

    let mut page = format!(
        "{GENERATED}\n# Flags and settings\n\nA flag overrides its variable. KB is 1,024 bytes, and MB 1,024 KB. \
         [The command line](cli.md) explains how the commands behave.\n\n## Settings\n\nEvery program takes these.\n"
    );
    let settings = Vec::from_iter(help(&noetl, "noetl-meta").1.into_iter().filter(is_setting));
    for group in settings.chunk_by(|a, b| a.heading == b.heading) {
        page += &format!("\n### {}\n\n{HEADER}", group[0].heading.replace("Options", "General"));
        page.extend(group.iter().map(HelpEntry::row));
    }
    // Each with the entries of the commands above it, which it repeats.
    let mut commands =
        Vec::from_iter(programs.iter().rev().map(|name| (name.to_string(), Vec::new())));
    while let Some((command, inherited)) = commands.pop() {
        let (summary, entries) = help(&noetl, &command);
        let (listed, mut own): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| entry.heading == "Commands");
        own.retain(|entry| !is_setting(entry) && !inherited.contains(entry));
        page += &format!("\n## {command}\n\n{summary}.\n");
        if !own.is_empty() {
            page += &format!("\n{HEADER}");
            page.extend(own.iter().map(HelpEntry::row));
        }
        let below = |entry: &HelpEntry| {
            (format!("{command} {}", entry.name), [&inherited[..], &own].concat())
        };
        commands.extend(listed.iter().rev().map(below));
    }
    check("docs/reference/flags.md", &page);
}

/// The kinds of a mapping whose `kind` says which other keys it has.
fn kinds(schema: &Value) -> impl Iterator<Item = (&str, &Value)> {
    schema["oneOf"].as_array().into_iter().flatten().map(|variant| {
        let mapping = &variant["allOf"][0];
        (mapping["properties"]["kind"]["const"].as_str().unwrap(), mapping)
    })
}

/// What a value may be, in a few words.
fn values(schema: &Value) -> String {
    let code = |word: &Value| format!("`{}`", word.as_str().unwrap());
    if let Some(words) = schema["enum"].as_array() {
        return Vec::from_iter(words.iter().map(code)).join(", ");
    }
    match (schema["type"].as_str(), schema["anyOf"].as_array()) {
        _ if schema["examples"].is_array() => format!("such as {}", code(&schema["examples"][0])),
        (_, Some(forms)) => Vec::from_iter(forms.iter().map(values)).join(" or "),
        (Some("integer"), _) if schema["maximum"].as_u64().unwrap() > u32::MAX.into() => {
            format!("{} or more", schema["minimum"])
        }
        (Some("integer"), _) => format!("{} to {}", schema["minimum"], schema["maximum"]),
        (Some("boolean"), _) => "`true`, `false`".into(),
        (Some("array"), _) => "a list".into(),
        (Some("object"), _) => "a mapping".into(),
        _ if schema["oneOf"].is_array() => "a mapping".into(),
        _ if schema["type"].is_null() => "anything".into(),
        _ => "text".into(),
    }
}

/// A row for each key, and for the keys within it. A `tool` has a table of its own.
fn key_rows(mapping: &Value, prefix: &str, rows: &mut Vec<String>) {
    for (name, key) in mapping["properties"].as_object().into_iter().flatten() {
        let Some(meaning) = key["description"].as_str() else { continue };
        let is_required = mapping["required"].as_array().unwrap().iter().any(|own| own == name);
        let shown = format!("`{prefix}{name}`{}", if is_required { " (required)" } else { "" });
        let line = row(&[&shown, &values(key), meaning]);
        // Several kinds may have one key.
        if !rows.contains(&line) {
            rows.push(line);
        }
        let prefix = format!("{prefix}{name}.");
        for inner in [key, &key["items"], &key["anyOf"][1]] {
            key_rows(inner, &prefix, rows);
        }
        if name != "tool" && key["oneOf"].is_array() {
            let words = Vec::from_iter(kinds(key).map(|(kind, _)| format!("`{kind}`")));
            rows.push(row(&[&format!("`{prefix}kind` (required)"), &words.join(", "), ""]));
            kinds(key).for_each(|(_, inner)| key_rows(inner, &prefix, rows));
        }
    }
}

#[test]
fn the_keys_are_those_of_the_schema() {
    let schema: Value = serde_json::from_str(&Noetl::new().cli(&["schema"])).unwrap();
    let section = |heading: String, mapping: &Value| {
        let mut rows = Vec::new();
        key_rows(mapping, "", &mut rows);
        if rows.is_empty() {
            return format!("\n{heading}\n\nIt has no keys.\n");
        }
        format!("\n{heading}\n\n| key | value | meaning |\n|---|---|---|\n{}", rows.concat())
    };
    let mut page = format!(
        "{GENERATED}\n# Keys of a playbook\n\nEvery key, with the options of each connector. `a.b` is the key `b` inside `a`. \
         [Playbooks](playbook.md) and [connectors](connectors.md) explain how they behave.\n"
    );
    page += &section("## Top level".into(), &schema["anyOf"][0]);
    let steps = &schema["definitions"]["step"]["anyOf"];
    for (kind, step) in kinds(&steps[0]).chain([("plain", &steps[1])]) {
        page += &section(format!("## Step: {kind}"), step);
        for (tool, options) in kinds(&step["properties"]["tool"]) {
            page += &section(format!("### `{tool}` as a {kind} tool"), options);
        }
    }
    check("docs/reference/keys.md", &page);
}
