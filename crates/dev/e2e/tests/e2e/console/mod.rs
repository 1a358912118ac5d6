//! The console, in Chromium.

mod browser;
mod operating;
mod sql_box;

use noetl_testkit::{Noetl, wait_until};
use serde_json::Value;

use self::browser::{Browser, CONTROL, ENTER};
use crate::serving::Sql;

const SHOP: &str = "
- {step: orders, kind: table, schema: [{id: int}, {item: text}], primary_key: [id]}
- {step: clock, kind: source, poll: 1s, tool: {kind: file, path: clock.csv}}
- {step: ticks, kind: table, upstream: clock}
- step: per_item
  kind: mv
  upstream: orders
  query: SELECT item, count(*) AS sold, 100 / min(id) AS share FROM orders GROUP BY item
- {step: out, kind: sink, upstream: per_item, tool: {kind: blackhole}}
";

const MARKUP: &str = "<img src=x onerror=alert(1)>";

#[test]
fn the_console_follows_a_running_pipeline_to_its_rows_by_keyboard() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_API_TOKEN", "open-sesame");
    let server = noetl.serve();
    noetl.write("clock.csv", "n\n1\n");
    noetl.write("shop.yaml", SHOP);
    noetl.cli(&["run", "shop.yaml", "--follow", "--detach", "--server", &server.address]);

    let browser = Browser::open(&noetl, server.http_port, "pipelines");
    browser.wait_for("dialog[open]", "NOETL_API_TOKEN");
    browser.press(&format!("wrong{ENTER}"));
    browser.wait_for("dialog[open] .error:not([hidden])", "refused");
    browser.press(&format!("open-sesame{ENTER}"));
    browser.wait_for("#pipeline .title", "shoprunning");
    browser.wait_for("[data-step=out]", "0 rows out");

    browser.choose("[data-step=per_item]");
    browser.wait_for("#step", "0 rows");
    browser.wait_for("#step pre", "Aggregate");
    let mut sql = Sql::connect(&server.url().replace('@', ":open-sesame@"));
    let mut id = 0;
    wait_until("a rate on an edge", || {
        id += 1;
        sql.run(&format!("INSERT INTO shop.orders VALUES ({id}, '{MARKUP}')"));
        browser.text(".edge.flowing").contains("/s")
    });
    browser.wait_for("#step td", &format!("{MARKUP} {id} 100"));
    assert_eq!(browser.evaluate("document.querySelector('main img')", ""), Value::Null);

    browser.choose("a[href='#/sql']");
    wait_until("the SQL box", || browser.evaluate("document.activeElement.id", "") == "sql-text");
    browser.press(&format!("SELECT 9007199254740993; SELECT nope{CONTROL}{ENTER}"));
    browser.wait_for("#sql-results td", "9007199254740993");
    browser.wait_for("#sql-results .error", "nope");

    browser.choose("a[href='#/cluster']");
    browser.wait_for("#cluster [aria-label=Members]", "leader");
    browser.wait_for("#cluster [aria-label=Placement]", ": 256");
    browser.wait_for("#cluster [aria-label=Placement]", "median");
    browser.wait_for("#cluster [aria-label='Disk cache']", "of 2 GB");
    browser.wait_for("#cluster [aria-label='LSM levels']", "runs: ");

    let background = || browser.evaluate("getComputedStyle(document.body).backgroundColor", "");
    let before = background();
    browser.choose("#theme");
    assert_ne!(background(), before);

    // This row stops the pipeline, so its statement fails too.
    let failed = sqlx::raw_sql("INSERT INTO shop.orders VALUES (0, 'free')");
    assert!(sql.runtime.block_on(failed.execute(&mut sql.connection)).is_err());
    browser.choose("a[href='#/pipelines']");
    browser.wait_for(".step.failed", "per_item: ");
    browser.wait_for("#pipelines .error", "division by zero");
}
