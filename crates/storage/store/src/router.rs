//! Tiers and scopes, and the choice of a tier for a result. No I/O.

use std::{fmt, str::FromStr, sync::Once, time::Duration};

use noetl_core::{CloudTier, Error, KB, MB, Result};
use serde::{Deserialize, Serialize};

use crate::PutOptions;

/// Tiers that take a result in one piece hold less than this.
pub(crate) const MAX_WHOLE_BYTES: u64 = 128 * MB;

/// A kind of storage that a result can be kept in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    Memory,
    Kv,
    Disk,
    S3,
    Gcs,
    Db,
    DuckDb,
    EventLog,
}

/// How long a result is kept: until its step, execution or workflow ends, or for ever. Shortest
/// first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Step,
    Execution,
    Workflow,
    #[serde(rename = "permanent", alias = "forever")]
    Forever,
}

impl Tier {
    pub(crate) const ALL: [Self; 8] = [
        Self::Memory,
        Self::Kv,
        Self::Disk,
        Self::S3,
        Self::Gcs,
        Self::Db,
        Self::DuckDb,
        Self::EventLog,
    ];

    /// Reads a tier's name. `object` means `disk`, with a warning once per process that names
    /// `reference`: the ref, or the step, that used it.
    pub fn parse(word: &str, reference: &str) -> Result<Self> {
        static WARNING: Once = Once::new();
        if word.eq_ignore_ascii_case("object") {
            WARNING.call_once(|| {
                tracing::warn!(
                    "[storage] DEPRECATED: store='object' is removed; rewriting to 'disk'.\n\
                     Ref: {reference}"
                );
            });
            return Ok(Self::Disk);
        }
        Self::ALL.into_iter().find(|tier| word.eq_ignore_ascii_case(tier.name())).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::invalid(format!("`{word}` is not a tier: use one of {names}"))
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Kv => "kv",
            Self::Disk => "disk",
            Self::S3 => "s3",
            Self::Gcs => "gcs",
            Self::Db => "db",
            Self::DuckDb => "duckdb",
            Self::EventLog => "eventlog",
        }
    }

    /// A result must be smaller than this.
    pub(crate) fn limit_bytes(self) -> u64 {
        match self {
            Self::Memory => 10 * KB,
            Self::EventLog => 65 * KB,
            Self::Kv => MB,
            Self::Db | Self::DuckDb => MAX_WHOLE_BYTES,
            Self::Disk | Self::S3 | Self::Gcs => u64::MAX,
        }
    }

    /// The tier's default scope, and the longest scope that it supports.
    pub(crate) fn scopes(self) -> (Scope, Scope) {
        match self {
            Self::Memory => (Scope::Step, Scope::Step),
            Self::DuckDb => (Scope::Step, Scope::Execution),
            Self::Kv | Self::EventLog => (Scope::Execution, Scope::Execution),
            Self::Disk => (Scope::Execution, Scope::Workflow),
            Self::S3 | Self::Gcs => (Scope::Execution, Scope::Forever),
            Self::Db => (Scope::Workflow, Scope::Forever),
        }
    }

    pub(crate) fn too_large(self) -> Error {
        let limit = self.limit_bytes();
        let limit =
            if limit < MB { format!("{} KB", limit / KB) } else { format!("{} MB", limit / MB) };
        Error::exhausted(format!(
            "the `{self}` tier holds only results under {limit}: use `disk`, or name no tier"
        ))
    }
}

impl From<CloudTier> for Tier {
    fn from(tier: CloudTier) -> Self {
        match tier {
            CloudTier::S3 => Self::S3,
            CloudTier::Gcs => Self::Gcs,
        }
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Scope {
    /// The scope's name in an envelope.
    pub fn name(self) -> &'static str {
        match self {
            Self::Step => "step",
            Self::Execution => "execution",
            Self::Workflow => "workflow",
            Self::Forever => "permanent",
        }
    }
}

impl FromStr for Scope {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        serde_json::from_value(word.to_ascii_lowercase().into()).map_err(|_| {
            Error::invalid(format!(
                "`{word}` is not a scope: use step, execution, workflow or forever"
            ))
        })
    }
}

/// Reads `30m`, `1h`, `7d` or a number of seconds. `forever` is no limit.
pub fn parse_ttl(text: &str) -> Result<Option<Duration>> {
    if matches!(text, "forever" | "permanent" | "-1") {
        return Ok(None);
    }
    let ttl = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    match ttl {
        Ok(ttl) if ttl >= Duration::from_millis(1) => Ok(Some(ttl)),
        _ => Err(Error::invalid(format!("`{text}` is not a TTL such as 30s, 15m, 1h or 7d"))),
    }
}

/// Picks a result's tier and scope. An explicit tier wins, then the access pattern, then size and
/// scope.
pub(crate) fn route(options: &PutOptions, bytes: u64, cloud: Tier) -> Result<(Tier, Scope)> {
    let lasts = |tier: Tier| options.scope.is_none_or(|scope| scope <= tier.scopes().1);
    let safe = |tier: Tier| !options.durable || !matches!(tier, Tier::Memory | Tier::DuckDb);
    let by_size = || {
        let tiers = [Tier::Memory, Tier::Kv, Tier::Disk].into_iter();
        tiers.filter(|tier| bytes < tier.limit_bytes()).find(|tier| lasts(*tier) && safe(*tier))
    };
    let tier = options.tier.or(options.queryable.then_some(Tier::Db)).or_else(by_size);
    let tier = tier.unwrap_or(cloud);
    let (usual_scope, longest_scope) = tier.scopes();
    let scope = options.scope.unwrap_or(usual_scope);
    if bytes >= tier.limit_bytes() {
        Err(tier.too_large())
    } else if !lasts(tier) {
        Err(Error::invalid(format!(
            "the `{tier}` tier cannot keep a result of scope `{}`: its longest scope is `{}`",
            scope.name(),
            longest_scope.name()
        )))
    } else if !safe(tier) {
        Err(Error::invalid(format!("the `{tier}` tier is local to a worker, so never durable")))
    } else {
        Ok((tier, scope))
    }
}
