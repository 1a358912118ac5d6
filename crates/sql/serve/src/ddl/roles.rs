//! CREATE and ALTER ROLE, GRANT and REVOKE.

use noetl_catalog::{Catalog, DEFAULT_OWNER, EVERYONE, Edit, PUBLIC, ROLES, describe, is_relation};
use noetl_core::{Error, Result};
use noetl_net::scram::Verifier;
use noetl_pb::{CatalogObject, Grant, ObjectKind, Role};

use super::{catalog, objects::update, owned};
use crate::{
    session::Session,
    sql::{GrantOn, Granting, RoleOption, quoted_ident, unsupported},
};

fn role<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a CatalogObject> {
    catalog.in_schema(ROLES, name).ok_or_else(|| {
        Error::invalid(format!("role \"{name}\" does not exist")).with_sqlstate("42704")
    })
}

/// Checks the name of an object's new owner. The administrator goes by the session's user name.
pub(super) fn owner(session: &Session, name: &str) -> Result<String> {
    match name {
        "current_user" => Ok(session.variables.current_user().to_owned()),
        _ if name == session.variables.user || name == DEFAULT_OWNER => Ok(name.to_owned()),
        _ => role(&*catalog(session)?, name).map(|role| role.name.clone()),
    }
}

fn change_role(edit: &mut Edit<'_>, name: &str, change: impl FnOnce(&mut Role)) -> Result<()> {
    let id = role(edit.catalog(), name)?.id;
    edit.update(id, |object| change(object.role.get_or_insert_default()))
}

/// Adds or removes items, and keeps no item twice.
fn toggle<T: Clone + PartialEq>(list: &mut Vec<T>, items: &[T], adds: bool) {
    list.retain(|own| !items.contains(own));
    list.extend(items.iter().filter(|_| adds).cloned());
}

pub(super) async fn define(
    session: &mut Session,
    name: &str,
    is_new: bool,
    options: &[RoleOption],
) -> Result<()> {
    let (catalog, name) = (catalog(session)?, name.to_owned());
    let is_own_password = !is_new
        && name == session.variables.login_role
        && options.iter().all(|own| matches!(own, RoleOption::Password(_)));
    if !is_own_password {
        catalog.check_superuser(&session.variables.role, "create or alter a role")?;
    }
    if [EVERYONE, DEFAULT_OWNER, "none", ""].contains(&name.as_str())
        || name.contains(':')
        || name.starts_with("pg_")
    {
        return Err(
            Error::invalid(format!("\"{name}\" cannot be a role's name")).with_sqlstate("42939")
        );
    }
    if is_new && session.server.engine.security().token().is_none() {
        session.warnings.push("NOETL_API_TOKEN is not set, so any other user name is the administrator, with no password".into());
    }
    let mut verifier = None;
    for option in options {
        match option {
            RoleOption::Password(password) => {
                let given = password
                    .as_ref()
                    .map(|secret| secret.expose())
                    .filter(|password| !password.is_empty());
                // psql's `\password` sends a verifier.
                verifier = Some(
                    given
                        .map(|given| {
                            Verifier::parse(given)
                                .unwrap_or_else(|| Verifier::new(given))
                                .to_string()
                        })
                        .unwrap_or_default(),
                );
            }
            RoleOption::MemberOf(groups) => {
                groups.iter().try_for_each(|group| role(&catalog, group).map(drop))?
            }
            _ => {}
        }
    }
    let options = options.to_vec();
    let change = move |edit: &mut Edit<'_>| {
        if is_new {
            // The administrator may have made objects while it went by this name.
            let namesakes = Vec::from_iter(
                edit.catalog()
                    .objects()
                    .filter(|object| object.owner == name)
                    .map(|object| object.id),
            );
            let (schema, kind, owner) =
                (ROLES.into(), ObjectKind::Role.into(), DEFAULT_OWNER.to_owned());
            edit.add(CatalogObject {
                schema,
                name: name.clone(),
                kind,
                owner: owner.clone(),
                ..CatalogObject::default()
            })?;
            namesakes
                .into_iter()
                .try_for_each(|id| edit.update(id, |object| object.owner.clone_from(&owner)))?;
        }
        change_role(edit, &name, |role| {
            for option in &options {
                match option {
                    RoleOption::Login(is_on) => role.can_log_in = *is_on,
                    RoleOption::Superuser(is_on) => role.is_superuser = *is_on,
                    RoleOption::Password(_) => role.verifier = verifier.clone().unwrap_or_default(),
                    RoleOption::MemberOf(groups) => toggle(&mut role.member_of, groups, true),
                }
            }
        })
    };
    session.alter(change).await
}

/// Takes away all that was granted to a role that is being dropped, so that a namesake inherits nothing.
pub(super) fn forget(edit: &mut Edit<'_>, name: &str) -> Result<()> {
    if let Some(object) = edit.catalog().objects().find(|object| object.owner == name) {
        return Err(Error::invalid(format!(
            "cannot drop the role \"{name}\", because it owns the {}",
            describe(object)
        ))
        .with_sqlstate("2BP01"));
    }
    Vec::from_iter(edit.catalog().objects().map(|object| object.id)).into_iter().try_for_each(
        |id| {
            edit.update(id, |object| {
                object.grants.retain(|grant| grant.role != name);
                object.default_grants.retain(|grant| grant.role != name);
                object
                    .role
                    .iter_mut()
                    .for_each(|role| role.member_of.retain(|group| group != name));
            })
        },
    )
}

fn privileges(statement: &Granting, known: &[&str]) -> Result<Vec<Grant>> {
    let mut grants = Vec::new();
    for given in statement.privileges.iter().map(|privilege| privilege.to_uppercase()) {
        let meant = Vec::from_iter(known.iter().filter(|own| given == "ALL" || **own == given));
        if meant.is_empty() {
            return Err(unsupported(format!("the privilege {given} on this kind of object")));
        }
        let grant = |privilege: &&&str| {
            Vec::from_iter(
                statement
                    .roles
                    .iter()
                    .map(|role| Grant { role: role.clone(), privilege: privilege.to_string() }),
            )
        };
        grants.extend(meant.iter().flat_map(grant));
    }
    Ok(grants)
}

pub(super) async fn grant(session: &mut Session, statement: &Granting) -> Result<()> {
    let (catalog, adds) = (catalog(session)?, statement.grants);
    statement
        .roles
        .iter()
        .filter(|name| *name != EVERYONE)
        .try_for_each(|name| role(&catalog, name).map(drop))?;
    let schema_names =
        |names: &[String]| Vec::from_iter(names.iter().map(|name| vec![quoted_ident(name)].into()));
    let (kind, names) = match &statement.on {
        None | Some(GrantOn::Credentials(_)) => return grant_to_roles(session, statement).await,
        Some(GrantOn::Objects(kind, names)) => (*kind, names.clone()),
        Some(GrantOn::AllInSchemas(_, schemas) | GrantOn::NewInSchemas(schemas)) => {
            (ObjectKind::Schema, schema_names(schemas))
        }
    };
    if kind == ObjectKind::Schema
        && catalog.schema(PUBLIC).is_none()
        && catalog.is_superuser(&session.variables.role)
    {
        let add = |edit: &mut Edit<'_>| {
            edit.add_public();
            Ok(0)
        };
        session.server.engine.edit(&add).await?;
    }
    let mut objects = names
        .iter()
        .filter_map(|name| owned(session, kind, name, false).transpose())
        .collect::<Result<Vec<_>>>()?;
    let (mut kind, is_default) = (kind, matches!(statement.on, Some(GrantOn::NewInSchemas(_))));
    if let Some(GrantOn::AllInSchemas(wanted, schemas)) = &statement.on {
        let is_wanted = |object: &&CatalogObject| {
            if *wanted == ObjectKind::Table {
                is_relation(object)
            } else {
                object.kind() == *wanted
            }
        };
        (kind, objects) = (
            *wanted,
            schemas
                .iter()
                .flat_map(|schema| catalog.members(schema))
                .filter(is_wanted)
                .cloned()
                .collect(),
        );
        objects
            .iter()
            .try_for_each(|object| catalog.check_owner(&session.variables.role, object))?;
    }
    let grants = privileges(
        statement,
        match kind {
            ObjectKind::Schema if !is_default => &["USAGE", "CREATE"],
            ObjectKind::Sequence => &["USAGE", "SELECT", "UPDATE"],
            _ => &["SELECT", "INSERT", "UPDATE", "DELETE", "TRUNCATE"],
        },
    )?;
    let is_open = |object: &CatalogObject| {
        object.name == PUBLIC
            && grants.iter().any(|grant| grant.privilege == "USAGE" && grant.role == EVERYONE)
    };
    if !adds && kind == ObjectKind::Schema && objects.iter().any(is_open) {
        session.warnings.push("every role keeps USAGE on schema public".into());
    }
    let change = move |object: &mut CatalogObject| {
        toggle(
            if is_default { &mut object.default_grants } else { &mut object.grants },
            &grants,
            adds,
        )
    };
    session
        .alter(move |edit| objects.iter().try_for_each(|object| update(edit, object, &change)))
        .await
}

/// Memberships and credentials are kept with the role that has them.
async fn grant_to_roles(session: &mut Session, statement: &Granting) -> Result<()> {
    let catalog = catalog(session)?;
    catalog.check_superuser(&session.variables.role, "grant a role or a credential")?;
    let (items, is_credential) = match &statement.on {
        Some(GrantOn::Credentials(names)) => {
            privileges(statement, &["USAGE"]).map(|_| (names.clone(), true))?
        }
        _ => statement
            .privileges
            .iter()
            .try_for_each(|group| role(&catalog, group).map(drop))
            .map(|()| (statement.privileges.clone(), false))?,
    };
    let (roles, adds) = (statement.roles.clone(), statement.grants);
    let change = move |role: &mut Role| {
        toggle(
            if is_credential { &mut role.credentials } else { &mut role.member_of },
            &items,
            adds,
        )
    };
    session
        .alter(move |edit| roles.iter().try_for_each(|name| change_role(edit, name, &change)))
        .await
}
