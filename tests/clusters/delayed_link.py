"""Join two new network devices by a link with a delay. Arguments: two names, and milliseconds."""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

TUNSETIFF, TAP_WITHOUT_HEADER = 0x400454CA, 0x1002  # From linux/if_tun.h.


def device(name):
    file = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(file, TUNSETIFF, struct.pack("16sH", name.encode(), TAP_WITHOUT_HEADER))
    return file


if __name__ == "__main__":
    first, second, delay = device(sys.argv[1]), device(sys.argv[2]), float(sys.argv[3]) / 1000
    other, under_way = {first: second, second: first}, deque()
    while True:
        until_due = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        for end in select.select(other, [], [], until_due)[0]:
            under_way.append((time.monotonic() + delay, other[end], os.read(end, 65536)))
        while under_way and under_way[0][0] <= time.monotonic():
            with suppress(OSError):  # That end is down.
                os.write(*under_way.popleft()[1:])
