//! The settings that the roles share. Each is a flag and an environment variable.

use std::{fs, path::PathBuf, thread, time::Duration};

use clap::{Args, Command, FromArgMatches, ValueEnum, value_parser};

use crate::{
    Credentials, MB, Secret,
    version::{FEATURE_LEVEL, OLDEST_FEATURE_LEVEL},
};

const STORAGE: &str = "Storage";
const CACHE: &str = "Disk cache";
const ENGINE: &str = "Engine";
const SECURITY: &str = "Security";

/// Keeps sizes in bytes far from overflow.
const MAX_MB: u64 = 1 << 30;

#[derive(Args, Clone, Debug)]
pub struct Settings {
    /// Where the catalog, the cache and, with no bucket, the data are kept
    #[arg(long, env = "NOETL_DATA_DIR", default_value = "./.noetl", global = true)]
    pub data_dir: PathBuf,
    /// Log lines as JSON objects
    #[arg(long, env = "NOETL_LOG_JSON", global = true, value_parser = truth())]
    pub log_json: bool,

    /// The durable tier
    #[arg(long, env = "NOETL_STORAGE_CLOUD_TIER", value_enum, ignore_case = true)]
    #[arg(default_value = "s3", global = true, help_heading = STORAGE)]
    pub cloud_tier: CloudTier,
    /// The S3 or MinIO bucket, optionally with a prefix: `bucket/prefix`
    #[arg(long, env = "NOETL_S3_BUCKET", global = true, help_heading = STORAGE)]
    pub s3_bucket: Option<String>,
    /// The bucket's region
    #[arg(long, env = "NOETL_S3_REGION", global = true, help_heading = STORAGE)]
    pub s3_region: Option<String>,
    /// An S3 endpoint other than Amazon's, such as MinIO
    #[arg(long, env = "NOETL_S3_ENDPOINT", global = true, help_heading = STORAGE)]
    pub s3_endpoint: Option<String>,
    /// The GCS bucket, optionally with a prefix
    #[arg(long, env = "NOETL_GCS_BUCKET", global = true, help_heading = STORAGE)]
    pub gcs_bucket: Option<String>,
    /// A GCS emulator
    #[arg(long, env = "NOETL_GCS_ENDPOINT", global = true, help_heading = STORAGE)]
    pub gcs_endpoint: Option<String>,
    /// The folder that stands in for a bucket [default: objects in the data directory]
    #[arg(long, env = "NOETL_OBJECT_DIR", global = true, help_heading = STORAGE)]
    pub object_dir: Option<PathBuf>,
    /// NATS, for the KV tier and for events
    #[arg(long, env = "NATS_URL", hide_env_values = true, global = true, help_heading = STORAGE)]
    pub nats_url: Option<Secret>,
    /// The NATS user
    #[arg(long, env = "NATS_USER", global = true, help_heading = STORAGE)]
    pub nats_user: Option<String>,
    /// The NATS password
    #[arg(long, env = "NATS_PASSWORD", hide_env_values = true)]
    #[arg(global = true, help_heading = STORAGE)]
    pub nats_password: Option<Secret>,
    /// Copies of the KV bucket and the event stream in a NATS cluster [default: 1 for new ones]
    #[arg(long, env = "NOETL_NATS_REPLICAS", value_parser = value_parser!(u8).range(1..=5))]
    #[arg(global = true, help_heading = STORAGE)]
    pub nats_replicas: Option<u8>,
    /// The size limit of the KV bucket, and of the event stream [default: none for new ones]
    #[arg(long, env = "NOETL_NATS_MAX_BYTES", value_parser = value_parser!(i64).range(1..))]
    #[arg(global = true, help_heading = STORAGE)]
    pub nats_max_bytes: Option<i64>,
    /// PostgreSQL, for the DB tier, `storage: db` and the copy of the control tables
    #[arg(long, env = "NOETL_POSTGRES_URL", hide_env_values = true)]
    #[arg(global = true, help_heading = STORAGE)]
    pub postgres_url: Option<Secret>,
    /// DuckDB's shared library [default: libduckdb on the library path]
    #[arg(long, env = "NOETL_DUCKDB_LIBRARY", global = true, help_heading = STORAGE)]
    pub duckdb_library: Option<PathBuf>,

    /// The cache's folder [default: disk_cache in the data directory]
    #[arg(long, env = "NOETL_STORAGE_LOCAL_CACHE_DIR", global = true, help_heading = CACHE)]
    pub cache_dir: Option<PathBuf>,
    /// The meta pool's size
    #[arg(long, env = "NOETL_STORAGE_LOCAL_META_CACHE_CAPACITY_MB", default_value_t = 256)]
    #[arg(value_parser = value_parser!(u64).range(1..=MAX_MB), global = true, help_heading = CACHE)]
    pub meta_cache_capacity_mb: u64,
    /// The data pool's size
    #[arg(long, env = "NOETL_STORAGE_LOCAL_DATA_CACHE_CAPACITY_MB", default_value_t = 2048)]
    #[arg(value_parser = value_parser!(u64).range(1..=MAX_MB), global = true, help_heading = CACHE)]
    pub data_cache_capacity_mb: u64,
    /// MB a second that each pool accepts; 0 for no limit
    #[arg(long, env = "NOETL_STORAGE_LOCAL_CACHE_INSERT_RATE_MB", default_value_t = 200)]
    #[arg(global = true, help_heading = CACHE)]
    pub cache_insert_rate_mb: u32,
    /// `Quiet` keeps the cache's contents over a restart, and `None` starts cold
    #[arg(long, env = "NOETL_STORAGE_LOCAL_CACHE_RECOVER_MODE", value_enum, ignore_case = true)]
    #[arg(default_value = "quiet", global = true, help_heading = CACHE)]
    pub cache_recover_mode: RecoverMode,
    /// The LSM levels to load ahead of use, such as `0-2,6` or `none`
    #[arg(long, env = "NOETL_STORAGE_LOCAL_CACHE_REFILL_LEVELS", value_parser = parse_levels)]
    #[arg(default_value = "0-6", global = true, help_heading = CACHE)]
    pub cache_refill_levels: u8,
    /// The meta pool's own insert rate
    #[arg(long, env = "NOETL_STORAGE_LOCAL_META_CACHE_INSERT_RATE_MB")]
    #[arg(global = true, help_heading = CACHE)]
    pub meta_cache_insert_rate_mb: Option<u32>,
    /// The data pool's own insert rate
    #[arg(long, env = "NOETL_STORAGE_LOCAL_DATA_CACHE_INSERT_RATE_MB")]
    #[arg(global = true, help_heading = CACHE)]
    pub data_cache_insert_rate_mb: Option<u32>,
    /// The meta pool's own recover mode
    #[arg(long, env = "NOETL_STORAGE_LOCAL_META_CACHE_RECOVER_MODE", value_enum)]
    #[arg(ignore_case = true, global = true, help_heading = CACHE)]
    pub meta_cache_recover_mode: Option<RecoverMode>,
    /// The data pool's own recover mode
    #[arg(long, env = "NOETL_STORAGE_LOCAL_DATA_CACHE_RECOVER_MODE", value_enum)]
    #[arg(ignore_case = true, global = true, help_heading = CACHE)]
    pub data_cache_recover_mode: Option<RecoverMode>,
    /// The meta pool's own refill levels
    #[arg(long, env = "NOETL_STORAGE_LOCAL_META_CACHE_REFILL_LEVELS", value_parser = parse_levels)]
    #[arg(global = true, help_heading = CACHE)]
    pub meta_cache_refill_levels: Option<u8>,
    /// The data pool's own refill levels
    #[arg(long, env = "NOETL_STORAGE_LOCAL_DATA_CACHE_REFILL_LEVELS", value_parser = parse_levels)]
    #[arg(global = true, help_heading = CACHE)]
    pub data_cache_refill_levels: Option<u8>,

    /// Vnodes; fixed when the catalog is created
    #[arg(long, env = "NOETL_SHARD_COUNT", default_value_t = 256)]
    #[arg(value_parser = value_parser!(u16).range(1..=32768), global = true, help_heading = ENGINE)]
    pub shard_count: u16,
    /// The time between checkpoints
    #[arg(long, env = "NOETL_BARRIER_INTERVAL_MS", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u32).range(1..), global = true, help_heading = ENGINE)]
    pub barrier_interval_ms: u32,
    /// A worker's memory [default: the cgroup's limit, else the machine's memory]
    #[arg(long, env = "NOETL_MEMORY_LIMIT_MB", value_parser = value_parser!(u64).range(16..=MAX_MB))]
    #[arg(global = true, help_heading = ENGINE)]
    pub memory_limit_mb: Option<u64>,
    /// Actor slots in a worker [default: the cores]
    #[arg(long, env = "NOETL_PARALLELISM", value_parser = value_parser!(u32).range(1..=1024))]
    #[arg(global = true, help_heading = ENGINE)]
    pub parallelism: Option<u32>,
    /// On meta: the most slots for a pipeline that sets no `parallelism` [default: all]
    #[arg(long, env = "NOETL_PIPELINE_PARALLELISM", value_parser = value_parser!(u32).range(1..))]
    #[arg(global = true, help_heading = ENGINE)]
    pub pipeline_parallelism: Option<u32>,
    /// The highest feature level that this process offers; a lower one holds an upgrade back
    #[arg(long, env = "NOETL_FEATURE_LEVEL", default_value_t = FEATURE_LEVEL)]
    #[arg(value_parser = value_parser!(u32).range(OLDEST_FEATURE_LEVEL as i64..=FEATURE_LEVEL as i64))]
    #[arg(global = true, help_heading = ENGINE)]
    pub feature_level: u32,
    /// The longest that an ad-hoc query may run
    #[arg(long, env = "NOETL_QUERY_TIMEOUT_S", default_value_t = 300)]
    #[arg(value_parser = value_parser!(u32).range(1..), global = true, help_heading = ENGINE)]
    pub query_timeout_s: u32,
    /// The longest that one core may work for a SQL view on one commit, before the view fails
    #[arg(long, env = "NOETL_VIEW_TIMEOUT_S", default_value_t = 20)]
    #[arg(value_parser = value_parser!(u32).range(1..), global = true, help_heading = ENGINE)]
    pub view_timeout_s: u32,
    /// How long PostgreSQL may be silent before a source or sink checks that its connection is alive
    #[arg(long, env = "NOETL_CONNECTION_TIMEOUT_S", default_value_t = 30)]
    #[arg(value_parser = value_parser!(u32).range(1..), global = true, help_heading = ENGINE)]
    pub connection_timeout_s: u32,
    /// The most connections that the Postgres listener keeps
    #[arg(long, env = "NOETL_MAX_CONNECTIONS", default_value_t = 500)]
    #[arg(value_parser = value_parser!(u32).range(1..), global = true, help_heading = ENGINE)]
    pub max_connections: u32,

    /// The bearer token for gRPC and HTTP, and the password for SQL
    #[arg(long, env = "NOETL_API_TOKEN", hide_env_values = true)]
    #[arg(global = true, help_heading = SECURITY)]
    pub api_token: Option<Secret>,
    /// Listen beyond loopback with no token
    #[arg(long, env = "NOETL_INSECURE", value_parser = truth())]
    #[arg(global = true, help_heading = SECURITY)]
    pub insecure: bool,
    /// This process's certificate chain, in PEM; turns TLS on for every listener
    #[arg(long, env = "NOETL_TLS_CERT", global = true, help_heading = SECURITY)]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, env = "NOETL_TLS_KEY", global = true, help_heading = SECURITY)]
    pub tls_key: Option<PathBuf>,
    /// The authority that signs the cluster's certificates, in PEM
    #[arg(long, env = "NOETL_TLS_CA", global = true, help_heading = SECURITY)]
    pub tls_ca: Option<PathBuf>,
    /// The folder of credential files
    #[arg(long, env = "NOETL_CREDENTIALS_DIR", global = true, help_heading = SECURITY)]
    pub credentials_dir: Option<PathBuf>,
    /// The only folder that a submitted playbook's files may be in
    #[arg(long, env = "NOETL_FILE_ROOT", global = true, help_heading = SECURITY)]
    pub file_root: Option<PathBuf>,
    /// Let playbooks connect to link-local addresses
    #[arg(long, env = "NOETL_ALLOW_LINK_LOCAL", value_parser = truth())]
    #[arg(global = true, help_heading = SECURITY)]
    pub allow_link_local: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum CloudTier {
    S3,
    Gcs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum RecoverMode {
    None,
    Quiet,
}

/// One pool of the disk cache, with its overrides applied.
#[derive(Clone, Copy, Debug)]
pub struct PoolSettings {
    pub capacity_bytes: u64,
    /// 0 for no limit.
    pub insert_bytes_per_second: u64,
    pub recover_mode: RecoverMode,
    /// Bit n stands for level n.
    pub refill_levels: u8,
}

impl Settings {
    /// The defaults, whatever the environment says.
    pub fn for_dir(data_dir: impl Into<PathBuf>) -> Self {
        let command = Self::augment_args(Command::new("noetl")).mut_args(|arg| arg.env(None));
        let defaults = Self::from_arg_matches(&command.get_matches_from(["noetl"]));
        Self { data_dir: data_dir.into(), ..defaults.expect("every setting has a default") }
    }

    pub fn object_dir(&self) -> PathBuf {
        self.object_dir.clone().unwrap_or_else(|| self.data_dir.join("objects"))
    }

    pub fn cache_dir(&self) -> PathBuf {
        self.cache_dir.clone().unwrap_or_else(|| self.data_dir.join("disk_cache"))
    }

    pub fn meta_pool(&self) -> PoolSettings {
        self.pool(
            self.meta_cache_capacity_mb,
            self.meta_cache_insert_rate_mb,
            self.meta_cache_recover_mode,
            self.meta_cache_refill_levels,
        )
    }

    pub fn data_pool(&self) -> PoolSettings {
        self.pool(
            self.data_cache_capacity_mb,
            self.data_cache_insert_rate_mb,
            self.data_cache_recover_mode,
            self.data_cache_refill_levels,
        )
    }

    fn pool(
        &self,
        capacity_mb: u64,
        rate_mb: Option<u32>,
        recover_mode: Option<RecoverMode>,
        refill_levels: Option<u8>,
    ) -> PoolSettings {
        PoolSettings {
            capacity_bytes: capacity_mb * MB,
            insert_bytes_per_second: u64::from(rate_mb.unwrap_or(self.cache_insert_rate_mb)) * MB,
            recover_mode: recover_mode.unwrap_or(self.cache_recover_mode),
            refill_levels: refill_levels.unwrap_or(self.cache_refill_levels),
        }
    }

    pub fn barrier_interval(&self) -> Duration {
        Duration::from_millis(self.barrier_interval_ms.into())
    }

    pub fn memory_limit(&self) -> crate::MemoryLimit {
        crate::MemoryLimit::new(self.memory_limit_mb.map_or_else(detect_memory_bytes, |mb| mb * MB))
    }

    pub fn parallelism(&self) -> u32 {
        self.parallelism
            .unwrap_or_else(|| thread::available_parallelism().map_or(1, |n| n.get() as u32))
    }

    pub fn credentials(&self) -> Credentials {
        Credentials::new(self.credentials_dir.clone())
    }
}

fn truth() -> clap::builder::BoolishValueParser {
    clap::builder::BoolishValueParser::new()
}

fn detect_memory_bytes() -> u64 {
    let number = |path: &str| fs::read_to_string(path).ok()?.trim().parse::<u64>().ok();
    let machine = fs::read_to_string("/proc/meminfo")
        .ok()
        .and_then(|text| text.split_whitespace().nth(1)?.parse::<u64>().ok())
        .map_or(4096 * MB, |kb| kb * 1024);
    number("/sys/fs/cgroup/memory.max")
        .or_else(|| number("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
        .map_or(machine, |limit| limit.min(machine))
}

fn parse_levels(text: &str) -> Result<u8, String> {
    if text.trim().is_empty() || text.eq_ignore_ascii_case("none") {
        return Ok(0);
    }
    let level = |text: &str| text.trim().parse::<u8>().ok().filter(|level| *level <= 6);
    text.split(',').try_fold(0, |levels, part| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (level(first), level(last)) {
            (Some(first), Some(last)) if first <= last => {
                Ok((first..=last).fold(levels, |levels, level| levels | 1 << level))
            }
            _ => Err(format!("`{part}` is not a level from 0 to 6, or a range such as 0-2")),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_override_beats_the_shared_value() {
        let settings = Settings { data_cache_insert_rate_mb: Some(5), ..Settings::for_dir("d") };
        assert_eq!(settings.data_pool().insert_bytes_per_second, 5 * MB);
        assert_eq!(settings.meta_pool().insert_bytes_per_second, 200 * MB);
        assert_eq!(settings.meta_pool().refill_levels, 0b111_1111);
    }

    #[test]
    fn levels_are_lists_of_ranges() {
        assert_eq!(parse_levels("0-2, 6"), Ok(0b100_0111));
        assert_eq!(parse_levels("none"), Ok(0));
        assert!(parse_levels("3-7").is_err());
    }
}
