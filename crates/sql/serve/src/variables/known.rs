//! The settings that exist, and their defaults.

/// The PostgreSQL whose behaviour and catalogs clients should expect.
pub(super) const SERVER_VERSION: &str = "15.0";

pub(crate) const READ_ONLY: &str = "transaction_read_only";
pub(crate) const DEFAULT_READ_ONLY: &str = "default_transaction_read_only";
pub(crate) const ISOLATION: &str = "transaction_isolation";
pub(crate) const DEFAULT_ISOLATION: &str = "default_transaction_isolation";
pub(crate) const MAX_STALENESS: &str = "noetl.max_staleness";
pub(crate) const IDLE_TIMEOUT: &str = "idle_in_transaction_session_timeout";

/// A client is told of these when it connects, and whenever they change.
pub(crate) const REPORTED: [&str; 13] = [
    "application_name",
    "client_encoding",
    "DateStyle",
    DEFAULT_READ_ONLY,
    "in_hot_standby",
    "integer_datetimes",
    "IntervalStyle",
    "is_superuser",
    "server_encoding",
    "server_version",
    "session_authorization",
    "standard_conforming_strings",
    "TimeZone",
];

pub(super) const HONOURED: [(&str, &str); 13] = [
    ("application_name", ""),
    ("client_min_messages", "notice"),
    ("DateStyle", "ISO, MDY"),
    ("extra_float_digits", "1"),
    ("search_path", noetl_catalog::PUBLIC),
    ("statement_timeout", "0"),
    ("TimeZone", "UTC"),
    (DEFAULT_ISOLATION, "repeatable read"),
    (DEFAULT_READ_ONLY, "off"),
    (IDLE_TIMEOUT, "1h"),
    (ISOLATION, "repeatable read"),
    (MAX_STALENESS, "60s"),
    (READ_ONLY, "off"),
];

/// Another value would change results, so it is refused.
pub(super) const FIXED: [(&str, &str); 19] = [
    ("array_nulls", "on"),
    ("bytea_output", "hex"),
    ("client_encoding", "UTF8"),
    ("default_table_access_method", "heap"),
    ("default_tablespace", ""),
    ("in_hot_standby", "off"),
    ("integer_datetimes", "on"),
    ("IntervalStyle", "postgres"),
    ("lc_collate", "C"),
    ("lc_ctype", "C"),
    ("max_identifier_length", "63"),
    ("max_index_keys", "32"),
    ("password_encryption", "scram-sha-256"),
    ("quote_all_identifiers", "off"),
    ("server_encoding", "UTF8"),
    ("server_version", SERVER_VERSION),
    ("server_version_num", "150000"),
    ("standard_conforming_strings", "on"),
    ("transform_null_equals", "off"),
];

/// PostgreSQL's settings for parts that NoETL does not have. Those that end in `_` are prefixes.
const IDLE: &str = "backslash_quote check_function_bodies client_connection_check_interval constraint_exclusion cpu_ \
    cursor_tuple_fraction deadlock_timeout debug_ default_statistics_target default_text_search_config \
    default_toast_compression default_transaction_deferrable default_with_oids effective_ enable_ escape_string_warning \
    extra_float_digits force_parallel_mode from_collapse_limit geqo geqo_ hash_mem_multiplier idle_session_timeout jit jit_ \
    join_collapse_limit lc_ lock_timeout log_ maintenance_ max_parallel_ min_parallel_ parallel_ plan_cache_mode \
    random_page_cost row_security seq_page_cost session_replication_role synchronize_seqscans synchronous_commit tcp_ \
    temp_ track_ transaction_deferrable vacuum_ work_mem xmlbinary xmloption";

pub(super) fn is_idle(name: &str) -> bool {
    IDLE.split_whitespace()
        .any(|known| known == name || known.ends_with('_') && name.starts_with(known))
}

pub(super) fn default_of(name: &str) -> Option<&'static str> {
    let known = HONOURED.iter().chain(&FIXED).find(|known| known.0.eq_ignore_ascii_case(name));
    known.map(|known| known.1).or(is_idle(name).then_some("0"))
}

/// Whether a value is a spelling of a fixed one. `SQL_ASCII` asks for no conversion.
pub(super) fn means(value: &str, fixed: &str) -> bool {
    let value = value.replace(['-', '\''], "").to_ascii_lowercase();
    match fixed {
        "UTF8" => matches!(value.as_str(), "utf8" | "unicode" | "sql_ascii"),
        "on" | "off" => super::boolean("", &value).is_ok_and(|is_on| is_on == (fixed == "on")),
        _ => value == fixed.replace('-', "").to_ascii_lowercase(),
    }
}
