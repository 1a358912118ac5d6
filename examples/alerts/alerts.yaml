# Reports each user who fails to log in three times within a minute.
metadata: {name: alerts}
freshness: 100ms

workflow:
  - step: logins
    kind: source
    tool: {kind: webhook, auth: logins, dedup: id}
    schema: {id: bigint, user_name: text, ok: boolean, at: timestamptz}
    watermark: {column: at, delay: 10s}
    on_error: continue   # a login that comes too late is set aside

  - step: suspects
    kind: mv
    upstream: logins
    emit: final
    query: |
      SELECT user_name, window_end, count(*) AS failures
      FROM TUMBLE(logins, at, INTERVAL '1 minute')
      WHERE NOT ok
      GROUP BY user_name, window_end
      HAVING count(*) >= 3

  - step: report
    kind: sink
    upstream: suspects
    mode: append
    tool: {kind: file, path: alerts.ndjson}
