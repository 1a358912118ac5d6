//! NoETL's benchmarks, one subcommand each. Figures mean something only in a release build.

mod store;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(name = "noetl-bench", about = "NoETL's benchmarks")]
enum Benchmark {
    /// The result store and its disk cache, against plain files
    Store(store::Options),
}

fn main() -> anyhow::Result<()> {
    match Benchmark::parse() {
        Benchmark::Store(options) => store::run(&options),
    }
}
