#!/bin/sh
# Accept new or repaired nodes: cordon them, put their GPUs under load, and uncordon them only if all are sound.
# GPUVALIDATE_BASELINE names an earlier fleet's report to compare them with. GPUVALIDATE_LOAD_TEST sets the duration.
set -eu
usage() {
    echo "usage: $0 GPUS-PER-NODE NODE,NODE.. [options for gpuvalidate cluster]" >&2
    exit 2
}
[ $# -ge 2 ] || usage
gpus=$1 nodes=$2
shift 2
case $gpus in "" | *[!0-9]*) usage ;; esac
names=$(echo "$nodes" | tr , ' ')

# What follows "--" is for the run on each node.
case " $* " in
*" -- "*) ;;
*) set -- "$@" -- ;;
esac

kubectl cordon $names
reports=$(mktemp -d accept-XXXXXX)
# With --require-workload, a GPU that a pod still holds does not pass.
if ! gpuvalidate cluster --nodes="$nodes" --load-test="${GPUVALIDATE_LOAD_TEST:-30s}" --strict \
    --json="$reports/fleet.json" --html="$reports/fleet.html" "$@" --require-workload --expect-gpus="$gpus"; then
    echo "The nodes stay cordoned. The reports are in $reports" >&2
    exit 1
fi
kubectl uncordon $names
echo "The nodes are accepted. The reports are in $reports" >&2
