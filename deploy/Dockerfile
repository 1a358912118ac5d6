# One image for every role. From the top of the checkout:
#   docker build -f deploy/Dockerfile -t localhost/noetl:dev .

FROM docker.io/library/rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends clang libclang-dev
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked -p noetl -p noetl-meta -p noetl-worker -p noetl-compactor \
    && install -D --strip -t /out target/release/noetl target/release/noetl-meta \
        target/release/noetl-worker target/release/noetl-compactor

# The library finds the ones that it needs in its own folder.
FROM docker.io/mambaorg/micromamba:2 AS duckdb
RUN micromamba create -y -p /tmp/duckdb -c conda-forge libduckdb \
    && mkdir /tmp/lib && cp -a /tmp/duckdb/lib/*.so* /tmp/lib

FROM docker.io/library/debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libssl3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /opt/noetl noetl \
    && install -d -o noetl -g noetl /opt/noetl/data
COPY --from=duckdb /tmp/lib /opt/noetl/duckdb
COPY --from=build /out /usr/local/bin
ENV NOETL_DATA_DIR=/opt/noetl/data NOETL_DUCKDB_LIBRARY=/opt/noetl/duckdb/libduckdb.so
USER 10001:10001
WORKDIR /opt/noetl
EXPOSE 4566 5688 5690 8082
# It listens beyond loopback, so it needs NOETL_API_TOKEN.
CMD ["noetl", "serve", "--listen=0.0.0.0:5690", "--http-listen=0.0.0.0:8082", "--pg-listen=0.0.0.0:4566"]
