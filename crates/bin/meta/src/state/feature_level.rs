//! The cluster's feature level, and the refusal of what is older or newer than this process.

use noetl_core::{
    Error, Result,
    version::{FEATURE_LEVEL, Version},
};
use prost::Message;

use super::State;

/// Decodes a stored message, unless it has fields that this build does not know. Protobuf would
/// leave those out, and the next save would lose them.
pub(crate) fn decode_whole<T: Message + Default>(what: &str, bytes: &[u8]) -> Result<T> {
    let message = T::decode(bytes).map_err(|_| Error::corrupt(format!("{what} is damaged")))?;
    if message.encoded_len() < bytes.len() {
        return Err(Error::corrupt(format!("{what} is from a newer NoETL")));
    }
    Ok(message)
}

impl State {
    pub(crate) fn feature_level(&self) -> u32 {
        // The first two levels are the versions of the state.
        self.raised_level.max(self.version).max(1)
    }

    /// Refuses a process that would not understand what the cluster may have stored.
    pub(crate) fn admit(&self, who: &str, version: &Version) -> Result<()> {
        let needed = self.feature_level();
        if version.feature_level >= needed {
            return Ok(());
        }
        let remedy = match needed <= FEATURE_LEVEL && version.release == Version::own(0).release {
            true => "unset its NOETL_FEATURE_LEVEL",
            false => "upgrade it",
        };
        Err(Error::failed(format!(
            "{who} is NoETL {version}, and the cluster is at feature level {needed}: {remedy}"
        )))
    }

    pub(super) fn raise_level(&mut self, level: u32) -> Result<()> {
        let offered = |version: &str| Version::advertised(version).feature_level;
        if self.workers.values().any(|worker| offered(&worker.version) < level) {
            return Err(Error::conflict("an older worker has joined meanwhile"));
        }
        self.raised_level = level.max(self.raised_level);
        Ok(())
    }
}
