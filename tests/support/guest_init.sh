#!/bin/busybox sh
# The init of the virtual machine in guest.py. The host's files are its root, and what it writes stays in its RAM.
/bin/busybox --install -s /bin
# Which module needs which differs between kernels, so go round more than once.
for module in /modules/* /modules/* /modules/*; do insmod "$module" 2>/dev/null; done
mkdir -p /host /changes /root
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=262144 host /host
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /root
mount -t proc proc /root/proc
mount -t sysfs sys /root/sys
mount -t devtmpfs dev /root/dev
mount -t cgroup2 -o nsdelegate cgroup /root/sys/fs/cgroup
mount -t tmpfs run /root/run
ip link set lo up
cp /boot /check /bin/busybox /root/run/
exec switch_root /root /bin/sh /run/boot
