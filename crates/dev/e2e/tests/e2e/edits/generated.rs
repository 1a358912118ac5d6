//! Seeded edits, DDL, refreshes, outages and crashes under load.
//!
//! The load moves amounts only between orders of one class, and a version of the view keeps some
//! classes. So its total tells which version a reader sees, and any other total is a state between
//! two. `EDIT_STEPS` and `EDIT_SEED` choose another sequence than the short one.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    thread,
    time::Duration,
};

use libc::SIGKILL;
use noetl_testkit::{COMPACTOR, Cluster, Noetl, Postgres, Server, WORKERS, wait_until};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::{DEPLOY, setting};

const CLASSES: u32 = 10;
const ORDERS_IN_CLASS: u32 = 200;
const CLASS_TOTAL: u32 = 100 * ORDERS_IN_CLASS;
const GROUPS: [&str; 3] = ["id", "class", "class, band"];

#[derive(Clone, Copy, Debug)]
enum Action {
    Edit,
    EditTable,
    BadEdit,
    Fresh,
    Refresh,
    Ddl,
    Outage,
    CrashInEdit,
    Replace,
    CrashInReplace,
}

use Action::*;

const ACTIONS: [Action; 10] =
    [Edit, CrashInEdit, Replace, Outage, BadEdit, EditTable, Ddl, CrashInReplace, Refresh, Fresh];

#[derive(Clone, Copy, Debug, Default)]
struct Version {
    classes: u32,
    group: usize,
    counts: bool,
    allow_empty: bool,
}

impl Version {
    fn columns(self) -> String {
        format!("{}, total{}", GROUPS[self.group], if self.counts { ", orders" } else { "" })
    }

    fn query(self) -> String {
        let (group, count) =
            (GROUPS[self.group], if self.counts { ", count(*) AS orders" } else { "" });
        let classes = self.classes;
        format!(
            "SELECT {group}, sum(n) AS total{count} FROM orders WHERE class < {classes} GROUP BY {group}"
        )
    }

    /// The same view over SQL, where it reads the playbook's table.
    fn statement(self) -> String {
        format!("CREATE OR REPLACE MATERIALIZED VIEW w AS {}", self.query())
    }

    fn playbook(self) -> String {
        let sink = "kind: sink, upstream: v, delivery: exactly_once";
        format!(
            "- {{step: capture, kind: source, tool: {{kind: postgres, auth: shop, table: orders, cdc: true}}}}
- {{step: orders, kind: table, upstream: capture, allow_empty: {}}}
- {{step: v, kind: mv, upstream: orders, query: '{}'}}
- {{step: current, {sink}, tool: {{kind: postgres, table: kept}}}}
- {{step: changes, {sink}, mode: append, tool: {{kind: postgres, table: log}}}}",
            self.allow_empty,
            self.query()
        )
    }
}

enum Site {
    Process(Noetl, Server),
    Cluster(Cluster),
}

impl Site {
    fn noetl(&self) -> &Noetl {
        match self {
            Self::Process(noetl, _) | Self::Cluster(Cluster { noetl, .. }) => noetl,
        }
    }

    fn crash(&mut self, random: &mut StdRng) {
        match self {
            Self::Process(noetl, server) => noetl.restart(server),
            Self::Cluster(cluster) => {
                let node = random.random_range(0..=COMPACTOR);
                cluster
                    .stop(if node == COMPACTOR { cluster.noetl.leader() } else { node }, SIGKILL);
                cluster.revive();
            }
        }
    }

    fn url(&self) -> String {
        match self {
            Self::Process(_, server) => server.url(),
            Self::Cluster(cluster) => cluster.url(WORKERS.start),
        }
    }
}

/// What the test shares with the threads that write and read meanwhile.
struct World {
    shop: Postgres,
    warehouse: Postgres,
    /// A bit for each number of classes that the view may have now, and that it has ever had.
    current: AtomicU32,
    ever: AtomicU32,
    done: AtomicBool,
}

/// Ends the threads, also if the test fails.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

impl World {
    fn write(&self, mut random: StdRng) {
        while !self.done.load(SeqCst) {
            let class = random.random_range(0..CLASSES);
            let [a, b] =
                [(); 2].map(|()| random.random_range(0..ORDERS_IN_CLASS) * CLASSES + class);
            self.shop.psql(&format!(
                "BEGIN; UPDATE orders SET n = n - 7, band = (band + 1) % 3 WHERE id = {a}; \
                 UPDATE orders SET n = n + 7 WHERE id = {b}; COMMIT"
            ));
            thread::sleep(Duration::from_millis(40));
        }
    }

    /// Returns how many totals it checked.
    fn read(&self, url: &str) -> usize {
        let mut checked = 0;
        let mut check = |what: &str, total: Option<String>, allowed: u32| {
            let Some(total) = total else { return };
            let is_total = |classes: u32| {
                allowed & (1 << classes) != 0 && (classes * CLASS_TOTAL).to_string() == total
            };
            assert!(
                (1..=CLASSES).any(is_total),
                "{what} had {total:?}, with the classes {allowed:#b}"
            );
            checked += 1;
        };
        while !self.done.load(SeqCst) {
            let before = self.current.load(SeqCst);
            let total = query(url, "FLUSH; SELECT sum(total) FROM p.v");
            check("the view", total, before | self.current.load(SeqCst));
            check("the SQL view", query(url, "SELECT total FROM grand"), self.ever.load(SeqCst));
            for sql in ["SELECT sum(total) FROM kept", "SELECT sum(total) FROM copied", NET_OF_LOG]
            {
                check(sql, self.warehouse.try_psql(sql).ok(), self.ever.load(SeqCst));
            }
            thread::sleep(Duration::from_millis(50));
        }
        checked
    }
}

const NET_OF_LOG: &str = "SELECT sum(CASE _op WHEN 'insert' THEN total ELSE -total END) FROM log";

/// The rows of the last statement, unless it fails.
fn query(url: &str, sql: &str) -> Option<String> {
    let mut psql = std::process::Command::new(noetl_testkit::program("psql"));
    let output = psql.args([url, "-qAtX", "-c", sql]).output().unwrap();
    output.status.success().then(|| String::from_utf8(output.stdout).unwrap().trim_end().to_owned())
}

struct Test<'a> {
    world: &'a World,
    site: Site,
    random: StdRng,
    live: Version,
    /// Of the SQL view.
    replaced: Version,
}

impl Test<'_> {
    fn any_version(&mut self) -> Version {
        let random = &mut self.random;
        let (classes, group) =
            (random.random_range(1..=CLASSES), random.random_range(0..GROUPS.len()));
        self.world.ever.fetch_or(1 << classes, SeqCst);
        Version { classes, group, counts: random.random(), ..self.live }
    }

    /// Another version of the playbook, which readers may see from now on.
    fn next_version(&mut self) -> Version {
        let next = self.any_version();
        self.world.current.fetch_or(1 << next.classes, SeqCst);
        self.site.noetl().write("p.yaml", next.playbook());
        next
    }

    fn deploy(&mut self, version: Version) {
        self.site.noetl().write("p.yaml", version.playbook());
        self.site.noetl().cli(DEPLOY);
        self.world.current.store(1 << version.classes, SeqCst);
        self.live = version;
    }

    fn perform(&mut self, action: Action) {
        let noetl = self.site.noetl();
        match action {
            Edit | EditTable => {
                let next = self.next_version();
                self.deploy(Version {
                    allow_empty: next.allow_empty ^ matches!(action, EditTable),
                    ..next
                });
            }
            BadEdit => {
                noetl.write("p.yaml", self.live.playbook().replace("sum(n)", "sum(n / class)"));
                super::assert_has(&noetl.fails(1, DEPLOY), "division by zero");
                noetl.write("p.yaml", self.live.playbook());
            }
            Fresh => _ = noetl.cli(&[DEPLOY, &["--fresh"]].concat()),
            Refresh => _ = noetl.cli(&["refresh", "p.orders"]),
            Ddl => {
                noetl.sql("CREATE MATERIALIZED VIEW late AS SELECT count(*) AS n FROM p.orders");
                assert_eq!(
                    noetl.sql("SELECT n FROM late"),
                    [(CLASSES * ORDERS_IN_CLASS).to_string()]
                );
                noetl.sql("DROP MATERIALIZED VIEW late");
            }
            Outage => {
                self.world.warehouse.stop();
                thread::sleep(Duration::from_millis(self.random.random_range(200..1500)));
                self.world.warehouse.restart();
            }
            CrashInEdit => {
                let next = self.next_version();
                let deploying = self.site.noetl().start("noetl", DEPLOY);
                thread::sleep(Duration::from_millis(self.random.random_range(100..1200)));
                self.site.crash(&mut self.random);
                drop(deploying);
                self.deploy(next);
            }
            Replace => {
                self.replaced = self.any_version();
                self.site.noetl().sql(&self.replaced.statement());
            }
            CrashInReplace => {
                self.replaced = self.any_version();
                let statement = self.replaced.statement();
                let replacing = self.site.noetl().start("noetl", &["sql", &statement]);
                thread::sleep(Duration::from_millis(self.random.random_range(50..800)));
                self.site.crash(&mut self.random);
                drop(replacing);
                wait_until(&statement, || query(&self.site.url(), &statement).is_some());
            }
        }
    }

    fn assert_clean(&self) {
        let World { shop, warehouse, .. } = self.world;
        let (columns, url) = (self.live.columns(), self.site.url());
        let sorted = |from: &str| format!("SELECT {columns} FROM {from} ORDER BY 1, 2");
        let wanted = shop.psql(&sorted(&format!("({}) q", self.live.query())));
        let net = format!(
            "(SELECT {columns} FROM log GROUP BY {columns} \
             HAVING sum(CASE _op WHEN 'insert' THEN 1 ELSE -1 END) <> 0) q"
        );
        wait_until("the view", || query(&url, &sorted("p.v")).as_ref() == Some(&wanted));
        for target in ["kept", &net] {
            wait_until(target, || warehouse.try_psql(&sorted(target)).as_ref() == Ok(&wanted));
        }
        let sorted =
            |from: &str| format!("SELECT {} FROM {from} ORDER BY 1, 2", self.replaced.columns());
        let wanted = shop.psql(&sorted(&format!("({}) q", self.replaced.query())));
        wait_until("the SQL view", || query(&url, &sorted("w")).as_ref() == Some(&wanted));
        wait_until("its sink", || warehouse.try_psql(&sorted("copied")).as_ref() == Ok(&wanted));
        wait_until("one slot", || shop.psql("SELECT count(*) FROM pg_replication_slots") == "1");
    }
}

fn run(start: fn(Noetl) -> Site) {
    let (steps, seed) = (setting("EDIT_STEPS", ACTIONS.len() as u64), setting("EDIT_SEED", 1));
    let live = Version { classes: CLASSES, ..Version::default() };
    let [current, ever] = [(); 2].map(|()| AtomicU32::new(1 << CLASSES));
    let [shop, warehouse] = [(); 2].map(|()| Postgres::start());
    let world = World { shop, warehouse, current, ever, done: AtomicBool::new(false) };
    world.shop.psql(&format!(
        "CREATE TABLE orders (id int PRIMARY KEY, class int, band int, n bigint); INSERT INTO orders \
         SELECT i, i % {CLASSES}, i % 3, 100 FROM generate_series(0, {CLASSES} * {ORDERS_IN_CLASS} - 1) i"
    ));
    let mut noetl = Noetl::new();
    noetl
        .set("NOETL_CREDENTIAL_SHOP", world.shop.url())
        .set("NOETL_CREDENTIAL_POSTGRES", world.warehouse.url());
    noetl.set("NOETL_BARRIER_INTERVAL_MS", 100);
    let mut test = Test {
        world: &world,
        site: start(noetl),
        random: StdRng::seed_from_u64(seed),
        live,
        replaced: live,
    };
    test.deploy(live);
    let copied = || (CLASSES * CLASS_TOTAL).to_string();
    for target in ["SELECT sum(total) FROM kept", NET_OF_LOG] {
        wait_until("the first copy", || world.warehouse.try_psql(target) == Ok(copied()));
    }
    for statement in [
        &live.statement(),
        "CREATE MATERIALIZED VIEW grand AS SELECT sum(total) AS total FROM w",
        "CREATE SINK copy FROM w WITH (connector = 'postgres', table = 'copied', delivery = 'exactly_once')",
    ] {
        test.site.noetl().sql(statement);
    }
    test.assert_clean();

    let url = test.site.url();
    thread::scope(|scope| {
        let done = Done(&world.done);
        scope.spawn(|| world.write(StdRng::seed_from_u64(seed)));
        let reader = scope.spawn(|| world.read(&url));
        let mut actions = ACTIONS;
        for step in 0..steps as usize {
            if step > 0 && step % actions.len() == 0 {
                actions.shuffle(&mut test.random);
            }
            eprintln!(
                "seed {seed}, step {}: {:?} of {:?}",
                step + 1,
                actions[step % actions.len()],
                test.live
            );
            test.perform(actions[step % actions.len()]);
        }
        drop(done);
        assert!(reader.join().unwrap() > 0);
    });
    test.assert_clean();
}

#[test]
fn one_process_shows_only_whole_versions() {
    run(|mut noetl| {
        let server = noetl.serve();
        noetl.set("NOETL_SERVER", &server.address);
        Site::Process(noetl, server)
    });
}

#[test]
fn a_cluster_shows_only_whole_versions() {
    run(|mut noetl| {
        noetl.set("NOETL_PARALLELISM", 1);
        Site::Cluster(Cluster::start(noetl, None))
    });
}
