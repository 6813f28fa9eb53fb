#!/bin/sh
# Accept new or repaired nodes: drain them, put their GPUs under load, and resume them only if all are sound.
# GPUVALIDATE_BASELINE names an earlier fleet's report to compare them with. GPUVALIDATE_LOAD_TEST sets the duration.
set -eu
usage() {
    echo "usage: $0 GPUS-PER-NODE NODELIST [options for gpuvalidate on each node]" >&2
    exit 2
}
[ $# -ge 2 ] || usage
gpus=$1 nodes=$2
shift 2
case $gpus in "" | *[!0-9]*) usage ;; esac
if [ -n "${GPUVALIDATE_BASELINE-}" ] && [ ! -r "$GPUVALIDATE_BASELINE" ]; then
    echo "cannot read the baseline $GPUVALIDATE_BASELINE" >&2
    exit 2
fi
if ! command -v gpuvalidate >/dev/null; then
    echo "gpuvalidate is not on PATH" >&2
    exit 2
fi
names=$(scontrol show hostnames "$nodes")

# The health check leaves a node alone that has a reason like this one.
reason="acceptance test"
scontrol update NodeName="$nodes" State=DRAIN Reason="$reason"
while [ -n "$(squeue --all --noheader --nodelist="$nodes")" ]; do
    echo "Waiting for the jobs on $nodes to end" >&2
    sleep 30
done

reports=$(mktemp -d accept-XXXXXX)
mkdir "$reports/nodes"
echo "Testing $nodes. Each node's log is in $reports" >&2
# A drained node takes no job, so srun cannot reach it. A node that dies under load must not keep ssh waiting.
for name in $names; do
    ssh -n -o BatchMode=yes -o ConnectTimeout=30 -o ServerAliveInterval=30 "root@$name" \
        /opt/gpuvalidate/bin/gpuvalidate --node-name="$name" --load-test="${GPUVALIDATE_LOAD_TEST:-30s}" \
        --require-workload --expect-idle --skip=toolkit,devchar,device-plugin,glibc.toolkit-programs --json=- "$@" \
        >"$reports/nodes/$name.json" 2>"$reports/$name.log" &
done
wait

# merge gives the verdict. The empty file of a node that did not answer does not pass.
if ! gpuvalidate merge "$reports/nodes" --strict --tolerate=0 --expect-gpus="$gpus" \
    --json="$reports/fleet.json" --html="$reports/fleet.html"; then
    echo "The nodes stay drained. The reports are in $reports" >&2
    exit 1
fi
for name in $names; do
    if scontrol show node "$name" | grep -Eq "^ *Reason=$reason( : (reboot [a-z ]+|Not responding))*( \[|\$)"; then
        scontrol update NodeName="$name" State=RESUME || true # the states are looked at below
    else
        echo "$name is left as it is: somebody changed its state during the test" >&2
    fi
done

# A node that was down takes jobs only once it has answered the controller.
for _ in 1 2 3 4 5 6 7 8 9 10; do
    scontrol show node "$nodes" | grep -q '^ *State=IDLE+NOT_RESPONDING ' || break
    sleep 3
done
all_open=yes
for name in $names; do
    state=$(scontrol show node "$name" | sed -n 's/^ *State=\([^ ]*\).*/\1/p')
    case $state in
    "" | *DRAIN* | DOWN* | *FAIL* | *INVALID* | *NOT_RESPONDING* | FUTURE* | UNKNOWN*)
        echo "$name passed, but takes no jobs: its state is ${state:-unknown}. See: sinfo -R --nodes=$name" >&2
        all_open=no
        ;;
    esac
done
if [ $all_open = no ]; then
    echo "Not all of the nodes are back in service. The reports are in $reports" >&2
    exit 1
fi
echo "The nodes are accepted. The reports are in $reports" >&2
