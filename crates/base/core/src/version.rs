//! What a process tells the others about its own version, so that a cluster can be upgraded a
//! process at a time.
//!
//! A *feature level* numbers what a process understands of stored formats and messages. Meta keeps
//! the cluster's level, and raises it once every process offers a higher one. Anything that an older
//! process would misread or drop gets a new level, and is used only once the cluster has that.

use std::fmt;

/// Plans may have a `parallelism`.
pub const PARALLELISM_LEVEL: u32 = 3;
/// The highest level that this build can offer.
pub const FEATURE_LEVEL: u32 = PARALLELISM_LEVEL;
/// The lowest level at which this build can run: the catalog of objects, and version 2 of plans.
pub const OLDEST_FEATURE_LEVEL: u32 = 2;

#[derive(Clone, Debug, Default)]
pub struct Version {
    pub release: String,
    pub feature_level: u32,
}

impl Version {
    pub fn own(feature_level: u32) -> Self {
        Self { release: env!("CARGO_PKG_VERSION").to_owned(), feature_level }
    }

    /// Reads what `Display` wrote. Release 0.1.0 is the only one that advertises nothing.
    pub fn advertised(text: &str) -> Self {
        let parsed = text.split_once(" level ").and_then(|(release, level)| {
            Some(Self { release: release.to_owned(), feature_level: level.parse().ok()? })
        });
        parsed.unwrap_or_else(|| Self { release: "0.1.0".to_owned(), feature_level: 1 })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} level {}", self.release, self.feature_level)
    }
}
