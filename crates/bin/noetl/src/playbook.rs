//! The playbook that a command names: reading it and checking it.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use clap::Args;
use noetl_connectors::builtin;
use noetl_core::{Error, ErrorKind, Result, Settings};
use noetl_pb::SubmitRequest;
use noetl_playbook::{MAX_PLAYBOOK_BYTES, Playbook};

use crate::output::{data, say};

#[derive(Args)]
pub(crate) struct PlaybookFile {
    /// The playbook's YAML file
    pub playbook: PathBuf,
    /// Override a workload value
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    pub set: Vec<(String, String)>,
}

pub(crate) fn parse_assignment(text: &str) -> Result<(String, String), String> {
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
        for key in set.keys().filter(|key| is_unused(key, &playbook, &file_name)) {
            say(format_args!(
                "warning: --set {key} has no effect: it is not in `workload`, and no template uses it"
            ));
        }
        Ok(SubmitRequest { playbook, file_name, base_dir, set, ..SubmitRequest::default() })
    }

    pub(crate) async fn validate(&self, settings: &Settings) -> Result<()> {
        let name = self.playbook.display();
        let request = self.read()?;
        let checked = check(&request, settings).await?;
        for warning in parse(&request, settings).await?.unused_source_warnings() {
            say(format_args!("warning: {warning}"));
        }
        match checked {
            (_, None) => say(format_args!("{name} is valid")),
            (_, Some(unchecked)) => {
                say(format_args!("{name} has no mistakes so far, but {unchecked}"))
            }
        }
        Ok(())
    }

    pub(crate) async fn explain(&self, settings: &Settings) -> Result<()> {
        data(check(&self.read()?, settings).await?.0.trim_end())
    }
}

/// The name of the playbook in a file. One with mistakes is refused, as its name may be among them.
pub(crate) fn name_in_file(path: &Path) -> Result<String> {
    let request = PlaybookFile { playbook: path.to_owned(), set: Vec::new() }.read()?;
    let (playbook, mistakes) =
        noetl_playbook::parse(&request.playbook, &request.file_name, &builtin());
    mistakes.into_result().map(|()| playbook.name)
}

/// Whether a key is neither in the workload nor named by a template. It errs towards `false`: a
/// template that names the key's parent may use all of it.
fn is_unused(key: &str, text: &str, file_name: &str) -> bool {
    fn path(name: &str) -> Vec<&str> {
        name.split('.').skip_while(|part| *part == "workload").collect()
    }
    let (key, (playbook, mistakes)) =
        (path(key), noetl_playbook::parse(text, file_name, &builtin()));
    let declared = key.iter().try_fold(&playbook.workload, |value, part| value.get(part));
    let templates = [("{{", "}}"), ("{%", "%}")].into_iter().flat_map(|(open, close)| {
        text.split(open).skip(1).filter_map(move |rest| rest.split(close).next())
    });
    let mut names = templates
        .flat_map(|template| template.split(|c: char| !c.is_alphanumeric() && !"_.".contains(c)));
    let is_named = names
        .any(|name| path(name).iter().zip(&key).all(|(own, part)| own == part) && !name.is_empty());
    mistakes.is_empty() && declared.is_none() && !is_named
}

async fn check(request: &SubmitRequest, settings: &Settings) -> Result<(String, Option<String>)> {
    let SubmitRequest { playbook, file_name, base_dir, set, .. } = request;
    noetl_worker::check(settings, builtin().into(), playbook, file_name, Path::new(base_dir), set)
        .await
}

/// Refuses a playbook that is plainly wrong before anything is started or stored.
pub(crate) async fn parse(request: &SubmitRequest, settings: &Settings) -> Result<Playbook> {
    let (playbook, mut diagnostics) =
        noetl_playbook::parse(&request.playbook, &request.file_name, &builtin());
    let mut workload = playbook.workload.clone();
    noetl_playbook::apply_set(&mut workload, &request.set)?;
    playbook.check_workload(&workload, &mut diagnostics);
    let Err(found) = diagnostics.into_result() else { return Ok(playbook) };
    // The full check adds the errors in its SQL, so that all are reported at once.
    let all = check(request, settings).await.err();
    Err(all.filter(|all| all.kind() == ErrorKind::Invalid).unwrap_or(found))
}
