#!/usr/bin/env bash
# clock: views of `now()` that were last run by a clock far in the future. It needs libfaketime.
# shellcheck source-path=SCRIPTDIR source=common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"
enter clock

noetl sql "CREATE TABLE visits (id int PRIMARY KEY, seen timestamptz);
    CREATE MATERIALIZED VIEW recent AS SELECT id FROM visits WHERE seen > now() - INTERVAL '1 hour';
    CREATE MATERIALIZED VIEW due AS SELECT id FROM visits WHERE seen <= now();
    INSERT INTO visits VALUES (1, '2001-01-01'), (2, '2190-01-01'); FLUSH"
faketime --exclude-monotonic 2200-01-01 noetl sql 'FLUSH; FLUSH'
holds 'SELECT count(*) = 2 FROM due'
archive clock
