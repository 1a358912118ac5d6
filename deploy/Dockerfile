# One image for every role. From the top of the checkout:
#   docker build -f deploy/Dockerfile -t localhost/noetl:dev .

ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
ARG MAMBA_IMAGE=docker.io/mambaorg/micromamba:2
ARG RUST_IMAGE=docker.io/library/rust:1.95-bookworm

FROM $MAMBA_IMAGE AS duckdb
RUN micromamba create -y -q -p /tmp/duckdb -c conda-forge libduckdb=1.5.1 \
    && micromamba create -y -q -p /tmp/binutils -c conda-forge binutils \
    && mkdir /tmp/lib && cp -L /tmp/duckdb/lib/libduckdb.so /tmp/lib \
    && ldd /tmp/duckdb/lib/libduckdb.so | grep -o '/tmp/duckdb/[^ ]*' | xargs cp -L -t /tmp/lib \
    && /tmp/binutils/bin/strip --strip-debug /tmp/lib/*

FROM $RUST_IMAGE AS build
# It fetches RocksDB, which would take longer to compile than all the rest.
COPY --from=duckdb /bin/micromamba /usr/local/bin/
WORKDIR /source
COPY . .
# A folder in the context that `ci/stage` has filled, to use instead of compiling.
ARG STAGED
RUN if [ -n "$STAGED" ]; then cp -r "$STAGED" /out; else ci/stage /out; fi
# A process has one C++ library, so it must be the one that DuckDB needs, which is the newer.
COPY --from=duckdb /tmp/lib /out/lib

FROM $BASE_IMAGE
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libssl3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /opt/noetl noetl \
    && install -d -o noetl -g noetl /opt/noetl/data
COPY --from=build /out/bin /usr/local/bin
COPY --from=build /out/lib /usr/local/lib
RUN ldconfig
ENV NOETL_DATA_DIR=/opt/noetl/data NOETL_DUCKDB_LIBRARY=/usr/local/lib/libduckdb.so
USER 10001:10001
WORKDIR /opt/noetl
EXPOSE 4566 5688 5690 8082
# It listens beyond loopback, so it needs NOETL_API_TOKEN.
CMD ["noetl", "serve", "--listen=0.0.0.0:5690", "--http-listen=0.0.0.0:8082", "--pg-listen=0.0.0.0:4566"]
