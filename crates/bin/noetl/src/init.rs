//! `noetl init`: a starter playbook that runs as it is.

use std::{fs, path::Path};

use noetl_core::{Context, Error, Result};

use crate::output::say;

const FILES: [(&str, &str); 2] = [
    ("playbook.yaml", include_str!("starter/playbook.yaml")),
    ("orders.csv", include_str!("starter/orders.csv")),
];
/// The starter's sink, which a run would overwrite.
const OUTPUT: &str = "revenue.csv";

pub(crate) fn run(folder: &Path) -> Result<()> {
    let names = FILES.iter().map(|(name, _)| *name).chain([OUTPUT]);
    if let Some(taken) =
        names.map(|name| folder.join(name)).find(|path| path.symlink_metadata().is_ok())
    {
        let taken = taken.display();
        return Err(Error::failed(format!("{taken} exists already: name another folder")));
    }
    fs::create_dir_all(folder).context(folder.display())?;
    for (name, text) in FILES {
        let path = folder.join(name);
        fs::write(&path, text).context(path.display())?;
        say(format_args!("wrote {}", path.display()));
    }
    say(format_args!("next: noetl run {}", folder.join(FILES[0].0).display()));
    Ok(())
}
