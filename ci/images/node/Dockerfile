# A whole Kubernetes cluster, for one container. `boot` starts it.
FROM localhost/noetl-test/micromamba
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        conntrack containerd containernetworking-plugins iproute2 iptables openssl runc \
    && apt-get clean
RUN micromamba create -y -q -r /tmp/mamba -p /opt/kubernetes -c conda-forge \
        kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 kubernetes-helm etcd coredns \
    && rm -rf /tmp/mamba
ENV PATH=/opt/kubernetes/bin:$PATH KUBECONFIG=/etc/node/kubeconfig
COPY . /etc/node/
# Overlay mounts need a real file system under them.
VOLUME /var/lib /var/log
ENTRYPOINT ["/etc/node/boot"]
