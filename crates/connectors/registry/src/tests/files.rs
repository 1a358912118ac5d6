use std::os::unix::fs::symlink;

use super::*;

#[tokio::test]
async fn a_glob_is_read_in_order_and_resumes_only_on_unchanged_files() {
    let site = Site::new();
    site.put("in/b.ndjson", "{\"id\": 3}");
    site.put("in/a.csv", "id\n1\n2\n");
    site.put("in/.draft.csv", "id\n9\n");
    let reader = site.source("kind: file, path: 'in/*'");
    assert_eq!(reader.ids().await, "(1)(2)(3)");

    let resume = reader.pieces("id", None).await.unwrap().remove(0).1;
    site.put("in/c.csv", "id\n4\n");
    assert_eq!(reader.ids_after(Some(resume.clone())).await, "(3)(4)");
    site.put("in/a.csv", "id\n1\n");
    assert_has(&reader.ids_after(Some(resume)).await, "in/a.csv has changed");
}

#[tokio::test]
async fn a_missing_file_is_named() {
    let site = Site::new();
    assert_has(&site.source("kind: file, path: no.csv").ids().await, "no.csv: No such file");
    assert_has(&site.source("kind: file, path: '*.csv'").ids().await, "no file matches *.csv");
    assert_has(&site.source("kind: file, path: .").ids().await, "is a folder");
}

#[tokio::test]
async fn a_submitted_playbook_stays_inside_the_file_root() {
    let mut site = Site::new();
    site.put("root/in.csv", "id\n1\n");
    site.put("outside/secret.csv", "id\n2\n");
    let (root, outside) = (site.dir.path().join("root"), site.dir.path().join("outside"));
    symlink(&outside, root.join("door")).unwrap();
    symlink(outside.join("secret.csv"), root.join("link.csv")).unwrap();
    symlink(outside.join("new.csv"), root.join("dangling.csv")).unwrap();
    site.environment.any_file = false;
    site.environment.base_dir = "".into();
    assert_has(&site.source("kind: file, path: in.csv").ids().await, "set NOETL_FILE_ROOT");

    Arc::make_mut(&mut site.environment.settings).file_root = Some(root);
    assert_eq!(site.source("kind: file, path: 'i*.csv'").ids().await, "(1)");
    let absolute = outside.join("secret.csv").display().to_string();
    for path in
        ["../outside/secret.csv", &absolute, "door/secret.csv", "link.csv", "l*.csv", "*/*.csv"]
    {
        let refusal = site.source(&format!("kind: file, path: '{path}'")).ids().await;
        assert_has(&refusal, "is not inside NOETL_FILE_ROOT");
    }
    for path in ["door/new.csv", "dangling.csv", "new/../../new.csv"] {
        let sink = site.sink(&format!("kind: file, path: {path}"), Mode::Append, "a").await;
        assert_eq!(sink.err().map(|error| error.kind()), Some(ErrorKind::Denied), "{path}");
    }
}

#[tokio::test]
async fn an_upsert_sink_swaps_the_whole_file_or_nothing() {
    let site = Site::new();
    for name in ["o.csv", "o.csv.gz", "o.json", "o.ndjson", "o.parquet"] {
        let tool = format!("kind: file, path: out/{name}");
        let mut sink = site.sink(&tool, Mode::Upsert, "a").await.unwrap();
        replace(&mut sink, &[1, 2]).await;
        replace(&mut sink, &[2, 3]).await;
        write_and_abort(&mut sink, &[8]).await;
        let broken = [Ok(changes(&[9])), Err(noetl_core::Error::failed("cut off"))];
        deliver(&mut sink, 1, stream::iter(broken).boxed()).await.unwrap_err();
        assert_eq!(site.source(&tool).ids().await, "(2)(3)");
    }
    assert_eq!(fs::read_dir(site.dir.path().join("out")).unwrap().count(), 10, "with markers");
}

#[tokio::test]
async fn an_upsert_sink_replaces_only_what_is_empty_or_what_a_sink_wrote() {
    let (site, tool) = (Site::new(), "kind: file, path: o.csv");
    site.put("o.csv", "");
    let mut sink = site.sink(tool, Mode::Upsert, "a").await.unwrap();
    site.put("o.csv", "precious");
    let late = deliver(&mut sink, 1, rows(&[1])).await.unwrap_err();
    let early = site.sink(tool, Mode::Upsert, "a").await.err().unwrap();
    for error in [late, early] {
        assert_has(error.message(), "no record of writing it");
    }
    assert_eq!(site.get("o.csv"), "precious");

    site.put("o.csv", "");
    replace(&mut sink, &[1]).await;
    replace(&mut site.sink(tool, Mode::Upsert, "rebuilt").await.unwrap(), &[2]).await;
    assert_eq!(site.get("o.csv"), "id,name\n2,x\n");
}

#[tokio::test]
async fn the_extension_picks_the_delimiter() {
    let site = Site::new();
    let mut sink = site.sink("kind: file, path: o.psv", Mode::Upsert, "a").await.unwrap();
    let names = StringArray::from(vec![Some("a|b"), Some("\"c\",\n|"), None]);
    let ids = changes(&[1, 2, 3]).rows;
    let batch = RecordBatch::try_from_iter([
        ("id", ids.column(0).clone()),
        ("name", Arc::new(names) as ArrayRef),
    ]);
    let batch = SinkBatch::new(batch.unwrap(), vec![1; 3]);
    deliver(&mut sink, 1, stream::iter([Ok(batch)]).boxed()).await.unwrap();
    assert_eq!(site.get("o.psv"), "id|name\n1|\"a|b\"\n2|\"\"\"c\"\",\n|\"\n3|\n");
    assert_eq!(site.source("kind: file, path: o.psv").ids().await, "(1)(2)(3)");

    let mut sink = site.sink("kind: file, path: o.tsv", Mode::Append, "a").await.unwrap();
    for epoch in [1, 2] {
        deliver(&mut sink, epoch, rows(&[7])).await.unwrap();
    }
    assert_eq!(site.get("o.tsv"), "id\tname\t_op\t_epoch\n7\tx\tinsert\t1\n7\tx\tinsert\t2\n");
}

#[tokio::test]
async fn a_replaced_writer_cannot_swap_in_older_rows() {
    let (site, tool) = (Site::new(), "kind: file, path: o.csv");
    let mut old = site.sink(tool, Mode::Upsert, "a").await.unwrap();
    let written = old.write(&range(1), rows(&[1])).await.unwrap();
    replace(&mut site.sink(tool, Mode::Upsert, "a").await.unwrap(), &[2]).await;
    assert!(old.commit(&range(1), vec![written], None).await.is_err());
    assert_eq!(site.get("o.csv"), "id,name\n2,x\n");
}

#[tokio::test]
async fn an_append_sink_takes_each_batch_once_even_after_a_torn_write() {
    let site = Site::new();
    for (name, glob) in [
        ("o.csv", "o.csv"),
        ("o.csv.gz", "*.gz"),
        ("o.json", "o.json"),
        ("o.ndjson", "o.ndjson"),
        ("o.parquet", "o-*.parquet"),
    ] {
        let tool = format!("kind: file, path: {name}");
        for (epoch, ids) in [(1, &[1, 2][..]), (2, &[-1, 3]), (1, &[1, 2]), (2, &[-1, 3])] {
            if let Ok(file) = fs::File::options().write(true).open(site.dir.path().join(name))
                && epoch == 1
            {
                file.set_len(file.metadata().unwrap().len() - 5).unwrap();
            }
            let mut sink = site.sink(&tool, Mode::Append, "a").await.unwrap();
            deliver(&mut sink, epoch, rows(ids)).await.unwrap();
        }
        let mut rebuilt = site.sink(&tool, Mode::Append, "b").await.unwrap();
        deliver(&mut rebuilt, 3, rows(&[4])).await.unwrap();
        assert_eq!(
            site.source(&format!("kind: file, path: '{glob}'")).ids().await,
            "(1)(2)(1)(3)(4)"
        );
    }
    assert!(
        site.get("o.csv")
            .starts_with("id,name,_op,_epoch\n1,x,insert,1\n2,x,insert,1\n1,x,delete,2\n")
    );
}

#[tokio::test]
async fn a_file_with_no_op_column_refuses_a_retraction() {
    let site = Site::new();
    site.put("o.csv", "id,name\n7,old");
    let mut sink = site.sink("kind: file, path: o.csv", Mode::Append, "a").await.unwrap();
    deliver(&mut sink, 1, rows(&[1])).await.unwrap();
    let error = deliver(&mut sink, 2, rows(&[-1])).await.unwrap_err();
    assert_has(error.message(), "cannot take the retraction of (1, x)");
    assert_eq!(site.get("o.csv"), "id,name\n7,old\n1,x\n");
}

#[tokio::test]
async fn what_hadoop_leaves_beside_a_table_is_not_read_and_a_table_with_a_log_is_refused() {
    let site = Site::new();
    site.put("t/day=a/part-0.csv", "id\n1\n");
    for leftover in ["_SUCCESS", "_temporary/0/part-1.csv", "day=a/part-2.csv._COPYING_"] {
        site.put(&format!("t/{leftover}"), "id\n9\n");
    }
    let reader = site.source("kind: file, path: 't/**/*', format: csv");
    assert_eq!(reader.ids().await, "(1)");
    assert_eq!(reader.pieces("day", None).await.unwrap()[0].0, "(a)");
    site.put("t/_delta_log/0.json", "{}");
    assert_has(&reader.ids().await, "shows a Delta Lake table");
}

#[tokio::test]
async fn shares_are_void_once_any_file_of_their_read_has_changed() {
    let (site, variables) = (Site::new(), Variables::default());
    site.put("in/a.csv", "id\n1\n");
    site.put("in/b.csv", "id\n2\n");
    let source = site.source("kind: file, path: 'in/*'").source;
    let first = source.share_inputs(&variables, None).await.unwrap().next().await.unwrap();
    let context = first.unwrap().chunk.context;
    assert_eq!(source.check_shares(&variables, context.clone()).await, Ok(()));
    site.put("in/b.csv", "id\n20\n");
    assert_has(source.check_shares(&variables, context).await.unwrap_err().message(), "changed");
}
