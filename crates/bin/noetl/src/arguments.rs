//! The commands and their help.

use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;
use noetl_core::Settings;

use crate::{
    diff::DiffCommand, drop::DropCommand, errors::ErrorsCommand, playbook::PlaybookFile,
    run::RunCommand, serve::ServeCommand, sql::SqlCommand, status::StatusCommand,
    store::StoreCommand, test::TestCommand, watch::WatchCommand,
};

/// Streaming pipelines from short playbooks: sources, tables, views and sinks
#[derive(Parser)]
#[command(
    name = "noetl",
    version,
    after_help = "\
Examples:
  noetl init orders && noetl run orders/playbook.yaml
  noetl sql 'SELECT * FROM orders.revenue'
  noetl serve

Exit status: 0 on success, 1 if the work failed, 2 if the command or playbook is invalid."
)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Use the cluster whose meta is at these addresses, not the data directory
    #[arg(long, env = "NOETL_SERVER", value_name = "ADDR", value_delimiter = ',', global = true)]
    pub server: Vec<String>,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a playbook, or resume its unfinished execution
    #[command(after_help = "\
Examples:
  noetl run playbook.yaml --set day=2024-03-01
  noetl run playbook.yaml --print totals --format csv > totals.csv
  noetl run cdc.yaml --follow --server meta:5690 --detach")]
    Run(RunCommand),
    /// Say what a run would change, and change nothing
    #[command(after_help = "Example:\n  noetl diff playbook.yaml --rows")]
    Diff(DiffCommand),
    /// Read one table again, and pass on only the difference
    #[command(after_help = "Example:\n  noetl refresh shop.orders")]
    Refresh {
        /// The table
        #[arg(value_name = "PLAYBOOK.STEP")]
        table: String,
    },
    /// Report every error in a playbook
    #[command(after_help = "Example:\n  noetl validate playbook.yaml")]
    Validate(PlaybookFile),
    /// Show the plan that a playbook would run
    #[command(after_help = "Example:\n  noetl explain playbook.yaml")]
    Explain(PlaybookFile),
    /// Run a playbook's tests, with no service
    #[command(after_help = "Example:\n  noetl test playbook.yaml")]
    Test(TestCommand),
    /// Run SQL on the tables and views
    #[command(after_help = "\
Examples:
  noetl sql 'SELECT * FROM orders.revenue ORDER BY total DESC LIMIT 5'
  noetl sql - --format json < report.sql")]
    Sql(SqlCommand),
    /// Print a table's or view's rows, then its changes as they commit
    #[command(after_help = "\
Examples:
  noetl watch orders.revenue --server localhost:5690
  noetl watch revenue --format json --subscription 4120 --after-epoch 4177")]
    Watch(WatchCommand),
    /// Show executions, pipelines and the cluster
    #[command(after_help = "Examples:\n  noetl status\n  noetl status 7 --format json")]
    Status(StatusCommand),
    /// List the rows that a playbook's steps have set aside, or try them again
    #[command(after_help = "\
Examples:
  noetl errors orders --format json
  noetl errors playbook.yaml --step to_warehouse --retry")]
    Errors(ErrorsCommand),
    /// Stop an execution's sources at a checkpoint
    Pause {
        /// The execution, from `noetl status`
        id: u64,
    },
    /// Let a paused or interrupted execution go on
    Resume {
        /// The execution, from `noetl status`
        id: u64,
    },
    /// End an execution; what it committed stays
    Cancel {
        /// The execution, from `noetl status`
        id: u64,
    },
    /// Remove a playbook: its tables, views, schedule and replication slots
    #[command(after_help = "Examples:\n  noetl drop orders\n  noetl drop playbook.yaml --cascade")]
    Drop(DropCommand),
    /// Run a server in one process, with SQL, the HTTP API and the console
    #[command(after_help = "Example:\n  noetl serve &\n  psql -h localhost -p 4566")]
    Serve(ServeCommand),
    /// Put, get and manage stored results
    #[command(after_help = "\
Examples:
  noetl store put report.json --execution 42 --scope workflow > report.ref
  noetl store get report.ref")]
    Store(StoreCommand),
    /// Write a starter playbook and its data, or one that mirrors a database
    #[command(after_help = "Examples:\n  noetl init orders && noetl run orders/playbook.yaml\n  \
                            noetl init mirror --from shop --to warehouse --tables 'public.*'")]
    Init {
        /// Where to write them
        #[arg(default_value = ".")]
        folder: PathBuf,
        #[command(flatten)]
        mirror: crate::mirror::Mirror,
    },
    /// Print the playbook's JSON Schema, for editors
    #[command(after_help = "Example:\n  noetl schema > playbook.schema.json")]
    Schema,
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(noetl completions bash)")]
    Completions { shell: Shell },
    /// Check each configured service and credential, and say what to fix
    Doctor {
        /// Check this playbook's captures instead, and print the statements that a DBA must run
        playbook: Option<PathBuf>,
        /// Override a workload value
        #[arg(long, value_name = "KEY=VALUE", value_parser = crate::playbook::parse_assignment, requires = "playbook")]
        set: Vec<(String, String)>,
    },
}

impl Arguments {
    pub(crate) fn read() -> Self {
        // `-h` is for the command's own flags, and `--help` adds the settings.
        let command = Self::command().mut_args(|flag| {
            let is_setting = flag.get_help_heading().is_some();
            flag.hide_short_help(is_setting)
        });
        let mut arguments =
            Self::from_arg_matches(&command.get_matches()).unwrap_or_else(|e| e.exit());
        arguments.server.retain(|address| !address.trim().is_empty());
        arguments
    }

    pub(crate) fn completions(shell: Shell) -> String {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Self::command(), "noetl", &mut script);
        String::from_utf8_lossy(&script).into_owned()
    }
}
