//! The settings of a server that a capture depends on.

use std::collections::BTreeMap;

use mysql_async::{Conn, Row, prelude::Queryable};
use noetl_connect::Obstacle;
use noetl_core::Result;

use crate::server::failure;

/// Each must have this value, on a server that has it at all.
const REQUIRED: [(&str, &str); 6] = [
    ("log_bin", "ON"),
    ("binlog_format", "ROW"),
    ("binlog_row_image", "FULL"),
    ("binlog_row_value_options", ""),
    ("gtid_mode", "ON"),
    ("log_bin_compress", "OFF"),
];
const OTHERS: [&str; 4] =
    ["version", "log_slave_updates", "innodb_native_foreign_keys", "Slave_running"];
/// These count DDL, even that of a session which keeps it out of the log.
const COUNTERS: [&str; 3] = ["Com_alter_table", "Com_drop_table", "Com_rename_table"];

#[derive(Debug)]
pub(super) struct Settings {
    values: BTreeMap<String, String>,
    /// `binlog-do-db` and `binlog-ignore-db`.
    only_logged: String,
    never_logged: String,
}

pub(super) async fn is_mariadb(connection: &mut Conn) -> Result<bool> {
    let found = connection.query_first("SELECT version() LIKE '%MariaDB%'").await;
    Ok(found.map_err(failure)?.unwrap_or_default())
}

impl Settings {
    /// Leaves out the filters, which take a right to read.
    pub(super) async fn read_values(connection: &mut Conn) -> Result<Self> {
        let names = REQUIRED.map(|(name, _)| name).into_iter().chain(OTHERS).chain(COUNTERS);
        let (names, mut values) = (names.collect::<Vec<_>>().join("', '"), BTreeMap::new());
        for kind in ["VARIABLES", "STATUS"] {
            let sql = format!("SHOW GLOBAL {kind} WHERE Variable_name IN ('{names}')");
            values.extend(connection.query::<(String, String), _>(sql).await.map_err(failure)?);
        }
        Ok(Self { values, only_logged: String::new(), never_logged: String::new() })
    }

    pub(super) async fn read(connection: &mut Conn) -> Result<Self> {
        let settings = Self::read_values(connection).await?;
        let is_renamed = !settings.is_mariadb() && connection.server_version() >= (8, 2, 0);
        let sql = if is_renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" };
        let status: Option<Row> = connection.query_first(sql).await.map_err(failure)?;
        let [only_logged, never_logged] = ["Binlog_Do_DB", "Binlog_Ignore_DB"].map(|column| {
            status.as_ref().and_then(|row| row.get_opt(column)?.ok()).unwrap_or_default()
        });
        Ok(Self { only_logged, never_logged, ..settings })
    }

    fn is(&self, name: &str, value: &str) -> bool {
        self.values.get(name).is_some_and(|own| own == value)
    }

    pub(super) fn is_mariadb(&self) -> bool {
        self.values.get("version").is_some_and(|version| version.contains("MariaDB"))
    }

    pub(super) fn logs(&self, schema: &str) -> bool {
        let has = |list: &str| list.split(',').any(|listed| listed == schema);
        if self.only_logged.is_empty() { !has(&self.never_logged) } else { has(&self.only_logged) }
    }

    pub(super) fn logs_cascades(&self) -> bool {
        self.is("innodb_native_foreign_keys", "OFF")
    }

    pub(super) fn obstacles(&self) -> Vec<Obstacle> {
        let is_replica = self.is("Slave_running", "ON");
        let required =
            REQUIRED.into_iter().chain(is_replica.then_some(("log_slave_updates", "ON")));
        let wrong = required
            .filter(|(name, value)| self.values.contains_key(*name) && !self.is(name, value));
        let obstacle = |(name, value): (&str, &str)| {
            let problem = format!("the server needs {name} = '{value}'");
            let scope = if self.is_mariadb() { "GLOBAL" } else { "PERSIST" };
            match name {
                "log_bin" | "log_slave_updates" | "gtid_mode" => Obstacle {
                    problem: format!("{problem} in its configuration file"),
                    statement: None,
                },
                _ => Obstacle::new(problem, format!("SET {scope} {name} = '{value}';")),
            }
        };
        wrong.map(obstacle).collect()
    }
}
