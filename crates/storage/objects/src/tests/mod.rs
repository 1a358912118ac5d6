mod resend;

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    thread,
};

use futures::TryStreamExt;
use noetl_core::{Credential, ErrorKind};

use super::*;

async fn text(store: &dyn ObjectStore, path: &Path) -> String {
    String::from_utf8(store.get(path).await.unwrap().bytes().await.unwrap().into()).unwrap()
}

#[tokio::test]
async fn create_keeps_the_first_write_and_overwrite_the_last() {
    let dir = tempfile::tempdir().unwrap();
    let store = Directory::open(&dir.path().join("new/objects")).unwrap();
    let path = Path::from("a/b/c");
    store.put_opts(&path, "first".into(), PutMode::Create.into()).await.unwrap();
    let again = store.put_opts(&path, "second".into(), PutMode::Create.into()).await;
    assert!(matches!(again, Err(object_store::Error::AlreadyExists { .. })));
    assert_eq!(text(&store, &path).await, "first");
    store.put(&path, "third".into()).await.unwrap();
    store.copy(&path, &"d".into()).await.unwrap();
    assert_eq!(text(&store, &"d".into()).await, "third");
    assert_eq!(fs::read_dir(dir.path().join("new/objects")).unwrap().count(), 2, "no draft stays");
}

#[tokio::test]
async fn an_upload_shows_only_when_complete_and_keeps_its_parts_in_order() {
    let dir = tempfile::tempdir().unwrap();
    let store = Directory::open(dir.path()).unwrap();
    let path = Path::from("big");
    let mut upload = store.put_multipart(&path).await.unwrap();
    let (first, second) = (upload.put_part("one ".into()), upload.put_part("two".into()));
    second.await.unwrap();
    first.await.unwrap();
    assert_eq!(store.list(None).try_collect::<Vec<_>>().await.unwrap(), []);
    upload.complete().await.unwrap();
    assert_eq!(text(&store, &path).await, "one two");
}

#[tokio::test]
async fn a_store_belongs_to_the_first_cluster_that_claims_it() {
    let dir = tempfile::tempdir().unwrap();
    let store = cloud(&Settings::for_dir(dir.path())).unwrap();
    claim(&*store, "one").await.unwrap();
    claim(&*store, "one").await.unwrap();
    let refused = claim(&*store, "two").await.unwrap_err();
    assert!(refused.message().contains("belongs to cluster one"), "{refused}");

    store.put(&CLAIM_PATH.into(), "noetl-cluster v2 one".into()).await.unwrap();
    assert_eq!(claim(&*store, "one").await.unwrap_err().kind(), ErrorKind::Corrupt);
    assert_eq!(text(&*store, &CLAIM_PATH.into()).await, "noetl-cluster v2 one");
}

#[tokio::test]
async fn a_credentials_endpoint_and_the_buckets_prefix_shape_the_request() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let server = thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        let lines = BufReader::new(&socket).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        socket.write_all(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n").unwrap();
        head.join("\n")
    });
    let fields = format!(
        r#"{{"access_key_id": "KEY", "secret_access_key": "s", "endpoint": "{endpoint}"}}"#
    );
    let credential = Credential::parse("s3", &fields).unwrap();
    let store =
        s3(&Settings::for_dir("unused"), "bucket/in/here", Some(&credential)).unwrap().store;
    assert!(store.get(&"object".into()).await.is_err());
    let head = server.join().unwrap();
    assert!(head.starts_with("GET /bucket/in/here/object ") && head.contains("=KEY/"), "{head}");
}

#[test]
fn bad_buckets_and_credentials_are_refused_without_quoting_secrets() {
    let settings = Settings::for_dir("unused");
    for bucket in ["", "s3://b", "a?b", "..", "b/../c"] {
        assert_eq!(
            s3(&settings, bucket, None).err().unwrap().kind(),
            ErrorKind::Invalid,
            "{bucket}"
        );
    }
    let credential = Credential::parse("c", r#"{"private_key": "hunter2"}"#).unwrap();
    for refused in [s3, gcs].map(|open| open(&settings, "b", Some(&credential)).err().unwrap()) {
        assert!(refused.message().contains("credential") && !refused.message().contains("hunter2"));
    }
}

#[test]
fn only_a_bucket_with_no_credential_is_at_the_clusters_endpoint() {
    let own = Some("http://cluster.test".to_owned());
    let endpoint =
        |text| crate::bucket::endpoint(Some(&Credential::parse("c", text).unwrap()), &own);
    assert_eq!(crate::bucket::endpoint(None, &own), own);
    assert_eq!(endpoint(r#"{"access_key_id": "a", "secret_access_key": "b"}"#), None);
    assert_eq!(endpoint(r#"{"endpoint": "http://other.test"}"#).unwrap(), "http://other.test");
}
