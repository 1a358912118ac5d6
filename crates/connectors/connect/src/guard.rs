//! Where a playbook may reach: which hosts, with which credentials, and which files.

use std::{
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    path::{Component, Path, PathBuf},
};

use noetl_core::{Context, Credential, Error, Result, Settings};

use crate::Environment;

/// Amazon's instance metadata over IPv6, which is not in the link-local range.
const METADATA_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);

/// Refuses link-local addresses, where clouds serve a machine's own credentials.
pub fn check_address(settings: &Settings, address: IpAddr) -> Result<()> {
    let link_local = match address.to_canonical() {
        IpAddr::V4(v4) => v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6 == METADATA_V6,
    };
    if link_local && !settings.allow_link_local {
        return Err(Error::denied(format!(
            "{address} is a link-local address; set NOETL_ALLOW_LINK_LOCAL to reach it"
        )));
    }
    Ok(())
}

/// A host's addresses, unless one is link-local and the settings refuse those.
pub async fn resolve(settings: &Settings, host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let found = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await;
    let found = found.map_err(|e| Error::unavailable(format!("cannot resolve `{host}`: {e}")))?;
    found.map(|address| check_address(settings, address.ip()).map(|()| address)).collect()
}

/// Refuses to send a credential to a host that its `hosts` list leaves out.
pub fn check_credential(name: &str, credential: &Credential, host: &str) -> Result<()> {
    if credential.allows_host(host) {
        return Ok(());
    }
    Err(Error::denied(format!("credential `{name}` does not list `{host}` in its `hosts`")))
}

/// Where a playbook's path leads, if the playbook may go there. It need not exist yet.
pub fn file_path(environment: &Environment, path: impl AsRef<Path>) -> Result<PathBuf> {
    let path = path.as_ref();
    if environment.any_file {
        return Ok(environment.base_dir.join(path));
    }
    let Some(root) = &environment.settings.file_root else {
        return Err(Error::denied(format!(
            "{}: playbooks submitted to this server can use no files; set NOETL_FILE_ROOT on its \
             workers to the folder that they may use",
            path.display()
        )));
    };
    let root =
        root.canonicalize().with_context(|| format!("NOETL_FILE_ROOT {}", root.display()))?;
    match follow_links(&root.join(&environment.base_dir).join(path)) {
        Ok(real) if real.starts_with(&root) => Ok(real),
        // The same words whatever the reason, so that they tell nothing about what is outside.
        _ => Err(Error::denied(format!(
            "{} is not inside NOETL_FILE_ROOT ({})",
            path.display(),
            root.display()
        ))),
    }
}

/// Like `canonicalize`, for a path whose last parts may not exist.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut real = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            real.pop();
            continue;
        }
        real.push(part);
        if real.is_symlink() {
            real = real.canonicalize()?;
        }
    }
    Ok(real)
}
