apiVersion: noetl.io/v2
kind: Playbook
metadata: {name: flights}
workload:
  flights: flights.csv
  output: out/carrier_delays.csv
workflow:
  - step: departures
    kind: source
    tool:
      kind: file
      path: "{{ workload.flights }}"
      null_values: [NA]

  - step: flights
    kind: table
    upstream: departures
    primary_key: [year, month, day, carrier, flight, origin]

  - step: carrier_delays
    kind: mv
    upstream: flights
    query: |
      SELECT carrier,
             count(*) AS flights,
             count(*) FILTER (WHERE dep_time IS NULL) AS cancelled,
             count(*) FILTER (WHERE arr_delay > 15) AS late,
             round(avg(arr_delay), 1) AS mean_delay,
             max(arr_delay) AS worst_delay
      FROM flights
      GROUP BY carrier

  - step: report
    kind: sink
    upstream: carrier_delays
    tool:
      kind: file
      path: "{{ workload.output }}"
