//! A seeded fault campaign on real processes. After every fault, the bank's books must be right.
//!
//! `CHAOS_FAULTS` and `CHAOS_SEED` choose another campaign than the short one.

mod bank;
mod frozen;

use std::{env, thread::sleep, time::Duration};

use libc::{SIGKILL, SIGTERM};
use noetl_testkit::{
    COMPACTOR, Cluster, METAS, Minio, Network, Noetl, Postgres, Trouble, WORKERS, wait_until,
};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

use self::bank::Bank;

const OBJECT_STORE: usize = COMPACTOR + 1;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill(Victim),
    Freeze(Victim),
    Partition(Victim),
    Wipe(Victim),
    StoreErrors,
    StoreDelays,
    ScaleDuringBackfill,
    SinkTargetDown,
    KillDuringEdit(Victim),
}

#[derive(Clone, Copy, Debug)]
enum Victim {
    Leader,
    Follower,
    Worker,
    Compactor,
    Everyone,
}

use Fault::*;
use Victim::*;

/// The short campaign is the first few. A long one takes them all in turn, shuffled.
const FAULTS: [Fault; 23] = [
    Kill(Worker),
    KillDuringEdit(Worker),
    Partition(Leader),
    Wipe(Leader),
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
const SHORT_CAMPAIGN: u64 = 4;

struct Campaign {
    bank: Bank,
    cluster: Cluster,
    postgres: Postgres,
    random: StdRng,
}

impl Campaign {
    fn nodes(&mut self, victim: Victim) -> Vec<usize> {
        match victim {
            Leader => vec![self.cluster.leader()],
            Follower => {
                vec![(self.cluster.leader() + self.random.random_range(1..3)) % METAS.len()]
            }
            Worker => vec![self.random.random_range(WORKERS)],
            Compactor => vec![COMPACTOR],
            Everyone => (0..=COMPACTOR).collect(),
        }
    }

    /// Some faults are over before anyone notices, and others outlast every timeout.
    fn endure(&mut self, fault: Fault) {
        let nodes = match fault {
            Kill(victim) | Freeze(victim) | Partition(victim) | Wipe(victim) => self.nodes(victim),
            KillDuringEdit(victim) => self.nodes(victim),
            ScaleDuringBackfill => self.nodes(Worker),
            StoreErrors | StoreDelays | SinkTargetDown => vec![OBJECT_STORE],
        };
        let delay = Trouble::Slow(Duration::from_millis(self.random.random_range(50..500)));
        let backfill = matches!(fault, ScaleDuringBackfill).then(|| self.bank.start_backfill());
        let edit = matches!(fault, KillDuringEdit(_)).then(|| Bank::start_edit(&self.cluster));
        sleep(Duration::from_millis(
            self.random.random_range(0..if edit.is_some() { 1000 } else { 100 }),
        ));
        for node in nodes {
            match fault {
                Kill(_) | KillDuringEdit(_) => self.cluster.stop(node, SIGKILL),
                Freeze(_) => self.cluster.freeze(node),
                Partition(_) => self.cluster.network().trouble(node, Trouble::Cut),
                Wipe(_) => self.cluster.wipe(node),
                StoreErrors => self.cluster.network().trouble(node, Trouble::Failing),
                StoreDelays => self.cluster.network().trouble(node, delay),
                ScaleDuringBackfill => self.cluster.stop(node, SIGTERM),
                SinkTargetDown => self.postgres.stop(),
            }
        }
        if backfill.is_none() {
            sleep(Duration::from_millis(self.random.random_range(200..4500)));
        }
        self.cluster.network().heal();
        self.cluster.revive();
        if matches!(fault, SinkTargetDown) {
            self.postgres.restart();
        }
        if edit.map(drop).is_some() {
            Bank::deploy(&self.cluster);
        }
        if let Some(backfill) = backfill {
            backfill.join().unwrap();
        }
    }

    /// The next fault may take a member, so a replaced one must hold the log again first.
    fn wait_until_whole(&self) {
        let held = |member: &serde_json::Value| member["log_index"].as_u64().unwrap();
        let reached = self.cluster.status("member").iter().map(held).max().unwrap_or(1);
        wait_until("every member and worker to be back", || {
            let members = self.cluster.status("member");
            members.len() == METAS.len()
                && members.iter().all(|member| held(member) >= reached)
                && self.cluster.status("worker").len() == WORKERS.len()
        });
    }
}

#[test]
fn the_books_stay_right_through_every_fault() {
    let number = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let (count, seed) = (number("CHAOS_FAULTS", SHORT_CAMPAIGN), number("CHAOS_SEED", 1));
    let (minio, postgres, network) = (Minio::start(), Postgres::start(), Network::default());
    let minio_port = minio.endpoint().rsplit(':').next().unwrap().parse().unwrap();
    let endpoint = format!("http://127.0.0.1:{}", network.proxy(OBJECT_STORE, minio_port));
    let mut noetl = Noetl::new().with(minio.env());
    noetl.set("NOETL_S3_ENDPOINT", endpoint).set("NOETL_CREDENTIAL_POSTGRES", postgres.url());
    noetl.set("NOETL_PARALLELISM", 1).set("NOETL_MEMORY_LIMIT_MB", 512);
    let cluster = Cluster::start(noetl, Some(network));
    let bank = Bank::open(&cluster, seed);
    let mut campaign = Campaign { bank, cluster, postgres, random: StdRng::seed_from_u64(seed) };

    let mut faults = FAULTS;
    for index in 0..count as usize {
        if index > 0 && index % FAULTS.len() == 0 {
            faults.shuffle(&mut campaign.random);
        }
        let fault = faults[index % FAULTS.len()];
        eprintln!("seed {seed}, fault {} of {count}: {fault:?}", index + 1);
        campaign.endure(fault);
        campaign.wait_until_whole();
        campaign.bank.audit(&campaign.cluster, &campaign.postgres);
    }
    eprintln!("{count} faults, {}", campaign.bank.close());
}
