//! The campaign on local processes, with proxies for a network.

use std::time::Duration;

use libc::{SIGKILL, SIGTERM};
use noetl_testkit::{Cluster, Minio, Network, Noetl, Postgres, Trouble, WORKERS, needs};
use rand::{Rng, rngs::StdRng};

use super::{Campaign, Fault, Fault::*, OBJECT_STORE, Site, Victim::*, next_worker};

const FAULTS: [Fault; 24] = [
    Kill(Worker),
    KillDuringEdit(Worker),
    Partition(Leader),
    Wipe(Leader),
    BrokenLink,
    StoreDelays,
    Wipe(Worker),
    Wipe(Follower),
    SinkTargetDown,
    Freeze(Worker),
    StoreErrors,
    ScaleDuringBackfill,
    Kill(Everyone),
    Kill(Leader),
    KillDuringEdit(Leader),
    Kill(Follower),
    Kill(Compactor),
    Freeze(Leader),
    Freeze(Follower),
    Freeze(Compactor),
    Freeze(Everyone),
    Partition(Follower),
    Partition(Worker),
    Partition(Compactor),
];

pub(super) struct Processes {
    pub cluster: Cluster,
    postgres: Postgres,
    is_target_down: bool,
}

impl Processes {
    pub(super) fn start(mut noetl: Noetl, network: Network) -> Self {
        let postgres = Postgres::start();
        noetl.set("NOETL_CREDENTIAL_POSTGRES", postgres.url());
        noetl.set("NOETL_PARALLELISM", 1).set("NOETL_MEMORY_LIMIT_MB", 512);
        Self { cluster: Cluster::start(noetl, Some(network)), postgres, is_target_down: false }
    }
}

impl Site for Processes {
    fn noetl(&self) -> &Noetl {
        &self.cluster.noetl
    }

    fn urls(&self) -> Vec<String> {
        WORKERS.map(|worker| self.cluster.url(worker)).collect()
    }

    fn target(&self) -> String {
        self.postgres.url()
    }

    fn inflict(&mut self, fault: Fault, node: usize, random: &mut StdRng) {
        let delay = Trouble::Slow(Duration::from_millis(random.random_range(50..500)));
        match fault {
            Kill(_) | KillDuringEdit(_) => self.cluster.stop(node, SIGKILL),
            Freeze(_) => self.cluster.freeze(node),
            Partition(_) => self.cluster.network().trouble(node, Trouble::Cut),
            BrokenLink => self.cluster.network().break_link([node, next_worker(node)]),
            Wipe(_) => self.cluster.wipe(node),
            StoreErrors => self.cluster.network().trouble(node, Trouble::Failing),
            StoreDelays => self.cluster.network().trouble(node, delay),
            ScaleDuringBackfill => self.cluster.stop(node, SIGTERM),
            SinkTargetDown => {
                self.postgres.stop();
                self.is_target_down = true;
            }
            NewAddress(_) | OutOfMemory(_) => unreachable!("{fault:?} needs containers"),
        }
    }

    fn mend(&mut self) {
        self.cluster.network().heal();
        self.cluster.revive();
        if std::mem::take(&mut self.is_target_down) {
            self.postgres.restart();
        }
    }
}

#[test]
fn the_books_stay_right_through_every_fault() {
    needs!("minio");
    let (minio, network) = (Minio::start(), Network::default());
    let minio_port = minio.endpoint().rsplit(':').next().unwrap().parse().unwrap();
    let endpoint = format!("http://127.0.0.1:{}", network.proxy(OBJECT_STORE, minio_port));
    let mut noetl = Noetl::new().with(minio.env());
    noetl.set("NOETL_S3_ENDPOINT", endpoint);
    Campaign::run(Processes::start(noetl, network), &FAULTS, 5);
}
