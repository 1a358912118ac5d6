//! Tests of whole processes, which use NoETL only as its users can.
mod clients;
mod command_line;
mod compaction;
mod connectors;
mod console;
mod crashes;
mod deployment;
mod examples;
mod manual;
mod postgres;
mod results;
mod runs;
mod security;
mod serving;
mod stored;
mod telemetry;
mod views;
