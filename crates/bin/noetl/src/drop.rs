//! `noetl drop`: removes a playbook, and what other servers keep for it.

use std::path::Path;

use clap::Args;
use noetl_core::{Error, Result};
use noetl_pb::{DropPlaybookRequest, playbooks_client::PlaybooksClient};

use crate::{
    engine::{Needs, Target},
    output::say,
    playbook::name_in_file,
};

#[derive(Args)]
pub(crate) struct DropCommand {
    /// The playbook's name, or its YAML file
    playbook: String,
    /// Also drop the views that read it
    #[arg(long)]
    cascade: bool,
    /// Forget what cannot be cleaned up, and list it
    #[arg(long)]
    force: bool,
}

pub(crate) async fn run(command: DropCommand, target: &Target) -> Result<()> {
    let DropCommand { playbook, cascade, force } = command;
    let path = Path::new(&playbook);
    let is_file = path.extension().is_some_and(|ending| ending == "yaml" || ending == "yml");
    let name = if is_file || playbook.contains('/') { name_in_file(path)? } else { playbook };
    let request = DropPlaybookRequest { playbook: name.clone(), cascade, force };
    let dropped = target.with(Needs::Worker, async |engine| {
        Ok(PlaybooksClient::new(engine.worker().await?).drop_playbook(request).await?.into_inner())
    });
    let dropped = dropped.await?;
    let list: String = dropped.left_behind.iter().map(|item| format!("\n  - {item}")).collect();
    if !dropped.found {
        return Err(Error::not_found(format!("there is no playbook `{name}`")));
    } else if list.is_empty() {
        say(format_args!("`{name}` is dropped"));
    } else if force {
        say(format_args!(
            "`{name}` is dropped. NoETL has forgotten these; remove them by hand:{list}"
        ));
    } else {
        return Err(Error::failed(format!(
            "`{name}` is dropped, but not all is cleaned up:{list}\nRun this again to retry, or \
             add --force to forget them."
        )));
    }
    Ok(())
}
