"""Ask the CUDA driver, and print its answers as JSON. Run as a child: after cuInit a process can no longer fork."""

import ctypes
import json


def ask() -> dict[str, object]:
    """The fields of ``gpus.Driver``."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {"found": False}
    version, count = ctypes.c_int(), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    status = cuda.cuInit(0)
    cuda.cuDeviceGetCount(ctypes.byref(count))
    return {"found": True, "version": version.value, "status": status, "count": count.value}


if __name__ == "__main__":
    print(json.dumps(ask()))
