//! `noetl init`: a starter playbook that runs as it is, or one that mirrors a database.

use std::{fs, path::Path};

use noetl_core::{Context, Error, Result, Settings};

use crate::{mirror::Mirror, output::say};

const FILES: [(&str, &str); 2] = [
    ("playbook.yaml", include_str!("starter/playbook.yaml")),
    ("orders.csv", include_str!("starter/orders.csv")),
];
/// The starter's sink, which a run would overwrite.
const OUTPUT: &str = "revenue.csv";

pub(crate) async fn run(folder: &Path, mirror: &Mirror, settings: &Settings) -> Result<()> {
    let playbook = folder.join(FILES[0].0).display().to_string();
    match mirror.playbook(folder, settings).await? {
        Some(text) => {
            write(folder, &[(FILES[0].0, &text)], None)?;
            say(format_args!("next: noetl doctor {playbook} && noetl run {playbook} --follow"));
        }
        None => {
            write(folder, &FILES, Some(OUTPUT))?;
            say(format_args!("next: noetl run {playbook}"));
        }
    }
    Ok(())
}

fn write(folder: &Path, files: &[(&str, &str)], output: Option<&str>) -> Result<()> {
    let names = files.iter().map(|(name, _)| *name).chain(output);
    if let Some(taken) =
        names.map(|name| folder.join(name)).find(|path| path.symlink_metadata().is_ok())
    {
        let taken = taken.display();
        return Err(Error::failed(format!("{taken} exists already: name another folder")));
    }
    fs::create_dir_all(folder).context(folder.display())?;
    for (name, text) in files {
        let path = folder.join(name);
        fs::write(&path, text).context(path.display())?;
        say(format_args!("wrote {}", path.display()));
    }
    Ok(())
}
