#!/bin/bash
# Run a command as two ranks on two "hosts": network namespaces, joined by a virtual cable.
#
#     sudo -E env "PATH=$PATH" benchmarks/two_hosts.sh python examples/data_parallel.py
#
# The ranks talk TCP, as on a cluster. RATE=1gbit throttles the cable. All of it happens inside a
# private namespace, which vanishes at the end and has no way out. It needs Linux and MPICH.
set -euo pipefail

if [[ ${1:-} == -x ]]; then # mpiexec calls this file in the place of ssh: -x HOST COMMAND...
    host=$2
    shift 2
    exec ip netns exec "$host" unshare --uts sh -c "hostname host-${host##*.}; $*"
fi
if [[ -z ${TWO_HOSTS_INSIDE:-} ]]; then
    TWO_HOSTS_INSIDE=1 exec unshare --net --mount "$0" "$@"
fi

mount -t tmpfs none /run
hosts=(10.77.0.1 10.77.0.2)
for host in "${hosts[@]}"; do ip netns add "$host"; done
ip link add cable netns "${hosts[0]}" type veth peer name cable netns "${hosts[1]}"
for host in "${hosts[@]}"; do
    ip -n "$host" address add "$host/24" dev cable
    ip -n "$host" link set lo up
    ip -n "$host" link set cable up
    [[ -z ${RATE:-} ]] || tc -n "$host" qdisc add dev cable root tbf rate "$RATE" burst 1mb latency 50ms
done

export FI_PROVIDER=tcp UCX_TLS=tcp,self # or the transport finds that the hosts share memory
ip netns exec "${hosts[0]}" mpiexec -launcher ssh -launcher-exec "$(realpath "$0")" \
    -iface cable -hosts "${hosts[0]},${hosts[1]}" -n 2 "$@"
sent=$(ip netns exec "${hosts[1]}" cat /sys/class/net/cable/statistics/tx_bytes)
echo "the second host sent $((sent / 1000)) kB over the cable"
