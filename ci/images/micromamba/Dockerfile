FROM localhost/noetl-test/debian
COPY micromamba /bin/micromamba
ENV MAMBA_SSL_VERIFY=/etc/ssl/certs/ca-certificates.crt
