//! `noetl`, the command line.

#[global_allocator]
static ALLOCATOR: noetl_worker::Allocator = noetl_worker::Allocator;

fn main() -> std::process::ExitCode {
    noetl::main()
}
