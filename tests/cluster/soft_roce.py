"""Runs the tests of the verbs back end against the kernel's own RoCE v2 device, in QEMU.

    ./dev run python tests/cluster/soft_roce.py [PYTEST ARGUMENTS]

It needs Debian, the programs below, and no card, KVM or privilege. The guest boots Debian's kernel,
which is downloaded to build/soft-roce, and sees this machine's files read-only, so it runs this
build. The exit status is pytest's."""

import compileall
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
PROGRAMS = {
    "qemu-system-x86_64": "qemu-system-x86",
    "busybox": "busybox-static",
    "depmod": "kmod",
    "rdma": "iproute2",
    "setpriv": "util-linux",
    "apt-get": "apt",
}
TESTS = [
    *(f"tests/python/rdma/test_{name}.py" for name in ("behaviour", "verbs", "mock_cuda")),
    *("-k", "verbs", "-m", "not gpu"),
]
MODULES = "virtio_pci 9pnet_virtio 9p crc32_generic rdma_rxe ib_uverbs dummy"
# Where those and their dependencies lie. Unpacking all the others would take a minute.
FOLDERS = [
    *("drivers/virtio/", "net/9p/", "fs/9p/", "fs/netfs/", "fs/fscache/", "crypto/crc32"),
    *("drivers/infiniband/core/", "drivers/infiniband/sw/rxe/", "drivers/net/dummy"),
    "net/ipv?/*udp_tunnel",
]
SECONDS = 900

INIT = f"""#!/busybox sh
/busybox mkdir -p /bin /proc /host
/busybox --install -s /bin
mount -t proc proc /proc
for module in {MODULES}; do modprobe $module; done
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm
mount -t tmpfs shm /host/dev/shm
ulimit -l unlimited
chroot /host /bin/sh -ec "$(cat /job)"
echo "soft-roce: exit $?"
poweroff -f
"""


def missing():
    """Why this machine cannot run it, or None."""
    if os.uname().machine != "x86_64":
        return "needs an x86-64 machine"
    absent = [package for name, package in PROGRAMS.items() if not shutil.which(name, path=PATH)]
    if absent:
        return f"needs Debian's {', '.join(absent)}"
    return None if kernel_package() else "needs apt to offer Debian's linux-image-amd64"


def run(*command, **options):
    environment = os.environ | {"PATH": PATH}
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment, **options)


def kernel_package():
    asked = subprocess.run(["apt-cache", "depends", "linux-image-amd64"], capture_output=True)
    found = re.search(r"linux-image-\d\S+", asked.stdout.decode())
    return found and found[0]


def unpacked_kernel():
    """A folder with the kernel and the modules that are needed. Nothing is installed."""
    package = kernel_package()
    folder = ROOT / "build" / "soft-roce" / package
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        tree = Path(temporary, "tree")
        tree.mkdir()
        run("apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", package, cwd=temporary)
        wanted = ["./boot/vmlinuz-*", "*/modules.*", *(f"*/kernel/{each}*" for each in FOLDERS)]
        unpack = f"dpkg-deb --fsys-tarfile ../*.deb | tar -x --wildcards {shlex.join(wanted)}"
        run("sh", "-c", unpack, cwd=tree)
        run("depmod", "-b", tree, package.removeprefix("linux-image-"))
        next(tree.glob("boot/vmlinuz-*")).rename(tree / "vmlinuz")
        tree.rename(folder)
    return folder


def job(arguments):
    """What the guest runs. The host's /tmp stays in view, since the checkout may be there."""
    variables = {
        "PATH": PATH,
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        **dict.fromkeys(("HOME", "TMPDIR"), "/dev/shm"),
        "VICEROY_RUNTIME_DIR": "/dev/shm/viceroy",
        "VICEROY_PRELOAD": "",
        "VICEROY_SOFT_ROCE": "d0",  # Tests may break this interface.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    pytest = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
    return f"""
    export {shlex.join(f"{name}={value}" for name, value in variables.items())}
    ip link set lo up
    ip link add d0 type dummy
    ip address add 192.0.2.1/24 dev d0
    ip link set d0 up
    rdma link add rxe0 type rxe netdev d0
    cd {shlex.quote(str(ROOT))}
    # Without this capability root, too, is held to the limit on locked memory.
    setpriv --bounding-set -ipc_lock {shlex.join([*pytest, "--color=no", "--tb=short", *arguments])}
    """


def main(arguments):
    if reason := missing():
        sys.exit(f"soft_roce.py {reason}")
    kernel = unpacked_kernel()
    compileall.compile_dir(ROOT / "python", quiet=1)  # The guest cannot keep what it compiles.
    with tempfile.TemporaryDirectory() as temporary:
        tree, initramfs = Path(temporary, "tree"), Path(temporary, "initramfs")
        shutil.copytree(kernel / "lib", tree / "lib")
        shutil.copy(shutil.which("busybox", path=PATH), tree)
        (tree / "job").write_text(job(arguments or TESTS))
        (tree / "init").write_text(INIT)
        (tree / "init").chmod(0o755)
        archive = run("sh", "-c", "find . | busybox cpio -o -H newc 2>/dev/null", cwd=tree)
        initramfs.write_bytes(archive.stdout)
        share = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
        command = [
            *("timeout", "--foreground", str(SECONDS), "qemu-system-x86_64"),
            *("-accel", "tcg", "-cpu", "max", "-m", "2G", "-nic", "none", "-no-reboot"),
            *("-display", "none", "-serial", "stdio", "-virtfs", share),
            *("-kernel", kernel / "vmlinuz", "-initrd", initramfs),
            *("-append", "console=ttyS0 quiet panic=-1 mitigations=off"),
        ]
        status = 125  # The guest never got to the end.
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as guest:
            for line in guest.stdout:
                print(text := line.decode(errors="replace").rstrip(), flush=True)
                if ending := re.search(r"soft-roce: exit (\d+)", text):
                    status = int(ending[1])
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
