#!/usr/bin/env bash
# Runs its arguments. PostgreSQL first gets a database, if it has none.
set -euo pipefail

if [ "$1" = postgres ]; then
    [ "$(id -u)" != 0 ] || exec setpriv --reuid postgres --regid postgres --clear-groups "$0" "$@"
    if [ ! -e "$PGDATA/PG_VERSION" ]; then
        initdb --username postgres --pwfile <(echo "$POSTGRES_PASSWORD") --encoding UTF8 --no-sync
        echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
        echo "listen_addresses = '*'" >>"$PGDATA/postgresql.conf"
    fi
    chmod 700 "$PGDATA"
fi
exec "$@"
