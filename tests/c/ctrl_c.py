"""Blocks in the C library, as a binding would, until Ctrl-C ends the call."""

import ctypes
import os
import signal
import sys
import threading

nw = ctypes.CDLL(sys.argv[1])
context, worker = ctypes.c_void_p(), ctypes.c_void_p()
assert nw.nw_context_create(None, ctypes.byref(context)) == 0
assert nw.nw_worker_create(context, ctypes.byref(worker)) == 0
assert nw.nw_set_interruptible(worker, True) == 0

threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    zero = ctypes.c_uint64(0)
    nw.nw_recv(worker, zero, zero, None, zero, None, None)
except KeyboardInterrupt:
    print("interrupted")
assert nw.nw_worker_destroy(worker) == 0
