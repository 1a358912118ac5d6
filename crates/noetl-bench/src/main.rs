//! NoETL's benchmarks, one subcommand each. Figures mean something only in a release build.

mod churn;
mod groupby;
mod measure;
mod memory;
mod nexmark;
mod store;
mod update;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(name = "noetl-bench", about = "NoETL's benchmarks")]
enum Benchmark {
    Groupby(groupby::Options),
    Memory(memory::Options),
    Churn(churn::Options),
    Nexmark(nexmark::Options),
    Update(update::Options),
    /// The result store and its disk cache, against plain files
    Store(store::Options),
}

fn main() -> anyhow::Result<()> {
    match Benchmark::parse() {
        Benchmark::Groupby(options) => groupby::run(options),
        Benchmark::Memory(options) => memory::run(options),
        Benchmark::Churn(options) => churn::run(options),
        Benchmark::Nexmark(options) => nexmark::run(&options),
        Benchmark::Update(options) => update::run(&options),
        Benchmark::Store(options) => store::run(&options),
    }
}
