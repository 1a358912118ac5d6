//! DROP, of any kind of object.

use datafusion::sql::sqlparser::ast::ObjectName;
use noetl_catalog::PUBLIC;
use noetl_core::Result;
use noetl_pb::ObjectKind;

use super::{of_another_kind, owned, roles};
use crate::{
    session::Session,
    sql::{last_part, unsupported},
};

pub(super) async fn drop(
    session: &mut Session,
    kind: ObjectKind,
    names: &[ObjectName],
    if_exists: bool,
    cascade: bool,
) -> Result<()> {
    let mut objects = Vec::new();
    for name in names {
        if kind == ObjectKind::Schema && last_part(name) == PUBLIC {
            return Err(unsupported("dropping schema public"));
        }
        objects.extend(owned(session, kind, name, if_exists)?);
    }
    for object in &objects {
        if object.kind() != kind {
            return Err(of_another_kind("DROP", object));
        }
        if kind == ObjectKind::Sequence && !object.depends_on.is_empty() {
            return Err(unsupported(format!(
                "dropping \"{}\" apart from the table that it numbers",
                object.name
            )));
        }
    }
    if objects.is_empty() {
        return Ok(());
    }
    let before = session.server.engine.committed();
    let change = move |edit: &mut noetl_catalog::Edit<'_>| {
        objects
            .iter()
            .filter(|object| object.role.is_some())
            .try_for_each(|role| roles::forget(edit, &role.name))?;
        edit.drop(&Vec::from_iter(objects.iter().map(|object| object.id)), cascade)
    };
    session.alter(change).await?;
    session.notices.extend(unwritten_changes(&before, &session.server.engine.committed()));
    Ok(())
}

/// A notice for each sink with `roll` that was dropped while changes waited for their file.
fn unwritten_changes(before: &crate::Committed, after: &crate::Committed) -> Vec<String> {
    let is_kept = |id: u64| after.pipelines.iter().any(|own| own.id == id);
    let mut notices = Vec::new();
    for pipeline in before.pipelines.iter().filter(|own| !is_kept(own.id)) {
        let log = |node| before.progress.get(&pipeline.id)?.logs.get(&node);
        for step in &pipeline.steps {
            let rolling = step.sink.as_ref().filter(|feed| feed.waiting_bytes > 0);
            if rolling.and_then(|feed| log(feed.node)).is_some_and(|own| own.backlog_bytes > 0) {
                let name = &step.name;
                notices.push(format!(
                    "sink \"{name}\" had changes waiting for a file, which were not written"
                ));
            }
        }
    }
    notices
}
