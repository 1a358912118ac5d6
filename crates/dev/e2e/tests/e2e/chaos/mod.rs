//! A seeded fault campaign, on processes or in containers. After every fault, the bank's books must
//! be right.
//!
//! `CHAOS_FAULTS` and `CHAOS_SEED` choose another campaign than the short one.

mod bank;
mod containers;
mod frozen;
mod processes;
mod upgrades;

use std::{env, thread::sleep, time::Duration};

use noetl_testkit::{COMPACTOR, METAS, Noetl, WORKERS, wait_until};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

use self::bank::Bank;

const OBJECT_STORE: usize = COMPACTOR + 1;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill(Victim),
    Freeze(Victim),
    Partition(Victim),
    Wipe(Victim),
    NewAddress(Victim),
    OutOfMemory(Victim),
    /// Between two workers, each of which still reaches all the rest.
    BrokenLink,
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
    Store,
    Everyone,
}

use Fault::*;
use Victim::*;

/// Where the cluster runs. Its nodes are numbered as `Cluster`'s are.
trait Site {
    /// Set to use the cluster.
    fn noetl(&self) -> &Noetl;
    /// Of each worker, for Postgres clients.
    fn urls(&self) -> Vec<String>;
    /// The URL of the sink's database.
    fn target(&self) -> String;
    fn inflict(&mut self, fault: Fault, node: usize, random: &mut StdRng);
    /// Ends every fault, and starts whatever has stopped.
    fn mend(&mut self);
}

struct Campaign<S> {
    bank: Bank,
    site: S,
    random: StdRng,
}

/// The worker at the other end of a broken link.
fn next_worker(node: usize) -> usize {
    WORKERS.start + (node + 1 - WORKERS.start) % WORKERS.len()
}

impl<S: Site> Campaign<S> {
    fn open(site: S, seed: u64) -> Self {
        let bank = Bank::open(site.noetl(), site.urls(), seed);
        Self { bank, site, random: StdRng::seed_from_u64(seed) }
    }

    /// The short campaign is the first few faults. A long one takes them all in turn, shuffled.
    fn run(site: S, faults: &[Fault], short: u64) {
        let number = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
        let (count, seed) = (number("CHAOS_FAULTS", short), number("CHAOS_SEED", 1));
        let (mut campaign, mut faults) = (Self::open(site, seed), faults.to_vec());
        for index in 0..count as usize {
            if index > 0 && index % faults.len() == 0 {
                faults.shuffle(&mut campaign.random);
            }
            let fault = faults[index % faults.len()];
            eprintln!("seed {seed}, fault {} of {count}: {fault:?}", index + 1);
            campaign.endure(fault);
            campaign.audit();
        }
        eprintln!("{count} faults, {}", campaign.bank.close());
    }

    fn nodes(&mut self, victim: Victim) -> Vec<usize> {
        let leader = || self.site.noetl().leader();
        match victim {
            Leader => vec![leader()],
            Follower => vec![(leader() + self.random.random_range(1..3)) % METAS.len()],
            Worker => vec![self.random.random_range(WORKERS)],
            Compactor => vec![COMPACTOR],
            Store => vec![OBJECT_STORE],
            Everyone => (0..=COMPACTOR).collect(),
        }
    }

    /// Some faults are over before anyone notices, and others outlast every timeout.
    fn endure(&mut self, fault: Fault) {
        let nodes = match fault {
            Kill(victim) | Freeze(victim) | Partition(victim) | Wipe(victim) => self.nodes(victim),
            NewAddress(victim) | OutOfMemory(victim) | KillDuringEdit(victim) => self.nodes(victim),
            ScaleDuringBackfill | BrokenLink => self.nodes(Worker),
            StoreErrors | StoreDelays | SinkTargetDown => self.nodes(Store),
        };
        let backfill = matches!(fault, ScaleDuringBackfill).then(|| self.bank.start_backfill());
        let edit = matches!(fault, KillDuringEdit(_)).then(|| Bank::start_edit(self.site.noetl()));
        sleep(Duration::from_millis(
            self.random.random_range(0..if edit.is_some() { 1000 } else { 100 }),
        ));
        for node in nodes {
            self.site.inflict(fault, node, &mut self.random);
        }
        if matches!(fault, BrokenLink) {
            let workers = || self.site.noetl().status("worker").len();
            wait_until("one end of the link to be given up", || workers() == WORKERS.len() - 1);
            self.bank.wait_until_served();
            wait_until("it to stay out", || workers() == WORKERS.len() - 1);
        } else if backfill.is_none() {
            sleep(Duration::from_millis(self.random.random_range(200..4500)));
        }
        self.site.mend();
        if edit.map(drop).is_some() {
            Bank::deploy(self.site.noetl());
        }
        if let Some(backfill) = backfill {
            backfill.join().unwrap();
        }
    }

    /// The next fault may take a member, so a replaced one must hold the log again first.
    fn audit(&mut self) {
        let noetl = self.site.noetl();
        let held = |member: &serde_json::Value| member["log_index"].as_u64().unwrap();
        let reached = noetl.status("member").iter().map(held).max().unwrap_or(1);
        wait_until("every member and worker to be back", || {
            let members = noetl.status("member");
            members.len() == METAS.len()
                && members.iter().all(|member| held(member) >= reached)
                && noetl.status("worker").len() == WORKERS.len()
        });
        self.bank.audit(noetl, &self.site.target());
    }
}
