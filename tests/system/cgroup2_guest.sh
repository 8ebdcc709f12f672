#!/bin/busybox sh
# The init of the virtual machine in test_cgroup2_guest.py. The host's files are its root, read-only.
/bin/busybox --install -s /bin
# Which module needs which differs between kernels, so go round more than once.
for module in /modules/* /modules/* /modules/*; do insmod "$module" 2>/dev/null; done
mkdir /host
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=262144 host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mount -t cgroup2 -o nsdelegate cgroup /host/sys/fs/cgroup
mount -t tmpfs run /host/run
ip link set lo up
cp /command /bin/busybox /host/run/
exec switch_root /host /bin/sh -c '/bin/sh /run/command; echo "guest exit code $?"; /run/busybox poweroff -f'
