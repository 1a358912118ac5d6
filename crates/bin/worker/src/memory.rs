//! Makes the allocators return free memory to the system as the memory limit gets near.

use std::{
    ffi::{c_int, c_long},
    fs,
    time::Duration,
};

use noetl_core::{KB, MB};

use crate::allocator::set_short_of_memory;

const CHECK_WHEN_OVER: Duration = Duration::from_millis(10);
const CHECK_WHEN_NEAR: Duration = Duration::from_millis(40);
const CHECK_WHEN_FAR: Duration = Duration::from_millis(200);
/// About what a busy process can take between two of the rarer checks.
const BURST_BYTES: u64 = 400 * MB;

/// mimalloc's `mi_option_purge_delay`: how many milliseconds freed memory is kept for reuse.
const PURGE_DELAY: c_int = 15;

unsafe extern "C" {
    safe fn mi_collect(force: bool);
    safe fn mi_option_get(option: c_int) -> c_long;
    safe fn mi_option_set(option: c_int, value: c_long);
}

pub(crate) async fn trim_near_limit(limit_bytes: u64) {
    let usual_delay = mi_option_get(PURGE_DELAY);
    while let Some(resident) = resident_bytes() {
        let is_near = resident > limit_bytes / 2 || resident + BURST_BYTES > limit_bytes;
        // Trimming may bring a process that is still short of memory back under half.
        if is_near || resident < limit_bytes / 4 {
            set_short_of_memory(is_near);
        }
        if is_near {
            disable_huge_pages();
        }
        let over_three_quarters = resident > limit_bytes / 4 * 3;
        mi_option_set(PURGE_DELAY, if over_three_quarters { 0 } else { usual_delay });
        if over_three_quarters {
            _ = tokio::task::spawn_blocking(trim).await;
        }
        let pause = match is_near {
            true if resident > limit_bytes => CHECK_WHEN_OVER,
            true => CHECK_WHEN_NEAR,
            false => CHECK_WHEN_FAR,
        };
        tokio::time::sleep(pause).await;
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

/// Most of the program's code is run only at the start, or only to plan. The kernel maps again what
/// is needed, from its page cache.
fn unmap_code() -> Option<()> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    for mapping in maps.lines().filter(|line| line.contains(" r-xp ") && line.contains(" /")) {
        let (start, end) = mapping.split_once(' ')?.0.split_once('-')?;
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
        // SAFETY: these pages are a file's and are never written, so they come back as they were.
        unsafe { libc::madvise(start? as *mut _, end? - start?, libc::MADV_DONTNEED) };
    }
    Some(())
}

fn trim() {
    unmap_code();
    mi_collect(true);
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it releases only memory that is free. RocksDB allocates through the C library.
    unsafe {
        libc::malloc_trim(0);
    }
}
