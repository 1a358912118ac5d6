//! The pages that show pipelines: each must show what is so now, or say that it cannot.

use std::{fs, net::TcpListener, process::Command};

use libc::{SIGCONT, SIGSTOP};
use noetl_testkit::{Noetl, Postgres, Server, binary, output, wait_until};
use serde_json::json;

use super::browser::Browser;
use crate::assert_has;

const SHOP: &str = "
- {step: file, kind: source, tool: {kind: file, path: orders.csv}}
- step: orders
  kind: table
  upstream: file
  on_error: continue
  schema: [{id: int}, {item: text}, {amount: int}]
  primary_key: [id]
- {step: total, kind: mv, upstream: orders, query: SELECT sum(amount * 2) AS doubled FROM orders}
- {step: report, kind: sink, upstream: total, tool: {kind: file, path: out/report.csv}}
";

/// The badges whose text has less contrast with what is behind it than WCAG's 4.5.
const FAINT_BADGES: &str = "(() => {
    const paint = document.createElement('canvas').getContext('2d', {willReadFrequently: true});
    const luminance = (colours) => {
        for (const colour of colours) { paint.fillStyle = colour; paint.fillRect(0, 0, 1, 1); }
        const linear = (value) => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
        const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map((value) => linear(value / 255));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const words = 'running completed paused failed retrying cancelled idle source table view sink'.split(' ');
    return [document.body, document.querySelector('.card')].flatMap((ground) => words.filter((word) => {
        const badge = ground.appendChild(Object.assign(document.createElement('span'), {className: `badge ${word}`}));
        const [own, under] = [badge, ground].map((element) => getComputedStyle(element));
        const [a, b] = [luminance([under.backgroundColor, own.backgroundColor]), luminance([own.color])];
        badge.remove();
        return Math.max(a, b) / Math.min(a, b) < 4.5;
    }));
})()";

fn serve(mut noetl: Noetl) -> (Noetl, Server) {
    let server = noetl.serve();
    noetl.set("NOETL_SERVER", &server.address);
    (noetl, server)
}

#[test]
fn a_step_shows_its_latest_rows_query_and_failure() {
    let (noetl, mut server) = serve(Noetl::new());
    let browser = Browser::open(&noetl, server.http_port, "pipelines");
    browser.wait_for("#pipelines pre", "noetl run");
    let mut shell = Command::new("/bin/sh");
    shell.args(["-ec", &browser.text("#pipelines pre")]).current_dir(noetl.dir()).env_clear();
    shell.env("PATH", binary("noetl").parent().unwrap());
    output(shell);
    browser.wait_for("#pipeline h1", "hello");

    noetl.write("shop.yaml", SHOP);
    browser.go_to("pipelines/shop/total");
    // Each run passes on as many rows as the last.
    for amount in [5, 6, 7] {
        noetl.write("orders.csv", format!("id,item,amount\n1,pen,{amount}\n"));
        noetl.cli(&["run", "shop.yaml"]);
        browser.wait_for("#step td", &(2 * amount).to_string());
    }
    let plan = browser.text("#step pre");
    assert!(plan.contains("from orders") && !plan.contains('$'), "{plan}");
    browser.go_to("pipelines/shop/report");
    browser.wait_for("#step", "Writes to file out/report.csv");
    assert_has(&browser.text("#step pre"), "Write all rows to the target: file out/report.csv");
    assert_has(&noetl.cli(&["explain", "shop.yaml"]), "target: file out/report.csv");

    browser.go_to("pipelines/public/v");
    for value in ["first", "second"] {
        noetl.sql(&format!("DROP MATERIALIZED VIEW IF EXISTS v; CREATE MATERIALIZED VIEW v AS SELECT '{value}' AS word FROM shop.orders"));
        browser.wait_for("#step td", value);
        browser.wait_for("#step pre", value);
    }
    browser.go_to("lineage");
    browser.wait_for("#lineage", "public.v");
    let left = |step| {
        browser.evaluate("document.querySelector(`#lineage [data-step='${arguments[0]}']`).getBoundingClientRect().x", step).as_f64()
    };
    assert!(left("shop.orders") < left("public.v"));

    browser.go_to("pipelines/shop");
    fs::remove_file(noetl.dir().join("orders.csv")).unwrap();
    noetl.try_cli(&["run", "shop.yaml"]);
    browser.wait_for("#pipeline .title", "shopfailed");
    browser.wait_for("#pipeline .step.failed", "orders.csv");

    let bad: String = (0..15_000).map(|id| format!("{id},pen,many\n")).collect();
    noetl.write("orders.csv", format!("id,item,amount\n{bad}-1,pen,1\n"));
    noetl.cli(&["run", "shop.yaml"]);
    browser.wait_for("#pipeline .graph", "15,000 set aside");
    noetl.write("orders.csv", "id,item,amount\n1,pen,1\n");
    noetl.cli(&["run", "shop.yaml"]);
    wait_until("the count to go", || !browser.text("#pipeline .graph").contains("set aside"));
    assert_has(&browser.text("#pipeline .title"), "completed");

    server.processes[0].signal(SIGSTOP);
    browser.wait_for("#connection", "Not updating: the server does not answer");
    assert_eq!(browser.evaluate("document.body.className", ""), "stale");
    server.processes[0].signal(SIGCONT);
    browser.wait_for("#connection", "Live");

    for theme in ["light", "dark"] {
        browser.evaluate("document.documentElement.dataset.theme = arguments[0]", theme);
        assert_eq!(browser.evaluate(FAINT_BADGES, ""), json!([]), "{theme}");
    }
}

#[test]
fn long_names_stay_whole_and_inside_their_boxes() {
    let (noetl, server) = serve(Noetl::new());
    let names = ["a", "b"].map(|middle| format!("{0}{middle}{0}", "www_mmm_".repeat(3)));
    let steps = names
        .each_ref()
        .map(|name| format!("- {{step: {name}, kind: table, schema: [{{id: int}}]}}\n"));
    let file = format!("{}.yaml", names[0]);
    noetl.write(&file, steps.concat());
    noetl.cli(&["run", &file]);
    let browser = Browser::open(&noetl, server.http_port, &format!("pipelines/{0}/{0}", names[0]));
    browser.wait_for("#step", "0 rows");
    assert_eq!(browser.text("#pipeline .step .name"), names.join(" "));
    let fits = "[...document.querySelectorAll('.step')].every((step) => \
        step.querySelector('.name').getBoundingClientRect().right < step.querySelector('rect').getBoundingClientRect().right) \
        && [...document.querySelectorAll('html, .card, #pipelines > nav a')].every((e) => e.scrollWidth <= e.clientWidth)";
    assert_eq!(browser.evaluate(fits, ""), true);
}

#[test]
fn an_operator_finds_a_failing_sink_and_pauses_refreshes_and_retries() {
    let postgres = Postgres::start();
    postgres.psql("CREATE TABLE copy (id int PRIMARY KEY, item text, amount int CONSTRAINT small CHECK (amount < 100))");
    let mut noetl = Noetl::new();
    noetl.set("NOETL_CREDENTIAL_POSTGRES", postgres.url());
    let (noetl, server) = serve(noetl);
    let sink = "- {step: copy, kind: sink, upstream: orders, on_error: continue, tool: {kind: postgres, table: copy}}\n";
    let following = SHOP.replace("kind: source,", "kind: source, poll: 1s,") + sink;
    noetl.write("shop.yaml", &following);
    noetl.write("orders.csv", "id,item,amount\n1,pen,5\n2,desk,500\n");
    noetl.cli(&["run", "shop.yaml", "--follow", "--detach"]);
    noetl.write(
        "nightly.yaml",
        "schedule: {cron: '0 3 * * *'}\nworkflow: [{step: t, kind: table, schema: [{id: int}]}]",
    );
    noetl.cli(&["run", "nightly.yaml", "--detach"]);

    let browser = Browser::open(&noetl, server.http_port, "pipelines/shop/copy");
    browser.wait_for("#set-aside", "1 row set aside");
    browser.wait_for("#set-aside td", "desk");
    browser.wait_for("#pipeline .charts", "median");
    browser.wait_for("[data-step=report]", "no lag");
    postgres.psql("ALTER TABLE copy DROP CONSTRAINT small");
    browser.click("#set-aside button", 1);
    wait_until("the retry", || postgres.psql("SELECT count(*) FROM copy") == "2");
    wait_until("the list to go", || browser.text("#set-aside").is_empty());

    browser.click("#pipeline button", 1);
    browser.wait_for("#pipeline .title", "shoppausedResume");
    browser.click("#pipeline button", 1);
    browser.wait_for("#pipeline .title", "shoprunningPause");

    browser.go_to("pipelines/shop/orders");
    browser.wait_for("#step .title", "Refresh");
    browser.click("#step .title button", 1);
    browser.post("/alert/accept", json!({}));
    browser.wait_for("#outcome", "shop.orders is being read again");
    browser.wait_for("[aria-label=Executions]", "cancelled");

    // An edit that waits for an API which never answers, and then one that fails.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let added = format!(
        "- {{step: api, kind: source, schema: [{{id: int}}], tool: {{kind: http, url: '{url}'}}}}
- {{step: extra, kind: table, upstream: api}}"
    );
    noetl.write("shop.yaml", following.replace("amount * 2", "amount * 3") + &added);
    let edit = noetl.start("noetl", &["run", "shop.yaml", "--follow", "--detach"]);
    browser.wait_for("#filling", "total: 2 rows read of about");
    drop(edit);
    noetl.cli(&["cancel", &noetl.status("execution")[0]["id"].to_string()]);
    noetl.write("shop.yaml", following.replace("amount * 2", "amount / 0"));
    noetl.fails(1, &["run", "shop.yaml", "--follow", "--detach"]);
    browser.wait_for("#pipeline .error", "the version before it runs on");
    assert_has(&browser.text("#pipeline .title"), "running");

    postgres.stop();
    noetl.replace("orders.csv", "id,item,amount\n1,pen,6\n");
    browser.go_to("health");
    browser
        .wait_for("[aria-label='Sources and sinks'] tr:first-child td", "shop.copy sink retrying");
    assert_has(
        &browser.text("[aria-label='Sources and sinks'] tr:first-child td:last-child"),
        "refused",
    );
    browser.wait_for("[aria-label='Costliest steps']", "shop.orders");
    browser.wait_for("[aria-label=Schedules]", "0 3 * * *");
}
