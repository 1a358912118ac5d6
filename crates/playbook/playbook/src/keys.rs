//! Every key that a playbook may have, with its shape and a line of help for editors.

use crate::shape::{
    Fields, Key,
    Shape::{self, *},
};

const fn may(name: &'static str, shape: Shape, help: &'static str) -> Key {
    Key { name, shape, help, required: false }
}

const fn must(name: &'static str, shape: Shape, help: &'static str) -> Key {
    Key { name, shape, help, required: true }
}

pub(crate) const PLAYBOOK: Fields = &[&[
    may("apiVersion", Choice(&["noetl.io/v2"]), "The version of the playbook language"),
    may("kind", Choice(&["Playbook"]), "What this file is"),
    may("metadata", Mapping(METADATA), "The playbook's name"),
    may("workload", Data, "Values for templates, which --set overrides"),
    must("workflow", Steps, "The steps"),
    may("tests", List(&Mapping(TEST)), "Cases for `noetl test`"),
]];

const METADATA: Fields = &[&[
    may("name", Name, "The schema of its tables and views; else the file's name"),
    may("description", Text, "What the playbook is for"),
    may("path", Text, "A label for its place among your playbooks"),
]];

const TEST: Fields = &[&[
    must("name", Text, "What the test shows"),
    may("given", RowsByStep, "The rows of each source"),
    must("expect", RowsByStep, "The rows that each table or view must hold, in any order"),
]];

const STEP: &[Key] = &[
    must("step", Name, "The step's name"),
    may("desc", Text, "What the step is for"),
    may("on_error", Choice(&["fail", "continue"]), "What a bad row or a failing expression does"),
];

pub(crate) const PIPELINE_STEP: Shape = Tagged(&[
    ("source", &[STEP, SOURCE, COLUMNS]),
    ("table", &[STEP, TABLE, COLUMNS]),
    ("mv", &[STEP, VIEW]),
    ("sink", &[STEP, SINK]),
]);

pub(crate) const PLAIN_STEP: Shape = Mapping(&[
    STEP,
    &[
        must("tool", Tagged(PLAIN_TOOLS), "What to run, once"),
        may("store", Store, "Where the result is kept"),
    ],
]);

pub(crate) const TIER: Shape =
    Tier(&["auto", "memory", "kv", "disk", "s3", "gcs", "db", "duckdb", "eventlog"]);

pub(crate) const STORE: Fields = &[&[
    may("tier", TIER, "Forces a tier"),
    may("kind", TIER, "Another name for `tier`"),
    may(
        "scope",
        Choice(&["step", "execution", "workflow", "forever", "permanent"]),
        "Its lifetime",
    ),
    may("ttl", Duration, "Deletes it after this long"),
    may("access_pattern", Choice(&["query"]), "Keeps it in the DB tier"),
    may("durable", Bool, "Waits until it is in the cloud tier"),
]];

const COLUMNS: &[Key] = &[
    may("schema", Schema, "Columns with their PostgreSQL types; else they are inferred"),
    may("append_only", Bool, "A promise that rows are never changed or deleted"),
    may("watermark", Mapping(WATERMARK), "A promise that no row is later than this"),
];

const WATERMARK: Fields = &[&[
    must("column", Text, "A timestamp column"),
    may("delay", Duration, "How far a row may be behind the highest value so far"),
]];

const SOURCE: &[Key] = &[
    must("tool", Tagged(SOURCE_TOOLS), "What to read"),
    may("poll", Period, "Reads again this often under --follow"),
    may("incremental", Mapping(INCREMENTAL), "Gives templates {{ cursor }}"),
    may("for_each", Text, "Makes one read for each row of this table or view"),
    may("concurrency", Count(1, 10_000), "The reads of a for_each that are under way at once"),
    may("drain", Bool, "Reads again after each pass, until a read is empty"),
];

const INCREMENTAL: Fields = &[&[
    must("column", Text, "The column whose highest value is the cursor"),
    may("initial", Templated, "The cursor of the first read"),
    may("lookback", Lookback, "A duration or number to take off the cursor"),
]];

const TABLE: &[Key] = &[
    may("upstream", OneStep, "The step that feeds it; with none, SQL writes it"),
    may("primary_key", Names, "The columns that identify a row"),
    may("load", Choice(&["mirror", "upsert"]), "Whether rows that a read lacks are deleted"),
    may("allow_empty", Bool, "Lets an empty read delete every row"),
    may("storage", Tier(&["disk", "s3", "db"]), "Where the rows are kept"),
];

const VIEW: &[Key] = &[
    must("upstream", Names, "The steps that the query reads"),
    must("query", Template, "A PostgreSQL SELECT"),
    may("materialize", Bool, "If false, it stores no rows and only feeds later steps"),
];

const SINK: &[Key] = &[
    must("upstream", OneStep, "The table or view to deliver"),
    must("tool", Tagged(SINK_TOOLS), "Where to deliver it"),
    may("delivery", Choice(&["at_least_once", "exactly_once"]), "What a crash may repeat"),
    may("mode", Choice(&["upsert", "append"]), "Keeps rows current, or adds a row a change"),
    may("primary_key", Names, "The key to upsert by; else the upstream's"),
];

const AUTH: Key = may("auth", Template, "The name of a credential");
const FORMAT: Key = may("format", Choice(&["csv", "json", "ndjson", "parquet"]), "The file format");
const ROWS: Key = may("rows", Text, "The dotted path to the rows in a JSON document");
const PATH: &[Key] = &[must("path", Template, "A path, from the playbook's folder")];

const BUCKET: &[Key] = &[
    AUTH,
    must("bucket", Template, "The bucket's name"),
    may("prefix", Template, "What the objects' names start with"),
];

const READING: &[Key] = &[
    FORMAT,
    may("delimiter", Delimiter, "What separates CSV fields; else it is recognised"),
    may("null_values", Texts, "CSV fields that mean NULL, besides an empty one"),
    may("encoding", Text, "The text's encoding, if not UTF-8 or UTF-16"),
    may("skip_lines", Count(0, 10_000), "The number of lines above the CSV header"),
    ROWS,
];

const SOURCE_TOOLS: &[(&str, Fields)] = &[
    ("file", &[PATH, READING]),
    ("s3", &[BUCKET, READING]),
    ("gcs", &[BUCKET, READING]),
    ("postgres", &[POSTGRES_SOURCE]),
    ("http", &[REQUEST, &[ROWS, may("paginate", Mapping(PAGINATE), "How to get the next page")]]),
];

const POSTGRES_SOURCE: &[Key] = &[
    AUTH,
    may("query", Template, "A SELECT, run read-only"),
    may("table", Template, "The table to capture"),
    may("cdc", Bool, "Follows the table by logical replication"),
];

const REQUEST: &[Key] = &[
    AUTH,
    must("url", Template, "An http or https URL"),
    may("method", Choice(&["GET", "POST", "PUT", "PATCH", "DELETE"]), "The HTTP method"),
    may("params", TemplatedMap, "Query parameters"),
    may("headers", TemplatedMap, "Request headers"),
    may("body", Templated, "Text, or a value to send as JSON"),
    may("timeout", Period, "The longest that one attempt may take"),
    may("retry", Mapping(RETRY), "How failed requests are tried again"),
    may("rate", Rate, "The most requests in a time, such as 10/s"),
];

const RETRY: Fields = &[&[
    may("attempts", Count(1, 1000), "The most tries, the first included"),
    may("delay", Duration, "The first wait, which doubles each time"),
    may("max_delay", Duration, "The longest wait, unless Retry-After asks for more"),
]];

const PAGINATE: Fields = &[&[
    must("kind", Choice(&["page", "offset", "cursor", "link"]), "How pages are named"),
    may("param", Text, "The query parameter that names the page"),
    may("start", Templated, "The first page, offset or cursor"),
    may("while", Text, "The dotted path to a value that is true while there are more pages"),
    may("next", Text, "The dotted path to the next cursor or link"),
    may("max_pages", Count(1, u32::MAX as u64), "Fails a read that has more pages than this"),
]];

const SINK_TOOLS: &[(&str, Fields)] = &[
    ("postgres", &[POSTGRES_SINK]),
    ("http", &[REQUEST, &[may("batch_size", Count(1, 1_000_000), "The most rows in a request")]]),
    ("s3", &[BUCKET, &[FORMAT]]),
    ("gcs", &[BUCKET, &[FORMAT]]),
    ("file", &[PATH, &[FORMAT]]),
    ("blackhole", &[]),
];

const POSTGRES_SINK: &[Key] = &[
    AUTH,
    must("table", Template, "The target, which is created if it is missing"),
    may("pop", Template, "SQL to run for each row of the draining source, with :column bound"),
];

const COMMAND: Key = must("command", Template, "The SQL to run");

const PLAIN_TOOLS: &[(&str, Fields)] = &[
    ("http", &[REQUEST]),
    ("postgres", &[&[AUTH, COMMAND]]),
    ("duckdb", &[&[COMMAND, may("database", Template, "A database file; else one in memory")]]),
];

/// What to write in place of a key of the imperative NoETL.
pub(crate) fn instead_of_key(key: &str) -> Option<&'static str> {
    Some(match key {
        "next" | "arcs" => "steps are connected by `upstream`, and plain steps run in file order",
        "loop" | "iterator" => "use a source with `for_each`, or with `drain: true` for a queue",
        "case" | "when" | "eval" => "choose rows with WHERE or CASE in an `mv`",
        "vars" | "set" | "set_ctx" | "args" => "use `workload`, or keep the values in a table",
        "sink" | "save" => "add a step with `kind: sink`",
        "pipe" | "workbook" => "write each task as a step of its own",
        "spec" => "use `on_error` on the step, and `retry` or `timeout` on an http tool",
        "keychain" => "name a credential with `auth`",
        "executor" => "choose where it runs with --server",
        _ => return None,
    })
}

/// What to use in place of a tool of the imperative NoETL.
pub(crate) fn instead_of_tool(kind: &str) -> Option<&'static str> {
    Some(match kind {
        "python" | "script" | "shell" | "container" => {
            "transform rows with SQL in an `mv`, or put the code behind an `http` tool"
        }
        "playbook" | "playbooks" | "workbook" => "run the other playbook with its own `noetl run`",
        "noop" => "remove the step: a pipeline needs no start or end",
        "transfer" => "use a source, a table and a sink",
        "snowflake" | "ducklake" | "nats" | "secrets" => {
            "use a postgres, http, bucket or file tool"
        }
        _ => return None,
    })
}
