#!/bin/sh
# Accept new or repaired nodes: cordon them, put their GPUs under load, and uncordon them only if all are sound.
# If gpuvalidate has closed a node, the same run must prove it healed, which lifts its taints and conditions.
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
if ! command -v gpuvalidate >/dev/null; then
    echo "gpuvalidate is not on PATH" >&2
    exit 2
fi
names=$(echo "$nodes" | tr , ' ')
case " $* " in *" --tolerate"* | *" --dry-run "*)
    echo "--tolerate and --dry-run cannot accept a node" >&2
    exit 2
    ;;
esac

# What follows "--" is for the run on each node.
case " $* " in
*" -- "*) ;;
*) set -- "$@" -- ;;
esac

# A line for each taint and each condition, such as "gpu-7 gpuvalidate.io/failed" and "gpu-7 Ready=True".
# "gpu-7 taint-due" stands for a recorded cause that asks for the taint, which the cap may be withholding.
marks() {
    for name in $names; do
        lines=$(kubectl get node "$name" -o go-template='{{$node := .metadata.name}}
            {{- range $key, $value := .metadata.annotations}}
                {{- if eq $key "gpuvalidate.io/gate"}}{{println $node $value}}{{end}}
            {{- end}}
            {{- range .spec.taints}}{{println $node .key}}{{end}}
            {{- range .status.conditions}}{{$node}} {{.type}}={{println .status}}{{end}}') || return
        printf '%s\n' "$lines" | sed 's/ {.*"tainting":.*/ taint-due/; / {/d'
    done
}
taint='gpuvalidate\.io/(failed|pending)|taint-due'
condition='GPUValidated=(False|Unknown)|GPU(Reboot|Service)Needed=True'

# Only the marks that a node has are kept up to date, so a cluster without the gate gets none.
before=$(marks)
if echo "$before" | grep -Eq " ($taint)$"; then set -- --taint "$@"; fi
if echo "$before" | grep -Eq " ($condition)$"; then set -- --publish "$@"; fi

kubectl cordon $names
reports=$(mktemp -d accept-XXXXXX)
refuse() {
    echo "The nodes stay cordoned. The reports are in $reports" >&2
    exit 1
}
# With --require-workload, a GPU that a pod still holds does not pass.
gpuvalidate cluster --nodes="$nodes" --load-test="${GPUVALIDATE_LOAD_TEST:-30s}" --strict --tolerate=0 --no-dry-run \
    --json="$reports/fleet.json" --html="$reports/fleet.html" "$@" --require-workload --expect-gpus="$gpus" || refuse

after=$(marks) || refuse
if echo "$after" | grep -E " ($taint|$condition)$" >&2; then
    echo "The test passed, but these marks are left. To see which proof they wait for:" >&2
    echo "  gpuvalidate status --nodes=$nodes" >&2
    refuse
fi
kubectl uncordon $names
echo "The nodes are accepted. The reports are in $reports" >&2
