#!/bin/sh
# Test the GPUs of the job that is about to start, and drain the node if one is broken. In slurm.conf:
#   Prolog=/etc/slurm/prolog.sh
#   PrologFlags=Alloc
#   SchedulerParameters=nohold_on_prolog_fail

[ -n "${SLURM_JOB_GPUS-}${CUDA_VISIBLE_DEVICES-}" ] || exit 0

# Slurm gives this script no PATH, and none of your variables. scontrol is also looked for beside slurmd.
PATH=/opt/gpuvalidate/bin:/usr/local/bin:/usr/bin:/bin
export PATH
[ ! -f /etc/gpuvalidate/config.yaml ] || export GPUVALIDATE_CONFIG=/etc/gpuvalidate/config.yaml

said=$(gpuvalidate slurm prolog --state-dir=/var/lib/gpuvalidate --probe-timeout=20s --timeout=50s 2>&1)
status=$?
[ -z "$said" ] || printf 'job %s: %s\n' "${SLURM_JOB_ID-}" "$said" | logger -t gpuvalidate

# Slurm drains the node on any status but 0, so pass on only a drain of ours: status 1, with its line.
# A config typo (2), an undecided run (3) or a broken installation would otherwise drain every node.
# At the cap of max-drained, and during drain-grace, the cause is logged and the status is 0.
case $status:$said in
1:*"FAIL "*) exit 1 ;;
esac
exit 0
