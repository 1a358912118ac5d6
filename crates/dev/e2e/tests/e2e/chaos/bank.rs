//! The campaign's load: clients that move money through any worker, and the audit of what they did.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex, RwLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use noetl_testkit::{Noetl, Process, wait_until};
use rand::{Rng, SeedableRng, rngs::StdRng};
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row};

const DEPLOY: &[&str] = &["run", "bank.yaml", "--follow", "--detach"];
const ACCOUNTS: u64 = 200;
const OPENING_BALANCE: u64 = 1000;
/// Enough rows that a new view's backfill takes a while.
const HISTORY_ROWS: u64 = 5000;
const WRITERS: u64 = 3;
const STATEMENT_LIMIT: Duration = Duration::from_secs(60);
const THINKING: Duration = Duration::from_millis(50);

const BY_REGION: &str = "SELECT r.name, count(*) AS accounts, sum(a.balance) AS total \
    FROM $accounts a JOIN $regions r ON r.id = a.region GROUP BY r.name";
const SPENDING: &str = "SELECT a.id, a.balance, count(t.id) AS sent, max(t.amount) AS largest \
    FROM $accounts a LEFT JOIN $transfers t ON t.payer = a.id GROUP BY a.id, a.balance";
const LATE: &str = "SELECT h.account, count(*) AS entries, min(a.balance) AS balance \
    FROM bank.history h JOIN bank.accounts a ON a.id = h.account GROUP BY h.account";

fn playbook() -> String {
    let [by_region, spending] = [BY_REGION, SPENDING].map(|query| query.replace('$', ""));
    format!(
        "
- {{step: region_file, kind: source, poll: 2s, tool: {{kind: file, path: regions.csv}}}}
- {{step: regions, kind: table, upstream: region_file, allow_empty: true, primary_key: [id]}}
- step: accounts
  kind: table
  schema: [{{id: bigint}}, {{region: bigint}}, {{balance: bigint}}, {{moves: bigint}}]
  primary_key: [id]
- step: transfers
  kind: table
  schema: [{{id: bigint}}, {{payer: bigint}}, {{amount: bigint}}]
  primary_key: [id]
- {{step: history, kind: table, schema: [{{id: bigint}}, {{account: bigint}}], primary_key: [id]}}
- {{step: by_region, kind: mv, upstream: [accounts, regions], query: '{by_region}'}}
- {{step: spending, kind: mv, upstream: [accounts, transfers], query: '{spending}'}}
- step: ledger
  kind: sink
  upstream: transfers
  mode: append
  delivery: exactly_once
  tool: {{kind: postgres, table: ledger}}
"
    )
}

/// A connection to one worker, which moves to the next after any error.
struct Teller {
    connection: Option<PgConnection>,
    runtime: tokio::runtime::Runtime,
    urls: Vec<String>,
}

impl Teller {
    fn new(urls: &[String], first: u64) -> Self {
        let (mut urls, first) = (urls.to_vec(), first as usize % urls.len());
        urls.rotate_left(first);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { connection: None, runtime, urls }
    }

    /// Each row as its values, joined by `|`.
    fn ask(&mut self, sql: &str) -> Result<Vec<String>, String> {
        let attempt = async {
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => PgConnection::connect(&self.urls[0]).await?,
            };
            let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut connection).await?;
            self.connection = Some(connection);
            let text = |row: &sqlx::postgres::PgRow| {
                let values = (0..row.len()).map(|i| row.get_unchecked::<Option<String>, _>(i));
                values.map(Option::unwrap_or_default).collect::<Vec<_>>().join("|")
            };
            Ok::<_, sqlx::Error>(rows.iter().map(text).collect())
        };
        let answer =
            self.runtime.block_on(async { tokio::time::timeout(STATEMENT_LIMIT, attempt).await });
        let answer = answer.unwrap_or_else(|_| panic!("no answer to {sql}"));
        answer.map_err(|error| error.to_string()).inspect_err(|_| self.urls.rotate_left(1))
    }

    /// For statements that are safe to repeat.
    fn insist(&mut self, sql: &str) -> Vec<String> {
        let (mut rows, mut said) = (None, String::new());
        wait_until(sql, || {
            match self.ask(sql) {
                Ok(found) => rows = Some(found),
                Err(error) if error != said => {
                    eprintln!("  trying again after: {error}");
                    said = error;
                }
                Err(_) => {}
            }
            rows.is_some()
        });
        rows.unwrap()
    }

    fn sorted(&mut self, sql: &str) -> Vec<String> {
        let mut rows = self.insist(sql);
        rows.sort();
        rows
    }
}

/// What the clients were told.
#[derive(Default)]
struct Receipts {
    closing: AtomicBool,
    /// Writers hold it to read, and the audit to write.
    counter: RwLock<()>,
    last_transfer: AtomicU64,
    recorded: Mutex<BTreeSet<u64>>,
    moves_made: AtomicU64,
    moves_in_doubt: AtomicU64,
    reads: AtomicU64,
}

pub(super) struct Bank {
    urls: Vec<String>,
    receipts: Arc<Receipts>,
    clients: Vec<JoinHandle<()>>,
}

impl Bank {
    pub(super) fn deploy(noetl: &Noetl) {
        noetl.cli(DEPLOY);
    }

    /// Begins an edit that rebuilds a table, the views and the sink, and changes none of their rows.
    pub(super) fn start_edit(noetl: &Noetl) -> Process {
        let text = noetl.read("bank.yaml");
        let swaps = [
            ("GROUP BY", "group by"),
            ("allow_empty: true", "allow_empty: false"),
            ("  mode: append", "  primary_key: [id]\n  mode:  append"),
        ];
        let swap = |text: String, (a, b)| {
            if text.contains(a) { text.replace(a, b) } else { text.replace(b, a) }
        };
        noetl.write("bank.yaml", swaps.into_iter().fold(text, swap));
        noetl.start("noetl", DEPLOY)
    }

    pub(super) fn open(noetl: &Noetl, urls: Vec<String>, seed: u64) -> Self {
        noetl.write("regions.csv", "id,name\n0,north\n1,east\n2,south\n3,west\n");
        noetl.write("bank.yaml", playbook());
        Self::deploy(noetl);
        let mut teller = Teller::new(&urls, 0);
        wait_until("the regions", || teller.insist("SELECT count(*) FROM bank.regions") == ["4"]);
        teller.insist(&format!(
            "INSERT INTO bank.accounts SELECT n, n % 4, {OPENING_BALANCE}, 0 \
             FROM generate_series(1, {ACCOUNTS}) AS s(n); \
             INSERT INTO bank.history SELECT n, 1 + n % {ACCOUNTS} \
             FROM generate_series(1, {HISTORY_ROWS}) AS s(n); \
             CREATE MATERIALIZED VIEW IF NOT EXISTS late AS {LATE}"
        ));

        let receipts = Arc::<Receipts>::default();
        let clients = (0..=WRITERS).map(|client| {
            let (urls, receipts) = (urls.clone(), receipts.clone());
            thread::spawn(move || {
                let mut teller = Teller::new(&urls, client);
                let mut random = StdRng::seed_from_u64(seed * 100 + client);
                while !receipts.closing.load(Relaxed) {
                    match client {
                        WRITERS => read(&mut teller, &receipts),
                        _ => write(&mut teller, &receipts, &mut random),
                    }
                    thread::sleep(THINKING);
                }
            })
        });
        Self { clients: clients.collect(), urls, receipts }
    }

    /// Makes the view `late` again, from rows that exist already.
    pub(super) fn start_backfill(&self) -> JoinHandle<()> {
        let mut teller = Teller::new(&self.urls, 0);
        teller.insist("DROP MATERIALIZED VIEW IF EXISTS late");
        thread::spawn(move || {
            teller.insist(&format!("CREATE MATERIALIZED VIEW IF NOT EXISTS late AS {LATE}"));
            // A statement that lost its worker may have left the backfill running.
            let entries = [HISTORY_ROWS.to_string()];
            wait_until("the backfill", || {
                teller.insist("SELECT sum(entries) FROM late") == entries
            });
        })
    }

    pub(super) fn wait_until_served(&self) {
        let receipts = &self.receipts;
        let (made, reads) = (receipts.moves_made.load(Relaxed), receipts.reads.load(Relaxed));
        wait_until("clients to be served again", || {
            assert!(self.clients.iter().all(|client| !client.is_finished()), "a client failed");
            receipts.moves_made.load(Relaxed) > made && receipts.reads.load(Relaxed) > reads
        });
    }

    /// `target` is the URL of the sink's database.
    pub(super) fn audit(&mut self, noetl: &Noetl, target: &str) {
        self.wait_until_served();
        let receipts = &self.receipts;
        let _closed = receipts.counter.write().unwrap();
        let mut teller = Teller::new(&self.urls, receipts.moves_made.load(Relaxed));
        teller.insist("FLUSH");

        let ids =
            |rows: Vec<String>| rows.iter().map(|id| id.parse().unwrap()).collect::<Vec<u64>>();
        let stored = ids(teller.insist("SELECT id FROM bank.transfers ORDER BY id"));
        let recorded = receipts.recorded.lock().unwrap();
        let lost: Vec<_> = recorded.iter().filter(|id| stored.binary_search(id).is_err()).collect();
        assert!(lost.is_empty(), "acknowledged transfers are lost: {lost:?}");
        let moves = ids(teller.insist("SELECT sum(moves) FROM bank.accounts"))[0] / 2;
        let (least, doubt) =
            (receipts.moves_made.load(Relaxed), receipts.moves_in_doubt.load(Relaxed));
        assert!((least..=least + doubt).contains(&moves), "{moves} moves, {least} acknowledged");
        // What was in doubt is settled now, which keeps the next audit's bounds tight.
        receipts.moves_made.store(moves, Relaxed);
        receipts.moves_in_doubt.store(0, Relaxed);

        for (view, query) in
            [("bank.by_region", BY_REGION), ("bank.spending", SPENDING), ("late", LATE)]
        {
            let expected = teller.sorted(&query.replace('$', "bank."));
            assert!(!expected.is_empty());
            assert_eq!(teller.sorted(&format!("SELECT * FROM {view}")), expected, "{view}");
        }

        let (mut ledger, mut delivered) = (Teller::new(&[target.to_owned()], 0), Vec::new());
        wait_until("the sink to catch up", || {
            let mut executions = noetl.status("execution");
            executions.retain(|execution| execution["playbook"] == "bank");
            let mut statuses = executions.iter().map(|one| &one["status"]);
            // Each edit cancels the execution before it.
            let goes_on = statuses.next().is_some_and(|newest| newest == "running");
            assert!(goes_on && statuses.all(|older| older == "cancelled"), "{executions:?}");
            delivered = ids(ledger.ask("SELECT id FROM ledger ORDER BY id").unwrap_or_default());
            delivered.len() >= stored.len()
        });
        assert!(delivered == stored, "the sink has a gap or a duplicate");
    }

    /// Stops the clients, and says how much they did.
    pub(super) fn close(mut self) -> String {
        self.receipts.closing.store(true, Relaxed);
        self.clients.drain(..).for_each(|client| client.join().unwrap());
        let Receipts { recorded, moves_made, reads, .. } = &*self.receipts;
        let inserts = recorded.lock().unwrap().len();
        format!("{inserts} inserts, {moves_made:?} transfers and {reads:?} reads: all consistent")
    }
}

impl Drop for Bank {
    fn drop(&mut self) {
        self.receipts.closing.store(true, Relaxed);
    }
}

fn write(teller: &mut Teller, receipts: &Receipts, random: &mut StdRng) {
    let Ok(_open) = receipts.counter.read() else { return };
    let (payer, amount) = (random.random_range(1..=ACCOUNTS), random.random_range(1..100));
    let payee = 1 + (payer + random.random_range(0..ACCOUNTS - 1)) % ACCOUNTS;
    let moved = teller.ask(&format!(
        "UPDATE bank.accounts SET moves = moves + 1, \
         balance = balance + CASE WHEN id = {payer} THEN -{amount} ELSE {amount} END \
         WHERE id IN ({payer}, {payee})"
    ));
    if moved.is_ok() { &receipts.moves_made } else { &receipts.moves_in_doubt }
        .fetch_add(1, Relaxed);
    let id = receipts.last_transfer.fetch_add(1, Relaxed);
    if teller.ask(&format!("INSERT INTO bank.transfers VALUES ({id}, {payer}, {amount})")).is_ok() {
        receipts.recorded.lock().unwrap().insert(id);
    }
}

/// A reader that saw half an epoch would find money missing, or a table and its view apart.
fn read(teller: &mut Teller, receipts: &Receipts) {
    let seen = teller.ask(
        "SELECT (SELECT sum(balance) FROM bank.accounts), (SELECT sum(total) FROM bank.by_region), \
         (SELECT count(*) FROM bank.transfers) - (SELECT sum(sent) FROM bank.spending)",
    );
    if let Ok(seen) = seen {
        assert_eq!(seen, [format!("{0}|{0}|0", ACCOUNTS * OPENING_BALANCE)]);
        receipts.reads.fetch_add(1, Relaxed);
    }
    thread::sleep(5 * THINKING);
}
