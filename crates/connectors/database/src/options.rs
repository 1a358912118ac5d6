//! What the options of every database's source have in common.

use noetl_connect::{Discovery, Envelope, Replay, SourceCapabilities};
use noetl_options::Report;

/// Of a capture if `cdc`, and otherwise of a query.
pub fn capabilities(cdc: bool) -> SourceCapabilities {
    let common = SourceCapabilities { discovery: Discovery::Exact, ..Default::default() };
    match cdc {
        true => SourceCapabilities {
            endless: true,
            resumable: true,
            envelope: Envelope::Changes,
            replay: Replay::Unsupported,
            ..common
        },
        false => SourceCapabilities { replay: Replay::Recorded, ..common },
    }
}

pub fn query_or_table(kind: &str) -> String {
    format!("a {kind} source has either `query`, or `table` with `cdc: true`")
}

pub fn check_query_or_table(kind: &str, cdc: bool, report: &mut Report<'_>) {
    if report.has("query") == cdc || report.has("table") != cdc {
        let hint = "to read a table once, write `query: SELECT * FROM …`";
        report.error("tool", query_or_table(kind), hint);
    }
}
