//! Sources, sinks and loops, through the `noetl` command.

pub(crate) mod api;
mod api_styles;
mod files;
mod lakes;
mod logs;
mod loops;
mod parquet;
mod pft;
mod playbook_tests;
mod sinks;
mod sources;

use crate::assert_has;
use noetl_testkit::Noetl;

const RUN: [&str; 2] = ["run", "p.yaml"];

/// A folder whose playbook, `p`, has these steps, with `API` standing for the server's URL.
fn playbook(steps: &str, api: Option<&api::Api>) -> Noetl {
    let noetl = Noetl::new();
    noetl.write("p.yaml", steps.replace("API", api.map_or("", |api| &api.url)));
    noetl
}

/// A query's rows on one line.
fn rows(noetl: &Noetl, query: &str) -> String {
    noetl.sql(query).join(" ")
}
