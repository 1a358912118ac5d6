//! NoETL's benchmarks, one subcommand each. Figures mean something only in a release build.

mod churn;
mod cluster;
mod commits;
mod ddl;
mod groupby;
mod growth;
mod limit;
mod lookup;
mod measure;
mod memory;
mod nexmark;
mod pft;
mod pgbench;
mod postgres;
mod replication;
mod session;
mod store;
mod streams;
mod tpch;
mod update;
mod writes;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(name = "noetl-bench", about = "NoETL's benchmarks")]
enum Benchmark {
    Groupby(groupby::Options),
    Memory(memory::Options),
    Limit(limit::Options),
    Growth(growth::Options),
    Churn(churn::Options),
    Recovery(cluster::Recovery),
    Barriers(cluster::Barriers),
    Commits(commits::Options),
    Ddl(ddl::Options),
    /// Reads of one key and of a range of ten, over the Postgres protocol, against PostgreSQL
    Lookup(pgbench::Options),
    /// One-row inserts and updates from 16 clients, against PostgreSQL
    Writes(pgbench::Options),
    Tpch(tpch::Options),
    Nexmark(nexmark::Options),
    Update(update::Options),
    Pft(pft::Options),
    Postgres(postgres::Options),
    Replication(replication::Options),
    /// The result store and its disk cache, against plain files
    Store(store::Options),
    /// JSON decoders, JetStream against its peers, the delay to a sink, and a long run
    #[command(subcommand)]
    Streams(streams::Case),
}

fn main() -> anyhow::Result<()> {
    match Benchmark::parse() {
        Benchmark::Groupby(options) => groupby::run(options),
        Benchmark::Memory(options) => memory::run(options),
        Benchmark::Limit(options) => limit::run(&options),
        Benchmark::Growth(options) => growth::run(&options),
        Benchmark::Recovery(options) => cluster::recovery(&options),
        Benchmark::Barriers(options) => cluster::barriers(&options),
        Benchmark::Commits(options) => commits::run(&options),
        Benchmark::Churn(options) => churn::run(options),
        Benchmark::Ddl(options) => ddl::run(&options),
        Benchmark::Lookup(options) => lookup::run(&options),
        Benchmark::Writes(options) => writes::run(&options),
        Benchmark::Tpch(options) => tpch::run(&options),
        Benchmark::Nexmark(options) => nexmark::run(&options),
        Benchmark::Update(options) => update::run(&options),
        Benchmark::Pft(options) => pft::run(&options),
        Benchmark::Postgres(options) => postgres::run(&options),
        Benchmark::Replication(options) => replication::run(&options),
        Benchmark::Store(options) => store::run(&options),
        Benchmark::Streams(case) => streams::run(case),
    }
}
