apiVersion: noetl.io/v2
kind: Playbook
metadata: {name: readings}
workflow:
  - step: rows
    kind: source
    tool: {kind: file, path: readings.csv}
  - step: by_sensor
    kind: mv
    upstream: rows
    query: SELECT sensor, max(celsius) AS warmest FROM rows GROUP BY sensor
