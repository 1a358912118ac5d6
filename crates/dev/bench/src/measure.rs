//! Runs the programs under test, and measures them.

use std::{
    fs::{self, File},
    io::{self, Read, Seek},
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};

pub(crate) const MB: f64 = 1024.0 * 1024.0;

pub(crate) struct Measured {
    pub(crate) seconds: f64,
    pub(crate) cpu_seconds: f64,
    pub(crate) peak_mb: f64,
    pub(crate) stdout: String,
}

/// Runs a command to its end, which must be a success.
pub(crate) fn measure(mut command: Command) -> Result<Measured> {
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let (description, started) = (format!("{command:?}"), Instant::now());
    let process = noetl_testkit::spawn(command).id() as libc::pid_t;
    let mut status = 0;
    // SAFETY: all zeroes is a valid `rusage`, and both pointers outlive the call.
    let (waited, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(process, &mut status, 0, &mut usage), usage)
    };
    let seconds = started.elapsed().as_secs_f64();
    ensure!(waited == process, io::Error::last_os_error());
    ensure!(status == 0, "{description} failed:\n{}", text(stderr)?);
    let time = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok(Measured {
        seconds,
        cpu_seconds: time(usage.ru_utime) + time(usage.ru_stime),
        peak_mb: usage.ru_maxrss as f64 / 1024.0,
        stdout: text(stdout)?,
    })
}

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn text(mut file: File) -> Result<String> {
    let mut text = String::new();
    file.rewind()?;
    file.read_to_string(&mut text)?;
    Ok(text)
}

/// A running process's resident memory, without its code, which the kernel loads and drops freely.
pub(crate) fn resident_mb(process: u32) -> Result<f64> {
    status_mb(process, "RssAnon:")
}

/// The most resident memory that a running process has had, with its code.
pub(crate) fn peak_mb(process: u32) -> Result<f64> {
    status_mb(process, "VmHWM:")
}

fn status_mb(process: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    let kb =
        line.and_then(|line| line.split_whitespace().next()).context("the process has ended")?;
    Ok(kb.parse::<f64>()? / 1024.0)
}

/// The CPU time that a running process has used, in all its threads.
pub(crate) fn cpu_seconds(process: u32) -> Result<f64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: both pointers outlive the calls.
    let failed = unsafe {
        libc::clock_getcpuclockid(process as libc::pid_t, &mut clock) != 0
            || libc::clock_gettime(clock, &mut time) != 0
    };
    ensure!(!failed, "the process has ended");
    Ok(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}

/// The number of files under a folder, and their size. Files may come and go meanwhile.
pub(crate) fn files_and_mb(folder: &Path) -> (usize, f64) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let sizes = entries.map(|entry| match entry.metadata() {
        Ok(found) if found.is_dir() => files_and_mb(&entry.path()),
        Ok(found) => (1, found.len() as f64 / MB),
        Err(_) => (0, 0.0),
    });
    sizes.fold((0, 0.0), |sum, size| (sum.0 + size.0, sum.1 + size.1))
}
