"""The CPU quota that Linux's control groups put on this process, as Docker and systemd set it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cpu_quotas() -> Iterator[int]:
    """In whole CPUs, rounded up: one for its own group and for each above it that has a quota."""
    for folder, files in _groups():
        # A group may lack the controller, or lie outside the container's view. "max" is no quota.
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            if quota > 0:
                yield -(-quota // period)


def _groups() -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Each group's folder, with the files that hold its quota and its period."""
    try:
        lines = MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:  # version 2
                yield MOUNT / group, ("cpu.max",)
            elif "cpu" in controllers.split(","):
                yield MOUNT / "cpu" / group, ("cpu.cfs_quota_us", "cpu.cfs_period_us")
