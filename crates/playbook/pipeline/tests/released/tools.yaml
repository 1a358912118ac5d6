# Every tool, with few options and with many. plan.json has what version 0.1.0 stored for it.
workload: {table: totals}
workflow:
  - {step: file, kind: source, schema: {id: int}, tool: {kind: file, path: a.csv}}
  - step: file_full
    kind: source
    on_error: continue
    poll: 10s
    append_only: true
    schema: {id: int, at: timestamptz}
    watermark: {column: at, delay: 1.5s}
    tool: {rows: x, kind: file, skip_lines: 1, path: "*.csv", delimiter: tab, null_values: [NA], encoding: latin1, format: csv}
  - {step: s3, kind: source, schema: {key: text}, tool: {kind: s3, bucket: b, auth: none}}
  - {step: gcs, kind: source, schema: {id: int}, tool: {kind: gcs, auth: none, bucket: b, prefix: p/, format: parquet}}
  - {step: query, kind: source, drain: true, tool: {kind: postgres, query: SELECT 1 AS id WHERE false}}
  - {step: capture, kind: source, tool: {kind: postgres, auth: postgres, cdc: true, table: orders}}
  - {step: http, kind: source, schema: {id: int}, tool: {kind: http, url: "http://127.0.0.1:1/"}}
  - {step: rows, kind: table, upstream: file, primary_key: id}
  - {step: queue, kind: table, upstream: query}
  - {step: orders, kind: table, upstream: capture, storage: s3, allow_empty: true}
  - {step: written, kind: table, schema: {a: text, at: timestamp}, append_only: true, watermark: {column: at}}
  - step: http_full
    kind: source
    for_each: queue
    concurrency: 3
    incremental: {column: n, initial: 0, lookback: 5}
    schema: {n: bigint}
    tool:
      kind: http
      paginate: {kind: cursor, next: n, param: c, start: a, while: more, max_pages: 9}
      rows: data
      rate: 10/s
      retry: {attempts: 2}
      timeout: 3s
      body: {z: null, a: [1.5, "{{ cursor }}"]}
      headers: {X-B: b, X-A: a}
      params: {id: "{{ row.id }}", none: null}
      method: post
      url: http://127.0.0.1:1/
      auth: none
  - {step: total, kind: mv, upstream: rows, query: SELECT count(*) AS n FROM rows}
  - {step: inline, kind: mv, upstream: rows, materialize: false, query: SELECT id FROM rows}
  - {step: to_nothing, kind: sink, upstream: inline, tool: {kind: blackhole}}
  - {step: to_file, kind: sink, upstream: rows, tool: {kind: file, path: o.csv}}
  - {step: to_log, kind: sink, upstream: rows, mode: append, tool: {kind: file, path: o, format: ndjson}}
  - {step: to_s3, kind: sink, upstream: rows, delivery: exactly_once, tool: {kind: s3, auth: none, bucket: b}}
  - {step: to_gcs, kind: sink, upstream: rows, mode: upsert, tool: {kind: gcs, auth: none, bucket: b, prefix: p, format: csv}}
  - {step: to_http, kind: sink, upstream: rows, primary_key: id, tool: {kind: http, url: "http://127.0.0.1:1/", batch_size: 5, timeout: 1s}}
  - {step: to_postgres, kind: sink, upstream: total, mode: upsert, tool: {kind: postgres, table: "{{ workload.table }}"}}
  - {step: popping, kind: sink, upstream: queue, tool: {kind: postgres, table: done, pop: "SELECT :id"}}
