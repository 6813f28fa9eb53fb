#!/bin/bash
# The first process of the test Slurm's namespaces. usage: start.sh HOME
set -eu
[ $$ = 1 ] || { echo "run this only through real_slurm.py, which makes the namespaces" >&2; exit 2; }
home=$1

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # getaddrinfo does not count 127.0.0.1 as having IPv4

# Whatever is written to these directories stays in the namespace.
mount -t tmpfs -o mode=755 tmpfs /run
for directory in etc opt var/lib; do
    mkdir -p "/run/layers/$directory"/{upper,work}
    layers="lowerdir=/$directory,upperdir=/run/layers/$directory/upper,workdir=/run/layers/$directory/work"
    mount -t overlay -o "$layers" overlay "/$directory"
done
mkdir -p /etc/slurm /etc/gpuvalidate /opt/gpuvalidate/bin /var/lib/gpuvalidate /run/munge
mount --bind "$home/slurm" /etc/slurm
mount --bind "$home/bin" /opt/gpuvalidate/bin
install -D /usr/sbin/slurmd /opt/slurm/sbin/slurmd
install -D /usr/bin/scontrol /opt/slurm/bin/scontrol

# Slurm sees only the device cgroup that was made for it.
mount -t tmpfs tmpfs /sys/fs/cgroup
mkdir /sys/fs/cgroup/devices
mount -t cgroup -o devices cgroup /sys/fs/cgroup/devices

mount -t tmpfs -o mode=755 tmpfs /dev
mkdir /dev/shm
ln -s /proc/self/fd /dev/fd
while read -r name major minor; do
    mknod -m 666 "/dev/$name" c "$major" "$minor"
done <<END
null 1 3
zero 1 5
random 1 8
urandom 1 9
nvidia0 195 0
nvidia1 195 1
nvidia2 195 2
nvidia3 195 3
nvidiactl 195 255
nvidia-uvm 509 0
END

mungekey --create --keyfile=/run/munge/key
munged --force --key-file=/run/munge/key --log-file="$home/munged.log" --seed-file=/run/munge/seed
slurmctld
touch "$home/started"
# bash, unlike sleep, collects the orphans that it inherits.
sleep infinity &
wait
