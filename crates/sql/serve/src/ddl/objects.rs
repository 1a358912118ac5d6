//! Schemas and sequences, and the name, owner and comment of any object.

use datafusion::sql::sqlparser::ast::{DataType, Expr, ObjectName, SequenceOptions};
use noetl_catalog::{Edit, PUBLIC, describe, function_name, stored_name};
use noetl_core::{Error, Result};
use noetl_pb::{CatalogObject, ObjectKind, Sequence};
use noetl_types::Type;

use super::{catalog, create_object, name_for, new_name, owned, roles, skip};
use crate::{
    session::Session,
    sql::{Alteration, Name, constant, last_part, unsupported},
    system,
};

pub(super) async fn create_schema(
    session: &mut Session,
    name: &str,
    if_not_exists: bool,
    owner: Option<&str>,
) -> Result<()> {
    let catalog = catalog(session)?;
    if name == PUBLIC || catalog.schema(name).is_some() {
        return skip(session, if_not_exists, format!("schema \"{name}\" already exists"), "42P06");
    }
    catalog.check_superuser(&session.variables.role, "create a schema")?;
    let is_prefix = catalog
        .objects()
        .any(|object| object.name.strip_prefix(name).is_some_and(|rest| rest.starts_with('.')));
    if name.is_empty()
        || name.contains('.')
        || name.starts_with("pg_")
        || system::is_schema(name)
        || is_prefix
    {
        return Err(
            Error::invalid(format!("\"{name}\" cannot be a schema's name")).with_sqlstate("42939")
        );
    }
    let owner = owner.map_or(Ok(session.variables.current_user().to_owned()), |owner| {
        roles::owner(session, owner)
    })?;
    let schema = CatalogObject { name: name.to_owned(), owner, ..CatalogObject::default() };
    session.alter(move |edit| edit.add(schema.clone()).map(drop)).await
}

pub(super) fn sequence(sql_type: &Type, options: &[SequenceOptions]) -> Result<Sequence> {
    let invalid = |why: &str| Error::invalid(format!("a sequence {why}")).with_sqlstate("22023");
    let most = match sql_type {
        Type::Int2 => i16::MAX.into(),
        Type::Int4 => i32::MAX.into(),
        Type::Int8 => i64::MAX,
        _ => return Err(invalid("is of smallint, integer or bigint")),
    };
    let number = |expr: &Expr| {
        constant(expr, &Type::Int8, &[])
            .flatten()
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| invalid("takes whole numbers"))
    };
    let (mut increment, mut start, mut least, mut greatest) = (1, None, None, None);
    for option in options {
        match option {
            SequenceOptions::IncrementBy(step, _) => increment = number(step)?,
            SequenceOptions::StartWith(first, _) => start = Some(number(first)?),
            SequenceOptions::MinValue(bound) => least = bound.as_ref().map(number).transpose()?,
            SequenceOptions::MaxValue(bound) => {
                greatest = bound.as_ref().map(number).transpose()?
            }
            SequenceOptions::Cycle(true) => {}
            SequenceOptions::Cache(size) if number(size)? == 1 => {}
            other => return Err(unsupported(other.to_string().trim())),
        }
    }
    let rises = increment > 0;
    let (least, greatest) = (
        least.unwrap_or(if rises { 1 } else { -most - 1 }),
        greatest.unwrap_or(if rises { most } else { -1 }),
    );
    let start = start.unwrap_or(if rises { least } else { greatest });
    if increment == 0 || !(least..=greatest).contains(&start) {
        return Err(invalid("must move, and start between its bounds"));
    }
    Ok(Sequence { start, increment, least, greatest, r#type: sql_type.to_string() })
}

pub(super) async fn create_sequence(
    session: &mut Session,
    name: &ObjectName,
    if_not_exists: bool,
    sql_type: Option<&DataType>,
    options: &[SequenceOptions],
) -> Result<()> {
    let sequence = Some(sequence(
        &sql_type.map_or(Ok(Type::Int8), |given| given.to_string().parse())?,
        options,
    )?);
    if let Some(name) = new_name(session, name, false, if_not_exists)? {
        create_object(
            session,
            name,
            CatalogObject {
                kind: ObjectKind::Sequence.into(),
                sequence,
                ..CatalogObject::default()
            },
        )
        .await?;
    }
    Ok(())
}

/// A schema that the transaction has made has no lasting id yet, so one is found by its name.
pub(super) fn update(
    edit: &mut Edit<'_>,
    object: &CatalogObject,
    change: impl FnOnce(&mut CatalogObject),
) -> Result<()> {
    let by_name = edit
        .catalog()
        .in_schema(&object.schema, &object.name)
        .filter(|_| matches!(object.kind(), ObjectKind::Schema | ObjectKind::Role));
    edit.update(by_name.map_or(object.id, |found| found.id), change)
}

pub(super) async fn alter(
    session: &mut Session,
    kind: ObjectKind,
    name: &ObjectName,
    if_exists: bool,
    change: &Alteration,
) -> Result<()> {
    let Some(object) = owned(session, kind, name, if_exists)? else { return Ok(()) };
    let catalog = catalog(session)?;
    let ((schema, bare), parts) =
        (catalog.name_of(&object), Vec::from_iter(catalog.parts_of(object.id).cloned()));
    let (schema, relation, moved) = match change {
        Alteration::SetOwner(owner) => {
            catalog.check_superuser(&session.variables.role, "change an owner")?;
            let owner = roles::owner(session, owner)?;
            let give = move |edit: &mut Edit<'_>| {
                parts
                    .iter()
                    .chain([&object])
                    .try_for_each(|one| update(edit, one, |one| one.owner.clone_from(&owner)))
            };
            return session.alter(give).await;
        }
        _ if object.schema != PUBLIC => {
            return Err(unsupported(format!("renaming or moving the {}", describe(&object))));
        }
        Alteration::Rename(new) if kind == ObjectKind::Function => {
            (schema, function_name(new), &[][..])
        }
        Alteration::Rename(new) => (schema, new.clone(), &[][..]),
        Alteration::SetSchema(new)
            if [schema, new].iter().any(|own| own.starts_with("pg_temp")) =>
        {
            return Err(unsupported("moving an object into or out of a temporary schema"));
        }
        Alteration::SetSchema(new) => (new.as_str(), bare.to_owned(), &parts[..]),
    };
    let mut names = vec![(
        object.id,
        name_for(session, Name { schema: Some(schema.into()), relation }, false)?,
    )];
    names.extend(moved.iter().map(|part| (part.id, stored_name(schema, catalog.name_of(part).1))));
    session.alter(move |edit| names.iter().try_for_each(|(id, name)| edit.rename(*id, name))).await
}

pub(super) async fn comment(
    session: &mut Session,
    kind: Option<ObjectKind>,
    name: &ObjectName,
    text: &str,
) -> Result<()> {
    let (mut name, column, text) =
        (name.clone(), kind.is_none().then(|| last_part(name)), text.to_owned());
    name.0.truncate(name.0.len() - usize::from(column.is_some()));
    let Some(object) = owned(session, kind.unwrap_or(ObjectKind::Table), &name, false)? else {
        return Ok(());
    };
    if let Some(column) =
        column.as_ref().filter(|column| object.columns.iter().all(|own| own.name != **column))
    {
        return Err(Error::invalid(format!(
            "column \"{column}\" of relation \"{}\" does not exist",
            object.name
        ))
        .with_sqlstate("42703"));
    }
    let change = move |object: &mut CatalogObject| match &column {
        Some(column) => object
            .columns
            .iter_mut()
            .filter(|own| own.name == *column)
            .for_each(|own| own.comment.clone_from(&text)),
        None => object.comment.clone_from(&text),
    };
    session.alter(move |edit| update(edit, &object, &change)).await
}
