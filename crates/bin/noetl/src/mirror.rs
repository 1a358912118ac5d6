//! `noetl init --from`: the playbook that captures a database's tables, and copies them to another.

use std::{collections::HashSet, path::Path};

use clap::Args;
use noetl_connect::{ListedTable, Listing};
use noetl_core::{Context, Error, Result, Settings};

/// Leaves room in a step's name for a number and a suffix.
const NAME_BYTES: usize = 48;

#[derive(Args)]
pub(crate) struct Mirror {
    /// Capture the tables of the database that this credential names
    #[arg(long, value_name = "CREDENTIAL")]
    from: Option<String>,
    /// Keep a copy of each in this PostgreSQL database
    #[arg(long, value_name = "CREDENTIAL", requires = "from")]
    to: Option<String>,
    /// Only these tables, such as 'public.*,sales.orders'
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',', requires = "from")]
    tables: Vec<glob::Pattern>,
}

async fn list(name: &str, settings: &Settings) -> Result<Listing> {
    if name.contains([':', '=', '{']) {
        return Err(Error::invalid(
            "give a credential's name, such as `shop` for NOETL_CREDENTIAL_SHOP, so that the playbook holds no secret",
        ));
    }
    let credential = settings.credentials().get(name)?;
    for lister in noetl_connectors::builtin().table_listers {
        if let Some(listing) =
            lister(name, &credential, settings).await.context(format!("credential `{name}`"))?
        {
            return Ok(listing);
        }
    }
    Err(Error::invalid(format!("credential `{name}` is not for a database that can be captured")))
}

/// Text as a YAML value that no template is found in.
fn literal(text: &str) -> String {
    let is_template = ["{{", "{%", "{#"].iter().any(|start| text.contains(start));
    let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
    match serde_json::Value::from(text) {
        quoted if is_template => serde_json::Value::from(format!("{{{{ {quoted} }}}}")).to_string(),
        _ if plain && text.contains(['_', '.']) && text.starts_with(char::is_alphabetic) => {
            text.to_owned()
        }
        quoted => quoted.to_string(),
    }
}

/// A name that SQL can write with no quotes.
fn step_name(text: &str) -> String {
    let letter = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' };
    let name: String = text.chars().map(letter).take(NAME_BYTES).collect();
    if name.starts_with(char::is_alphabetic) { name } else { format!("t_{name}") }
}

fn target_name(table: &ListedTable) -> String {
    let part = |name: &String| match step_name(name) == *name {
        true => name.clone(),
        false => format!("\"{}\"", name.replace('"', "\"\"")),
    };
    let schema = (!table.is_in_default_schema).then(|| part(&table.schema) + ".");
    schema.unwrap_or_default() + &part(&table.name)
}

impl Mirror {
    /// `None` with no `--from`.
    pub(crate) async fn playbook(
        &self,
        folder: &Path,
        settings: &Settings,
    ) -> Result<Option<String>> {
        let Some(from) = &self.from else { return Ok(None) };
        let Listing { kind, server, mut tables } = list(from, settings).await?;
        let mut target = None;
        if let Some(to) = &self.to {
            let listing = list(to, settings).await?;
            if listing.server == server {
                return Err(Error::invalid(format!("`{from}` and `{to}` are one database")));
            }
            if noetl_connectors::builtin().sinks.keys().iter().all(|(own, _)| *own != listing.kind)
            {
                return Err(Error::invalid(format!(
                    "`{to}` cannot be written: there is no `{}` sink",
                    listing.kind
                )));
            }
            target = Some((listing.kind, literal(to)));
        }
        let matches = |pattern: &glob::Pattern, table: &ListedTable| {
            pattern.matches(&format!("{}.{}", table.schema, table.name))
                || pattern.matches(&table.name)
        };
        if let Some(idle) =
            self.tables.iter().find(|own| !tables.iter().any(|table| matches(own, table)))
        {
            return Err(Error::invalid(format!("no table of `{from}` matches `{idle}`")));
        }
        tables.retain(|table| {
            self.tables.is_empty() || self.tables.iter().any(|own| matches(own, table))
        });
        if tables.is_empty() {
            return Err(Error::failed(format!("`{from}` has no tables that this user can see")));
        }

        let name = folder.file_name().and_then(|name| name.to_str()).unwrap_or(from);
        let (name, auth) = (literal(&step_name(name)), literal(from));
        let mut text = format!(
            "apiVersion: noetl.io/v2\nkind: Playbook\nmetadata:\n  name: {name}\n\nworkflow:"
        );
        let mut taken = HashSet::new();
        for table in &tables {
            let names =
                [step_name(&table.name), step_name(&format!("{}_{}", table.schema, table.name))];
            let numbered = (2..).map(|number| format!("{}_{number}", step_name(&table.name)));
            let steps =
                |name: &String| [name.clone(), format!("{name}_changes"), format!("{name}_copy")];
            let mut choices = names.into_iter().chain(numbered).map(|name| steps(&name));
            let own = choices
                .find(|own| own.iter().all(|name| !taken.contains(name)))
                .unwrap_or_default();
            let [kept, changes, copy] = own.each_ref().map(|name| literal(name));
            taken.extend(own);
            let written = literal(&table.written);
            text += &format!(
                "
  - step: {changes}
    kind: source
    on_schema_change: follow
    tool: {{kind: {kind}, auth: {auth}, table: {written}, cdc: true}}
  - step: {kept}
    kind: table
    upstream: {changes}
"
            );
            let Some((kind, auth)) = &target else { continue };
            let written = literal(&target_name(table));
            text += &format!(
                "  - step: {copy}
    kind: sink
    upstream: {kept}
    mode: upsert
    delivery: exactly_once
    tool: {{kind: {kind}, auth: {auth}, table: {written}}}
"
            );
        }
        Ok(Some(text))
    }
}
