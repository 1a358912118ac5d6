//! Chromium, driven over WebDriver.

use std::{net::TcpStream, process::Command};

use noetl_testkit::{Noetl, Process, free_port, program, wait_until};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

/// WebDriver's names for keys.
const TAB: &str = "\u{e004}";
pub(super) const ENTER: &str = "\u{e007}";
pub(super) const CONTROL: &str = "\u{e009}";

pub(super) struct Browser {
    runtime: Runtime,
    client: reqwest::Client,
    session: String,
    _driver: Process,
}

impl Browser {
    /// On a page of the console that listens at this port.
    pub(super) fn open(noetl: &Noetl, port: u16, page: &str) -> Self {
        let browser = Self::start(noetl);
        browser.post("/url", json!({"url": format!("http://127.0.0.1:{port}/#/{page}")}));
        browser
    }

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

    pub(super) fn post(&self, path: &str, body: Value) -> Value {
        let request = self.client.post(format!("{}{path}", self.session)).json(&body);
        let answer = self.runtime.block_on(async { request.send().await?.json::<Value>().await });
        let value = answer.unwrap()["value"].take();
        assert!(value.get("error").is_none(), "{path} {body}: {value}");
        value
    }

    pub(super) fn evaluate(&self, expression: &str, argument: &str) -> Value {
        self.post(
            "/execute/sync",
            json!({"script": format!("return {expression}"), "args": [argument]}),
        )
    }

    pub(super) fn text(&self, selector: &str) -> String {
        let texts =
            "[...document.querySelectorAll(arguments[0])].map(e => e.textContent).join(' ')";
        self.evaluate(texts, selector).as_str().unwrap().to_owned()
    }

    pub(super) fn wait_for(&self, selector: &str, text: &str) {
        wait_until(&format!("`{text}` in {selector}"), || self.text(selector).contains(text));
    }

    /// Presses keys one after another. Control stays down until the end.
    pub(super) fn press(&self, keys: &str) {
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

    pub(super) fn go_to(&self, page: &str) {
        self.evaluate("location.hash = arguments[0]", &format!("#/{page}"));
    }

    /// With the mouse, once there is such an element.
    pub(super) fn click(&self, selector: &str, times: usize) {
        let mut element = Value::Null;
        wait_until(selector, || {
            element = self.evaluate("document.querySelector(arguments[0])", selector);
            !element.is_null()
        });
        self.evaluate(
            "document.querySelector(arguments[0]).scrollIntoView({block: 'center'})",
            selector,
        );
        let mut actions = vec![json!({"type": "pointerMove", "origin": element, "x": 0, "y": 0})];
        for _ in 0..times {
            actions.extend(
                ["pointerDown", "pointerUp"].map(|step| json!({"type": step, "button": 0})),
            );
            actions.push(json!({"type": "pause", "duration": 200}));
        }
        self.post(
            "/actions",
            json!({"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]}),
        );
    }

    pub(super) fn type_sql(&self, text: &str) {
        let fill = "{const box = document.getElementById('sql-text'); box.value = arguments[0]; \
            box.dispatchEvent(new Event('input')); box.focus()}";
        self.evaluate(&format!("(() => {fill})()"), text);
    }

    /// Returns all that the page shows of the outcome.
    pub(super) fn run_sql(&self, text: &str) -> String {
        self.type_sql(text);
        self.press(&format!("{CONTROL}{ENTER}"));
        wait_until(text, || !self.text("#sql-results").contains("Running…"));
        self.text("#sql-results")
    }

    /// Tabs to an element and presses Enter on it.
    pub(super) fn choose(&self, selector: &str) {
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
