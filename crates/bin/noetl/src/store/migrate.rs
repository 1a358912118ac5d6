//! `noetl store migrate`. The worker copies the objects, and this rewrites the user's own files.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, fchown},
    path::{Path, PathBuf},
};

use noetl_core::{Context, Error, Result};
use noetl_pb::MigrateRequest;
use noetl_store::{find_legacy_uris, rewrite_legacy_uris};

use super::Results;
use crate::output::{data, say};

pub(super) async fn run(results: &mut Results, files: &[PathBuf], dry_run: bool) -> Result<()> {
    let mut uris = BTreeSet::new();
    for file in files {
        uris.extend(find_legacy_uris(&fs::read(file).context(file.display())?));
    }
    let request = MigrateRequest { dry_run, uris: uris.into_iter().collect() };
    let mut reports = results.migrate(request).await?.into_inner();
    let (mut refs, mut failures) = (BTreeMap::new(), 0);
    while let Some(report) = reports.message().await? {
        let (outcome, source, size) = (&report.outcome, &report.source, report.size);
        if !report.error.is_empty() {
            failures += 1;
            say(format_args!("{outcome} {source}: {}", report.error));
        } else if report.r#ref.is_empty() {
            data(format_args!("{outcome} {source} ({size} rows)"))?;
        } else {
            data(format_args!("{outcome} {source} -> {} ({size} bytes)", report.r#ref))?;
            refs.insert(report.source, report.r#ref);
        }
    }
    for file in files {
        let old = fs::read(file).context(file.display())?;
        let new = rewrite_legacy_uris(&old, &refs);
        if *new != *old {
            if !dry_run {
                replace(file, &new).context(file.display())?;
            }
            let outcome = if dry_run { "planned" } else { "rewritten" };
            data(format_args!("{outcome} {}", file.display()))?;
        }
    }
    match failures {
        0 => Ok(()),
        _ => Err(Error::failed(format!(
            "{failures} objects could not be migrated, and the references to them are unchanged"
        ))),
    }
}

/// Swaps the file in one step, so that an interruption leaves the old text or the new.
fn replace(path: &Path, text: &[u8]) -> io::Result<()> {
    let path = path.canonicalize()?;
    let (old, draft_path) = (path.metadata()?, path.with_added_extension("noetl-migrate"));
    let _ = fs::remove_file(&draft_path);
    let mut draft = File::options().write(true).create_new(true).mode(0o600).open(&draft_path)?;
    draft.write_all(text)?;
    // Only root may give a file away, and anyone else's draft has the best owner that it can have.
    let _ = fchown(&draft, Some(old.uid()), Some(old.gid()));
    draft.set_permissions(old.permissions())?;
    draft.sync_all()?;
    fs::rename(&draft_path, &path)
}
