//! The playbooks of `examples/apis`, against their mock.

use std::{fs, process::Command};

use noetl_testkit::{Noetl, http_status, in_repository};
use serde_json::json;

use super::{api::Mock, assert_has, rows};

fn with_mock() -> (Noetl, Mock) {
    let mut noetl = Noetl::new();
    let mock = Mock::start(&noetl, "apis", &[]);
    for file in fs::read_dir(in_repository("examples/apis")).unwrap().map(Result::unwrap) {
        noetl.write(file.file_name().to_str().unwrap(), fs::read(file.path()).unwrap());
    }
    let grant = json!({"oauth2": {
        "token_url": mock.url() + "/services/oauth2/token",
        "client_id": "noetl",
        "refresh_token": "first-refresh-token",
    }});
    noetl.set("NOETL_CREDENTIAL_API", "any-token").set("NOETL_CREDENTIAL_SALESFORCE", grant);
    (noetl, mock)
}

#[test]
fn each_style_is_read_whole_and_its_failure_deletes_nothing() {
    let ((noetl, mock), all) = (with_mock(), "250");
    let styles = [
        ("stripe", "count(*), sum(amount) FROM stripe.lines", "500,247500", "No such invoice"),
        ("slack", "count(*) FROM slack.members", all, "invalid_cursor"),
        ("github", "sum(place), min(name) FROM github.labels", "250,bug", "202 Accepted"),
        ("salesforce", "count(email) FROM salesforce.contacts", all, "INVALID_QUERY_LOCATOR"),
        ("graphql", "count(title) FROM graphql.products", all, "Timeout"),
        ("odata", "sum(freight) FROM odata.orders", "7843.75", "syncStateNotFound"),
    ];
    for is_failing in [false, true] {
        for (style, query, expected, failure) in styles {
            let run = ["run", &format!("{style}.yaml"), "--set", &mock.setting()];
            match is_failing {
                false => drop(noetl.cli(&run)),
                true => assert_has(&noetl.fails(1, &run), failure),
            }
            assert_eq!(rows(&noetl, &format!("SELECT {query}")), expected, "{style}");
        }
        assert_eq!(http_status(mock.port, "/fail"), Some(200));
    }
    assert_eq!(rows(&noetl, "SELECT sum(value::int) FROM stripe.metadata"), "31375");
}

#[test]
fn workers_share_a_rotating_token_through_a_crash_and_store_it_nowhere_in_the_clear() {
    let (mut noetl, mock) = with_mock();
    noetl.set("NOETL_LOG", "noetl=debug");
    for _ in 0..2 {
        let (server, calls) = (noetl.cluster(2), mock.calls());
        noetl.cli(&[
            "run",
            "salesforce.yaml",
            "--set",
            &mock.setting(),
            "--server",
            &server.address,
        ]);
        assert!(mock.calls() - calls > 250);
    }
    // The mock takes each refresh token once.
    let log = mock.process.log();
    assert!(log.matches("token HTTP/1.1\" 200").count() > 8 && !log.contains("\" 400"), "{log}");

    let mut search = Command::new("grep");
    search.args(["-rlE", "(access|refresh)-token-[0-9a-f]{64}"]).arg(noetl.dir());
    let found = search.output().unwrap();
    assert_eq!(found.status.code(), Some(1), "{}", String::from_utf8_lossy(&found.stdout));
}
