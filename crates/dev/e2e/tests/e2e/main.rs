//! Tests of whole processes, which use NoETL only as its users can.
mod capture_campaign;
mod catalog;
mod chaos;
mod checking;
mod clients;
mod command_line;
mod compaction;
mod connectors;
mod console;
mod crashes;
mod deployment;
mod edits;
mod examples;
mod fencing;
mod following;
mod large_rows;
mod layout;
mod lost_services;
mod manual;
mod memory;
mod mysql;
mod parallelism;
mod postgres;
mod results;
mod runs;
mod schedules;
mod security;
mod serving;
mod sessions;
mod stored;
mod streams;
mod telemetry;
mod views;

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in\n{text}");
}
