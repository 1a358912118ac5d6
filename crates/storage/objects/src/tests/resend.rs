//! Requests that get no answer. The tests with a scripted service run on tokio's paused clock.

use std::{
    collections::VecDeque,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    thread,
    time::Duration,
};

use async_trait::async_trait;
use noetl_core::{Credential, Settings};
use object_store::{
    ObjectStoreExt,
    client::{HttpClient, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{gcs, resend::ResendingClient, s3};

const NEVER: u64 = 1_000_000;

/// Answers each request with the next status, after its number of seconds.
#[derive(Debug)]
struct Script(Mutex<VecDeque<(u64, u16)>>);

#[async_trait]
impl HttpService for Script {
    async fn call(&self, _: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (seconds, status) = self.0.lock().pop_front().unwrap_or((NEVER, 200));
        sleep(Duration::from_secs(seconds)).await;
        Ok(http::Response::builder().status(status).body(Vec::new().into()).unwrap())
    }
}

fn scripted(answers: &[(u64, u16)]) -> HttpClient {
    ResendingClient::around(HttpClient::new(Script(Mutex::new(answers.to_vec().into()))))
}

/// The seconds that a `PUT` takes, and its status.
async fn put(client: &HttpClient, bytes: usize) -> (u64, Result<u16, HttpErrorKind>) {
    let (request, started) = (http::Request::put("/a").body(vec![0; bytes].into()), Instant::now());
    let answer = client.execute(request.unwrap()).await;
    (started.elapsed().as_secs(), answer.map(|r| r.status().as_u16()).map_err(|error| error.kind()))
}

#[tokio::test(start_paused = true)]
async fn a_request_with_no_answer_is_sent_again_and_given_up_in_the_end() {
    assert_eq!(put(&scripted(&[(NEVER, 200), (0, 200)]), 10).await, (3, Ok(200)));
    assert_eq!(put(&scripted(&[(NEVER, 200), (NEVER, 200), (0, 200)]), 10).await, (9, Ok(200)));
    assert_eq!(put(&scripted(&[]), 10).await, (120, Err(HttpErrorKind::Timeout)));
    assert_eq!(put(&scripted(&[(0, 503)]), 10).await, (0, Ok(503)));
}

#[tokio::test(start_paused = true)]
async fn a_conflict_with_the_first_request_is_not_taken_for_its_answer() {
    assert_eq!(put(&scripted(&[(5, 200), (0, 409)]), 10).await, (5, Ok(200)));
}

#[tokio::test(start_paused = true)]
async fn a_large_upload_on_a_slow_link_ends_and_the_next_is_sent_once() {
    let mut answers = vec![(200, 200), (NEVER, 200), (NEVER, 200), (NEVER, 200), (NEVER, 200)];
    // A second copy of the next upload would be answered first.
    answers.extend([(200, 200), (0, 400)]);
    let client = scripted(&answers);
    for _ in 0..2 {
        assert_eq!(put(&client, 16 << 20).await, (200, Ok(200)));
    }
}

/// A server that gives each connection the next of these texts, and then keeps it open in silence.
fn serve(answers: Vec<String>) -> (Credential, thread::JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let fields = format!(
        r#"{{"access_key_id": "k", "secret_access_key": "s", "access_token": "t",
            "endpoint": "http://{}"}}"#,
        listener.local_addr().unwrap()
    );
    let server = thread::spawn(move || {
        let answer = |answer: String| {
            let (mut socket, _) = listener.accept().unwrap();
            let lines = BufReader::new(&socket).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            socket.write_all(answer.as_bytes()).unwrap();
            (socket, head.join("\n"))
        };
        let served: Vec<_> = answers.into_iter().map(answer).collect();
        served.into_iter().map(|(_, head)| head).collect()
    });
    (Credential::parse("bucket", &fields).unwrap(), server)
}

#[tokio::test]
async fn s3_and_gcs_repeat_a_lost_put_and_resume_a_stalled_get() {
    let answer = |status: &str, rest: &str| {
        let date = "last-modified: Thu, 01 Jan 2026 00:00:00 GMT";
        format!("HTTP/1.1 {status}\r\netag: \"e\"\r\nconnection: close\r\n{date}\r\n{rest}")
    };
    let tests = [s3, gcs].map(|open| async move {
        let (credential, server) = serve(vec![
            String::new(),
            answer("200 OK", "content-length: 0\r\n\r\n"),
            answer("200 OK", "content-length: 6\r\n\r\nabc"),
            answer("206 Partial", "content-range: bytes 3-5/6\r\ncontent-length: 3\r\n\r\ndef"),
        ]);
        let store = open(&Settings::for_dir("unused"), "bucket", Some(&credential)).unwrap().store;
        store.put(&"a".into(), "".into()).await.unwrap();
        assert_eq!(store.get(&"a".into()).await.unwrap().bytes().await.unwrap(), "abcdef");
        let heads = server.join().unwrap();
        assert!(heads[1].starts_with("PUT") && heads[3].contains("bytes=3-5"), "{heads:?}");
    });
    futures::future::join_all(tests).await;
}
