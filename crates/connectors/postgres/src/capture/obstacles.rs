//! What a DBA must do before a table can be captured.

use noetl_connect::Obstacle;
use noetl_core::Result;

use super::{Postgres, Published, publication, table::Table};
use crate::names::quote;

pub(super) async fn find(database: &Postgres, published: &Published) -> Result<Vec<Obstacle>> {
    let (mut connection, mut found) = (database.connect().await?, Vec::new());
    let server = "SELECT quote_ident(current_user), quote_ident(current_database()), \
        current_setting('wal_level') = 'logical', \
        rolsuper OR rolreplication OR coalesce(pg_has_role(to_regrole('rds_replication'), 'USAGE'), false), \
        has_database_privilege(current_database(), 'CREATE'), \
        current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) > 0 \
          OR EXISTS (SELECT FROM pg_replication_slots WHERE slot_name LIKE 'noetl\\_%' AND database = current_database()), \
        current_setting('max_wal_senders')::int > (SELECT count(*) FROM pg_stat_replication), \
        current_setting('max_replication_slots')::int + 1, current_setting('max_wal_senders')::int + 1 \
        FROM pg_roles WHERE rolname = current_user";
    let server = connection.run(server).await?;
    let [role, name, slots, senders] =
        [0, 1, 7, 8].map(|column| server.value(column).unwrap_or_default());
    let [is_logical, replicates, creates, has_slot, has_sender] =
        [2, 3, 4, 5, 6].map(|column| server.value(column) == Some("t"));
    let (makes_publication, slot) = (published.publication.is_none(), database.slot(None));
    let setting =
        |assignment: String| format!("ALTER SYSTEM SET {assignment}; -- then restart the server");
    let checks = [
        (is_logical, "wal_level is not logical", setting("wal_level = logical".into())),
        (replicates, "the role may not replicate", format!("ALTER ROLE {role} REPLICATION;")),
        (
            creates || !makes_publication,
            "the role may not make a publication",
            format!("GRANT CREATE ON DATABASE {name} TO {role};"),
        ),
        (
            has_slot || !slot.is_own,
            "no replication slot is free",
            setting(format!("max_replication_slots = {slots}")),
        ),
        (has_sender, "no WAL sender is free", setting(format!("max_wal_senders = {senders}"))),
    ];
    found.extend(
        checks.into_iter().filter(|check| !check.0).map(|check| Obstacle::new(check.1, check.2)),
    );
    if !slot.is_own
        && let Err(fault) = slot.confirmed(&mut connection).await?
    {
        found.push(Obstacle::new(
            format!("replication slot {} {fault}", slot.name),
            slot.creation("") + ";",
        ));
    }

    if let Some(schema) = &published.name.schema {
        let may_use = format!(
            "SELECT has_schema_privilege(to_regnamespace({}), 'USAGE')",
            crate::names::literal(quote(schema))
        );
        if connection.run(&may_use).await?.value(0) == Some("f") {
            let grant = format!("GRANT USAGE ON SCHEMA {} TO {role};", quote(schema));
            found.push(Obstacle::new(format!("the role may not use schema {schema}"), grant));
            return Ok(found);
        }
    }
    let (table, refusals) = Table::inspect(&mut connection, &published.name).await?;
    found.extend(refusals);
    let rights = format!(
        "SELECT has_table_privilege(oid, 'SELECT'), pg_has_role(relowner, 'USAGE'), NOT row_security_active(oid) \
         FROM pg_class WHERE oid = {}",
        table.oid
    );
    let rights = connection.run(&rights).await?;
    let [reads, owns, sees_all] = [0, 1, 2].map(|column| rights.value(column) == Some("t"));
    let checks = [
        (
            reads,
            format!("the role may not read {published}"),
            format!("GRANT SELECT ON {published} TO {role};"),
        ),
        (
            sees_all,
            format!("row-level security hides rows of {published}"),
            format!("ALTER ROLE {role} BYPASSRLS;"),
        ),
        (
            owns || !makes_publication,
            format!("only its owner may publish {published}; or else name a DBA's `publication`"),
            format!("ALTER TABLE {published} OWNER TO {role};"),
        ),
    ];
    found.extend(
        checks.into_iter().filter(|check| !check.0).map(|check| Obstacle::new(check.1, check.2)),
    );
    if let Some(name) = &published.publication
        && publication::version(&mut connection, name, &table).await?.is_none()
    {
        let statements = publication::statements(&mut connection, name, &table).await?;
        let problem = format!("publication {name} does not have every change to {published}");
        found.push(Obstacle::new(problem, statements.join("; ") + ";"));
    }
    Ok(found)
}
