//! Keeps the process within its memory limit: divides the limit into budgets, and makes the
//! allocators return free memory to the system as the limit gets near.

use std::{
    ffi::{c_int, c_long},
    fs,
    time::Duration,
};

use mimalloc as _;
use noetl_core::{KB, MB};

/// Set aside for the program's code and threads, and the batches in flight.
const FIXED_BYTES: u64 = 160 * MB;
const CHECK_WHEN_NEAR: Duration = Duration::from_millis(50);
const CHECK_WHEN_FAR: Duration = Duration::from_millis(200);

/// mimalloc's `mi_option_purge_delay`: how many milliseconds freed memory is kept for reuse.
const PURGE_DELAY: c_int = 15;

unsafe extern "C" {
    safe fn mi_collect(force: bool);
    safe fn mi_option_get(option: c_int) -> c_long;
    safe fn mi_option_set(option: c_int, value: c_long);
}

/// The budget for operators' state and their uncommitted writes. What this and [`cache_bytes`]
/// leave of the limit is for building runs, the disk cache, queries and fragmentation.
pub(crate) fn operator_bytes(limit_bytes: u64) -> u64 {
    (limit_bytes.saturating_sub(FIXED_BYTES) / 3).max(limit_bytes / 10)
}

/// The budget for the memory cache of runs' indexes, filters and blocks.
pub(crate) fn cache_bytes(limit_bytes: u64) -> u64 {
    (limit_bytes.saturating_sub(FIXED_BYTES) / 4).clamp(limit_bytes / 16, limit_bytes / 8)
}

pub(crate) async fn trim_near_limit(limit_bytes: u64) {
    let usual_delay = mi_option_get(PURGE_DELAY);
    while let Some(resident) = resident_bytes() {
        let over_half = resident > limit_bytes / 2;
        if over_half {
            disable_huge_pages();
        }
        let over_three_quarters = resident > limit_bytes / 4 * 3;
        mi_option_set(PURGE_DELAY, if over_three_quarters { 0 } else { usual_delay });
        if over_three_quarters {
            _ = tokio::task::spawn_blocking(trim).await;
        }
        tokio::time::sleep(if over_half { CHECK_WHEN_NEAR } else { CHECK_WHEN_FAR }).await;
    }
}

/// The process's resident memory, or `None` where there is no `/proc`.
fn resident_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * KB)
}

/// Transparent huge pages are faster, but a few bytes in use keep two megabytes resident.
fn disable_huge_pages() {
    #[cfg(target_os = "linux")]
    // SAFETY: this option takes integers alone.
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1_u64, 0_u64, 0_u64, 0_u64);
    }
}

fn trim() {
    mi_collect(true);
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it releases only memory that is free. RocksDB allocates through the C library.
    unsafe {
        libc::malloc_trim(0);
    }
}
