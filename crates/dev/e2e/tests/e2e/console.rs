//! The console, in Chromium, driven over WebDriver.

use std::{net::TcpStream, process::Command};

use noetl_testkit::{Noetl, Process, free_port, program, wait_until};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::serving::Sql;

/// WebDriver's names for keys.
const TAB: &str = "\u{e004}";
const ENTER: &str = "\u{e007}";
const CONTROL: &str = "\u{e009}";

struct Browser {
    runtime: Runtime,
    client: reqwest::Client,
    session: String,
    _driver: Process,
}

impl Browser {
    fn start(noetl: &Noetl) -> Self {
        let port = free_port();
        let mut command = Command::new(program("chromedriver"));
        command.arg(format!("--port={port}"));
        let mut driver = Process::start(command, &noetl.dir().join("chromedriver.log"));
        driver.wait_until("ChromeDriver", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        let profile = format!("--user-data-dir={}", noetl.dir().join("profile").display());
        let mut arguments = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-dev-shm-usage",
            "--no-first-run",
            "--no-proxy-server",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            // Over a pipe, the browser ends when the driver does.
            "--remote-debugging-pipe",
            "--window-size=1400,1000",
            &profile,
        ];
        // SAFETY: the call takes nothing and cannot fail.
        if unsafe { libc::geteuid() } == 0 {
            arguments.push("--no-sandbox");
        }
        let mut browser = Self {
            runtime: Runtime::new().unwrap(),
            client: reqwest::Client::builder().no_proxy().build().unwrap(),
            session: format!("http://127.0.0.1:{port}/session"),
            _driver: driver,
        };
        let options =
            json!({"goog:chromeOptions": {"binary": program("chromium"), "args": arguments}});
        let opened = browser.post("", json!({"capabilities": {"alwaysMatch": options}}));
        browser.session += &format!("/{}", opened["sessionId"].as_str().unwrap());
        browser
    }

    fn post(&self, path: &str, body: Value) -> Value {
        let request = self.client.post(format!("{}{path}", self.session)).json(&body);
        let answer = self.runtime.block_on(async { request.send().await?.json::<Value>().await });
        let value = answer.unwrap()["value"].take();
        assert!(value.get("error").is_none(), "{path} {body}: {value}");
        value
    }

    fn evaluate(&self, expression: &str, argument: &str) -> Value {
        self.post(
            "/execute/sync",
            json!({"script": format!("return {expression}"), "args": [argument]}),
        )
    }

    fn text(&self, selector: &str) -> String {
        let texts =
            "[...document.querySelectorAll(arguments[0])].map(e => e.textContent).join(' ')";
        self.evaluate(texts, selector).as_str().unwrap().to_owned()
    }

    fn wait_for(&self, selector: &str, text: &str) {
        wait_until(&format!("`{text}` in {selector}"), || self.text(selector).contains(text));
    }

    /// Presses keys one after another. Control stays down until the end.
    fn press(&self, keys: &str) {
        let stroke = |key: char| {
            let up = if CONTROL.contains(key) { "pause" } else { "keyUp" };
            [json!({"type": "keyDown", "value": key}), json!({"type": up, "value": key})]
        };
        let mut actions: Vec<_> = keys.chars().flat_map(stroke).collect();
        actions.push(json!({"type": "keyUp", "value": CONTROL}));
        self.post(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": actions}]}),
        );
    }

    /// Tabs to an element and presses Enter on it.
    fn choose(&self, selector: &str) {
        wait_until(&format!("the focus to reach {selector}"), || {
            self.press(TAB);
            self.evaluate("document.activeElement.matches(arguments[0])", selector) == true
        });
        self.press(ENTER);
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the page:\n{}", self.text("body"));
        }
        let close = self.client.delete(&self.session);
        let _ = self.runtime.block_on(async { close.send().await });
    }
}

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

    let browser = Browser::start(&noetl);
    browser.post("/url", json!({"url": format!("http://127.0.0.1:{}/", server.http_port)}));
    browser.wait_for("dialog[open]", "needs its token");
    browser.press(&format!("wrong{ENTER}"));
    browser.wait_for("dialog[open] .error:not([hidden])", "refused");
    browser.press(&format!("open-sesame{ENTER}"));
    browser.wait_for("#pipelines .title", "shoprunning");
    browser.wait_for("[data-step=out]", "no lag");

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
