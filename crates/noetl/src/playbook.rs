//! The playbook that a command names: reading it and checking it.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use clap::Args;
use noetl_core::{Error, ErrorKind, Result, Settings};
use noetl_playbook::{MAX_PLAYBOOK_BYTES, Playbook};
use noetl_proto::SubmitRequest;

#[derive(Args)]
pub(crate) struct PlaybookFile {
    /// The playbook's YAML file
    pub playbook: PathBuf,
    /// Override a workload value
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    set: Vec<(String, String)>,
}

fn parse_assignment(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

impl PlaybookFile {
    pub(crate) fn read(&self) -> Result<SubmitRequest> {
        let file_name = self.playbook.display().to_string();
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::invalid(format!("cannot read {file_name}: {cause}"))
        };
        let mut bytes = Vec::new();
        let limit = MAX_PLAYBOOK_BYTES as u64;
        fs::File::open(&self.playbook)
            .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
            .map_err(|error| unreadable(&error))?;
        if bytes.len() as u64 > limit {
            return Err(unreadable(&format!("a playbook may have at most {limit} bytes")));
        }
        let playbook = String::from_utf8(bytes).map_err(|_| unreadable(&"it is not UTF-8 text"))?;
        let folder = self.playbook.parent().filter(|folder| *folder != Path::new(""));
        let base_dir = folder.unwrap_or(Path::new(".")).canonicalize()?.display().to_string();
        let set: BTreeMap<_, _> = self.set.iter().cloned().collect();
        Ok(SubmitRequest { playbook, file_name, base_dir, set, ..SubmitRequest::default() })
    }

    /// Validates it, and returns its plan as text.
    pub(crate) async fn check(&self, settings: &Settings) -> Result<String> {
        check(&self.read()?, settings).await
    }
}

async fn check(request: &SubmitRequest, settings: &Settings) -> Result<String> {
    let SubmitRequest { playbook, file_name, base_dir, set, .. } = request;
    noetl_worker::check(settings, playbook, file_name, Path::new(base_dir), set).await
}

/// Refuses a playbook that is plainly wrong before anything is started or stored.
pub(crate) async fn parse(request: &SubmitRequest, settings: &Settings) -> Result<Playbook> {
    let (playbook, mut diagnostics) = noetl_playbook::parse(&request.playbook, &request.file_name);
    let mut workload = playbook.workload.clone();
    noetl_playbook::apply_set(&mut workload, &request.set)?;
    playbook.check_workload(&workload, &mut diagnostics);
    let Err(found) = diagnostics.into_result() else { return Ok(playbook) };
    // The full check adds the errors in its SQL, so that all are reported at once.
    let all = check(request, settings).await.err();
    Err(all.filter(|all| all.kind() == ErrorKind::Invalid).unwrap_or(found))
}
