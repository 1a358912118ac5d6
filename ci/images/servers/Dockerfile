# Stands in for each of the four servers' own images, with the users and paths that those have.
FROM localhost/noetl-test/micromamba
RUN useradd --system --uid 70 --user-group --home-dir /var/lib/postgresql postgres \
    && mkdir /etc/postgresql-common \
    && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.conf \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        -o Dpkg::Options::=--force-confold iptables nats-server postgresql \
    && ln -sf /usr/lib/postgresql/*/bin/* /usr/local/bin \
    && install -d -o postgres -g postgres /var/lib/postgresql/data \
    && apt-get clean
RUN micromamba create -y -q -r /tmp/mamba -p /tmp/stores -c conda-forge seaweedfs=4.18 minio-server \
    && cp /tmp/stores/bin/weed /tmp/stores/bin/minio /usr/local/bin \
    && rm -rf /tmp/mamba /tmp/stores
COPY docker-entrypoint.sh /usr/local/bin/
ENV PGDATA=/var/lib/postgresql/data
ENTRYPOINT ["docker-entrypoint.sh"]
