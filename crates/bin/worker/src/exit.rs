//! Ends a process in which libraries' threads may still be running.

use std::io::Write;

/// The usual way out runs the C libraries' exit handlers. OpenSSL's frees what Kafka's client, on a
/// thread that nothing waits for, may be using, and the process would then die of a signal.
pub fn exit(code: u8) -> ! {
    _ = std::io::stdout().flush();
    // SAFETY: it takes a number, and does not return.
    unsafe { libc::_exit(code.into()) }
}
