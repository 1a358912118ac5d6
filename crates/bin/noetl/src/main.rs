//! `noetl`, the command line.

#[global_allocator]
static ALLOCATOR: noetl_worker::Allocator = noetl_worker::Allocator;

fn main() {
    noetl_worker::exit(noetl::main())
}
