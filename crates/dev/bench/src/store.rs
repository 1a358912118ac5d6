//! The result store against plain files on the same disk, as ratios within one run.
//!
//! The cloud tier is a directory, and the registry is in memory, so no figure includes meta's Raft
//! write. Each timing is a median, and the two sides of a ratio take turns.

use std::{
    fs::{self, File},
    hint::black_box,
    io::Write,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use noetl_cache::DiskCache;
use noetl_core::{MB, Settings};
use noetl_store::{LocalRegistry, PutOptions, Registry, ResultStore, StoreOptions, Tier};
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use rand::{RngCore, SeedableRng, rngs::SmallRng};
use ring::digest::{SHA256, digest};

const SIZES_MB: [u64; 3] = [1, 4, 10];
const CLOUD_LATENCY: Duration = Duration::from_millis(50);
const INSERT_RATE_MB: u32 = 50;
const THROTTLED_PUTS: usize = 100;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A folder on the disk to measure [default: the temporary folder]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Payloads of each size
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u16).range(1..=150))]
    payloads: u16,
    /// The payload that streams through
    #[arg(long, default_value_t = 2048)]
    large_mb: u64,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let folder = || tempfile::tempdir_in(options.dir.clone().unwrap_or_else(std::env::temp_dir));
    tokio::runtime::Runtime::new()?.block_on(async {
        // This goes first, so that the process's peak memory is that of streaming alone.
        stream_through(folder()?.path(), options.large_mb).await?;
        for size_mb in SIZES_MB {
            compare(folder()?.path(), size_mb, options.payloads.into()).await?;
        }
        insert_rate(folder()?.path()).await
    })
}

fn open(
    dir: &Path,
    rate_mb: u32,
    latency: Duration,
    client: Arc<dyn Registry>,
) -> Result<ResultStore> {
    let settings = Arc::new(Settings { cache_insert_rate_mb: rate_mb, ..Settings::for_dir(dir) });
    let mut objects = noetl_objects::cloud(&settings)?;
    if !latency.is_zero() {
        let slow = ThrottleConfig { wait_put_per_call: latency, ..Default::default() };
        objects = Arc::new(ThrottledStore::new(objects, slow));
    }
    let (cache, worker_name) = (DiskCache::open(&settings.cache_dir(), &settings)?, "bench".into());
    Ok(ResultStore::on_registry(StoreOptions { settings, cache, objects, client, worker_name }))
}

fn registry() -> Arc<dyn Registry> {
    Arc::new(LocalRegistry::default())
}

fn on_disk() -> PutOptions {
    PutOptions {
        execution: "1".into(),
        name: "bench".into(),
        tier: Some(Tier::Disk),
        ..Default::default()
    }
}

fn payload(size_mb: u64) -> Bytes {
    let mut bytes = vec![0; (size_mb * MB) as usize];
    SmallRng::from_os_rng().fill_bytes(&mut bytes);
    bytes.into()
}

#[derive(Default)]
struct Samples(Vec<f64>);

impl Samples {
    async fn time<T>(&mut self, work: impl Future<Output = T>) -> T {
        let started = Instant::now();
        let outcome = black_box(work.await);
        self.0.push(started.elapsed().as_secs_f64());
        outcome
    }

    fn median(mut self) -> f64 {
        self.0.sort_by(f64::total_cmp);
        self.0[self.0.len() / 2]
    }
}

async fn compare(dir: &Path, size_mb: u64, count: usize) -> Result<()> {
    let [mut write, mut put, mut slow_put, mut read, mut get] = Default::default();
    let (records, mut refs) = (registry(), Vec::new());
    let store = open(&dir.join("near"), 0, Duration::ZERO, records.clone())?;
    let distant = open(&dir.join("far"), 0, CLOUD_LATENCY, registry())?;
    for number in 0..count {
        let bytes = payload(size_mb);
        let plain = async {
            black_box(digest(&SHA256, &bytes));
            let mut file = File::create(dir.join(number.to_string()))?;
            file.write_all(&bytes)?;
            file.sync_all()
        };
        Samples::time(&mut write, plain).await?;
        // Each put finds the disk idle, as the plain write does.
        refs.push(Samples::time(&mut put, store.put(on_disk(), bytes.clone())).await?.uri);
        store.flush().await?;
        Samples::time(&mut slow_put, distant.put(on_disk(), bytes)).await?;
        distant.flush().await?;
        tokio::time::sleep(Duration::from_millis(5 * size_mb)).await;
    }
    distant.close().await;
    store.close().await;

    let store = open(&dir.join("near"), 0, Duration::ZERO, records)?;
    for (number, uri) in refs.iter().enumerate() {
        let plain =
            async { fs::read(dir.join(number.to_string())).map(|b| (digest(&SHA256, &b), b)) };
        let (_, expected) = Samples::time(&mut read, plain).await?;
        ensure!(Samples::time(&mut get, store.get(uri)).await? == expected, "wrong bytes");
    }
    let pool = store.stats().await?.pools.remove(1);
    store.close().await;

    let [write, put, slow_put, read, get] = [write, put, slow_put, read, get].map(Samples::median);
    let (python_put, python_get) = diskcache(&dir.join("python"), size_mb, count)?;
    let speed = |seconds: f64| format!("{:.0} MB/s", size_mb as f64 / seconds);
    println!("{size_mb} MB payloads");
    println!(
        "  put {}; hash and synced write {}; ratio {:.2}",
        speed(put),
        speed(write),
        write / put
    );
    println!("  hit {}; read and SHA-256 {}; ratio {:.2}", speed(get), speed(read), read / get);
    println!(
        "  put time with {CLOUD_LATENCY:?} of cloud latency: {:.2} of that without",
        slow_put / put
    );
    println!("  after a warm restart: {} hits, {} misses", pool.hits, pool.misses);
    println!(
        "  diskcache with SHA-256: put {} (never synced), get {}",
        speed(python_put),
        speed(python_get)
    );
    Ok(())
}

fn diskcache(dir: &Path, size_mb: u64, count: usize) -> Result<(f64, f64)> {
    let python = noetl_testkit::program("gcp-storage-emulator").with_file_name("python3");
    let mut command = Command::new(python);
    command.args(["-c", include_str!("store_diskcache.py")]).arg(dir);
    let output = command.args([size_mb.to_string(), count.to_string()]).output()?;
    ensure!(output.status.success(), "diskcache: {}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout)?;
    let (put, get) = text.trim().split_once(' ').context("diskcache printed no timings")?;
    Ok((put.parse()?, get.parse()?))
}

async fn insert_rate(dir: &Path) -> Result<()> {
    let payloads: Vec<_> = (0..THROTTLED_PUTS).map(|_| payload(2)).collect();
    for (name, rate_mb) in [("limited", INSERT_RATE_MB), ("unlimited", 0)] {
        let (store, started) =
            (open(&dir.join(name), rate_mb, Duration::ZERO, registry())?, Instant::now());
        for bytes in &payloads {
            store.put(on_disk(), bytes.clone()).await?;
        }
        let rate = 2.0 * THROTTLED_PUTS as f64 / started.elapsed().as_secs_f64();
        println!(
            "2 MB puts back to back, beside their uploads, at insert rate {rate_mb}: {rate:.1} MB/s"
        );
        store.flush().await?;
        store.close().await;
    }
    Ok(())
}

async fn stream_through(dir: &Path, size_mb: u64) -> Result<()> {
    let (store, started) = (open(dir, 0, Duration::ZERO, registry())?, Instant::now());
    let options = PutOptions { size_hint: Some(size_mb * MB), ..on_disk() };
    let stored =
        store.put_stream(options, stream::iter(0..size_mb).map(|_| Ok(payload(1))).boxed()).await?;
    let chunks = store.open_result(&stored.uri).await?.bytes;
    let read = chunks.try_fold(0, |sum, chunk| async move { Ok(sum + chunk.len() as u64) }).await?;
    ensure!(read == size_mb * MB, "read {read} bytes back");
    store.close().await;
    let status = fs::read_to_string("/proc/self/status")?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    let peak_mb = peak.context("the system gives no peak memory")?.parse::<u64>()? / 1024;
    println!(
        "{size_mb} MB in and out in {:.1?}, at a peak of {peak_mb} MB of memory",
        started.elapsed()
    );
    Ok(())
}
