# Debian and this machine's Rust, and nothing else.
FROM localhost/noetl-test/debian
COPY toolchain /usr/local
ENV MAMBA_SSL_VERIFY=/etc/ssl/certs/ca-certificates.crt
