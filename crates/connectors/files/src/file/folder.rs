//! A local folder as the place of a sink with `partition_by` or `roll`.

use std::{path::PathBuf, sync::Arc};

use noetl_connect::{Delivery, Environment, Mode, SinkSetup, guard};
use noetl_core::Result;
use noetl_format::Format;
use noetl_objects::Directory;
use object_store::ObjectStore;

use super::FileSink;
use crate::dataset::{Dataset, Destination, Naming};

struct LocalFolder {
    path: PathBuf,
    environment: Environment,
}

impl Destination for LocalFolder {
    fn open(&self) -> Result<Arc<dyn ObjectStore>> {
        Ok(Arc::new(Directory::open(&self.path)?))
    }

    fn describe(&self, key: &str) -> String {
        self.path.join(key).display().to_string()
    }

    /// A folder inside it may be a link.
    fn check(&self, key: &str) -> Result<()> {
        guard::file_path(&self.environment, self.path.join(key)).map(drop)
    }
}

/// A `path` with a format's extension gives its name to the files, and any other is their folder.
pub(super) fn dataset(
    tool: &FileSink,
    setup: SinkSetup,
    environment: &Environment,
) -> Result<Dataset> {
    let ((path, encoding), appends) =
        (tool.name_and_encoding(environment)?, setup.mode == Mode::Append);
    let (folder, stem, extension) = match Format::of_name(&path) {
        None => (&path[..], if appends { "part" } else { "data" }, encoding.extension()),
        Some(_) => {
            let (folder, name) = path.split_at(path.rfind('/').map_or(0, |at| at + 1));
            let (stem, extension) = name.split_at(name.find('.').unwrap_or(name.len()));
            (folder, stem, extension.to_owned())
        }
    };
    let stem = format!("{stem}{}", if appends { "-" } else { "" });
    let path = std::path::absolute(guard::file_path(environment, folder)?.join("."))?;
    let destination = LocalFolder { path, environment: environment.clone() };
    let naming = Naming { folder: String::new(), stem, extension };
    // Here a repeat costs nothing to tell.
    let setup = SinkSetup { delivery: Delivery::ExactlyOnce, ..setup };
    Dataset::new(destination, (naming, encoding), &tool.splitting, &setup, environment)
}
