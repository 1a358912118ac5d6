//! The patient-facility-throughput example. `PFT_PATIENTS=1000` runs it at its full size.

use std::{env, fs};

use noetl_testkit::{Noetl, Postgres, in_repository, wait_until};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{api::Mock, rows};

const FACILITIES: u32 = 10;
const AUDIT_SINK: &str = "
  - step: audit
    kind: sink
    upstream: records
    mode: append
    delivery: exactly_once
    tool: {kind: postgres, auth: pg_k8s, table: audit}
tests:";

struct Pft {
    noetl: Noetl,
    postgres: Postgres,
    api: Mock,
    patients: u32,
}

impl Pft {
    fn start(mock_arguments: &[&str]) -> Self {
        let (mut noetl, postgres) = (Noetl::new(), Postgres::start());
        noetl.set("NOETL_CREDENTIAL_PG_K8S", postgres.url());
        let playbook = fs::read_to_string(in_repository("examples/pft/playbook.yaml")).unwrap();
        assert!(playbook.lines().count() < 120);
        noetl.write("p.yaml", playbook.replace("\ntests:", AUDIT_SINK));
        let patients = env::var("PFT_PATIENTS").map_or(18, |count| count.parse().unwrap());
        let pft =
            Self { api: Mock::start(&noetl, "pft", mock_arguments), noetl, postgres, patients };
        pft.fill_queue();
        pft
    }

    fn fill_queue(&self) {
        let setup = fs::read_to_string(in_repository("examples/pft/setup.sql")).unwrap();
        let setup = setup.replace(":facilities", &FACILITIES.to_string());
        self.postgres.psql(&setup.replace(":patients", &self.patients.to_string()));
    }

    fn run(&self, flags: &[&str]) {
        self.noetl.cli(&[&["run", "p.yaml", "--set", &self.api.setting()], flags].concat());
    }

    /// The pages of every patient, by the mock API's own rule.
    fn pages(&self) -> u32 {
        let sums =
            (1..=FACILITIES).flat_map(|facility| (1..=self.patients).map(move |p| facility + p));
        sums.map(|sum| (2 + sum % 3) + (1 + sum % 3) + (2 + sum % 2) + 1 + 1).sum()
    }

    fn count(&self, rows: &str) -> u32 {
        self.postgres.psql(&format!("SELECT count(*) FROM {rows}")).parse().unwrap()
    }

    fn assert_no_one_is_lost(&self) {
        let (patients, records) = (self.patients, self.pages() * 2);
        let log =
            "SELECT count(*), min(count_done), max(count_done), min(count_total), sum(records)
                   FROM pft_test_validation_log";
        assert_eq!(
            self.postgres.psql(log),
            format!("50|{patients}|{patients}|{patients}|{records}")
        );
        assert_eq!(self.count("pft_test_patient_work_queue WHERE status <> 'done'"), 0);
        assert_eq!(self.count("pft_test_patient_records"), records);
        let audit = "SELECT count(*), count(DISTINCT (facility_mapping_id, patient_id, data_type, record_id))
                     FROM audit";
        assert_eq!(self.postgres.psql(audit), format!("{records}|{records}"));
    }
}

#[test]
fn every_patient_is_counted_again_after_a_refill_and_by_a_replay() {
    let mut pft = Pft::start(&[]);
    pft.run(&[]);
    pft.assert_no_one_is_lost();
    // Inferring the columns of `fetch` may sample one parent's pages.
    assert!((pft.pages()..=pft.pages() + 4).contains(&pft.api.calls()), "{}", pft.api.calls());

    pft.patients += 1;
    pft.fill_queue();
    pft.run(&[]);
    pft.assert_no_one_is_lost();

    let calls = pft.api.calls();
    pft.postgres.stop();
    pft.run(&["--replay", "--summary", "summary.json"]);
    assert_eq!(pft.api.calls(), calls);
    let view = |schema| {
        rows(&pft.noetl, &format!("SELECT * FROM {schema}.facility_done_agg ORDER BY 1, 2"))
    };
    assert_eq!(view("pft__replay"), view("pft"));
    let summary: serde_json::Value = serde_json::from_str(&pft.noetl.read("summary.json")).unwrap();
    let [hits, misses] = ["hits", "misses"].map(|key| summary["cache"][key].as_u64().unwrap());
    assert!(hits > 0 && hits >= 99 * misses, "{summary}");
}

#[test]
fn no_patient_is_lost_to_api_faults_database_restarts_or_kills() {
    let pft = Pft::start(&["--faults", "0.01", "--latency-ms", "5"]);
    let mut random = StdRng::seed_from_u64(5);
    let pending = || pft.count("pft_test_patient_work_queue WHERE status <> 'done'");
    let (setting, mut kills) = (pft.api.setting(), 0);
    while pending() > 0 && kills < 8 {
        let (calls, queued) =
            (pft.api.calls() + random.random_range(1..pft.pages() / 10), pending());
        let process = pft.noetl.start("noetl", &["run", "p.yaml", "--set", &setting]);
        let advanced = |calls| pft.api.calls() >= calls || pending() == 0;
        wait_until("more calls", || advanced(calls));
        match kills % 4 {
            1 => wait_until("a pop", || pending() < queued),
            2 => {
                pft.postgres.restart();
                let queued = pending();
                wait_until("a pop after the restart", || pending() < queued.max(1));
            }
            _ => {}
        }
        drop(process);
        kills += 1;
    }
    assert!(kills >= 3, "it ended after {kills} kills");
    pft.run(&[]);
    pft.assert_no_one_is_lost();
}
