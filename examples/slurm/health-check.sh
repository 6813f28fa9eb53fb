#!/bin/sh
# Drain an idle node that is broken. Resume a node that gpuvalidate drained, once it is proven. In slurm.conf:
#   HealthCheckProgram=/etc/slurm/health-check.sh
#   HealthCheckInterval=300
#   HealthCheckNodeState=IDLE,CYCLE
# slurmd kills this script after 60 seconds, so keep --timeout well below that.

# Slurm gives this script no PATH, and none of your variables. scontrol is also looked for beside slurmd.
PATH=/opt/gpuvalidate/bin:/usr/local/bin:/usr/bin:/bin
export PATH
[ ! -f /etc/gpuvalidate/config.yaml ] || export GPUVALIDATE_CONFIG=/etc/gpuvalidate/config.yaml

said=$(gpuvalidate slurm health-check --state-dir=/var/lib/gpuvalidate --probe-timeout=20s --timeout=45s 2>&1)
[ -z "$said" ] || printf '%s\n' "$said" | logger -t gpuvalidate
exit 0
