"""cgroup v2 with its controllers, on a host that gives those to v1: test_cgroups.py in a virtual machine."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hostler.local.nats import find_server
from tests.support.cluster import REPO

MODULES = [
    *("virtio_ring", "virtio", "virtio_pci_modern_dev", "virtio_pci_legacy_dev", "virtio_pci"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p"),
]


def debians_kernel(directory):
    depends = subprocess.check_output(["apt-cache", "depends", "linux-image-amd64"], text=True)
    subprocess.run(
        ["apt-get", "-qq", "download", re.search(r"linux-image-\d\S+", depends)[0]], cwd=directory, check=True
    )
    subprocess.run(["dpkg-deb", "--extract", next(directory.glob("*.deb")), directory], check=True)
    return next(directory.glob("boot/vmlinuz-*"))


@pytest.mark.timeout(1800)
def test_containment_under_cgroup_v2(tmp_path):
    if Path("/sys/fs/cgroup/cgroup.controllers").exists():
        pytest.skip("this machine has cgroup v2 itself, which test_cgroups.py covers")
    tools = ["qemu-system-x86_64", "busybox", "cpio", "apt-get"]
    if os.geteuid() != 0 or platform.machine() != "x86_64" or not all(map(shutil.which, tools)):
        pytest.skip("needs root on Debian for x86-64, with qemu-system-x86, busybox-static and cpio")
    kernel, initrd = debians_kernel(tmp_path), tmp_path / "initrd"
    for folder in ("bin", "modules"):
        (initrd / folder).mkdir(parents=True)
    for number, name in enumerate(MODULES):
        for module in tmp_path.glob(f"**/kernel/**/{name}.ko*"):
            shutil.copy(module, initrd / f"modules/{number}-{module.name}")
    shutil.copy(shutil.which("busybox"), initrd / "bin")
    shutil.copy(Path(__file__).with_name("cgroup2_guest.sh"), initrd / "init")
    (initrd / "init").chmod(0o755)
    path = f"{Path(find_server('', print).path).parent}:/usr/bin:/bin"
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--color=no", "--timeout=600"]
    (initrd / "command").write_text(
        f"cd {shlex.quote(str(REPO))}; export PATH={shlex.quote(path)} HOME=/run TMPDIR=/run\n"
        f"{shlex.join([*tests, '-k', 'not cgroup1', 'tests/system/test_cgroups.py'])}\n"
    )
    subprocess.run("find . | cpio --quiet -o -H newc > ../initrd.img", shell=True, cwd=initrd, check=True)
    guest = subprocess.run(
        [
            *("qemu-system-x86_64", "-m", "3G", "-smp", "2", "-nographic", "-no-reboot", "-nic", "none"),
            *(
                "-kernel",
                kernel,
                "-initrd",
                tmp_path / "initrd.img",
                "-append",
                "console=ttyS0 quiet panic=1",
            ),
            *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        ],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=1500,
    )
    print(guest.stdout, guest.stderr)
    assert "guest exit code 0" in guest.stdout
    assert re.search(r"^\d+ passed, \d+ deselected", guest.stdout, re.MULTILINE), "a check was skipped"
