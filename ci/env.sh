# shellcheck shell=bash
# The build environment, shared by every script so that Cargo never sees two configurations.

export NOETL_DEV_HOME="${NOETL_DEV_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/noetl}"
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$NOETL_DEV_HOME/target}"
export PATH="$PATH:$HOME/.cargo/bin:$NOETL_DEV_HOME/tools/bin:$NOETL_DEV_HOME/venv/bin:/usr/sbin"
export NODE_PATH="$NOETL_DEV_HOME/node/usr/share/nodejs"

if [ -e "$NOETL_DEV_HOME/rocksdb/include/rocksdb/c.h" ]; then
    export ROCKSDB_LIB_DIR="$NOETL_DEV_HOME/rocksdb/lib"
    # The first path is where a release archive keeps its libraries.
    export RUSTFLAGS="-Clink-arg=-Wl,-rpath,\$ORIGIN/../lib -Clink-arg=-Wl,-rpath,$ROCKSDB_LIB_DIR"
fi
if [ -e "$NOETL_DEV_HOME/tools/lib/libduckdb.so" ]; then
    export NOETL_DUCKDB_LIBRARY="${NOETL_DUCKDB_LIBRARY:-$NOETL_DEV_HOME/tools/lib/libduckdb.so}"
fi
