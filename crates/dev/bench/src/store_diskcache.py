"""Times Python's diskcache: store_diskcache.py FOLDER MB COUNT. Prints the median put and get."""

import hashlib
import os
import statistics
import sys
import time

import diskcache

folder, megabytes, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
puts, gets, keys = [], [], []
with diskcache.Cache(folder) as cache:
    for _ in range(count):
        payload = os.urandom(megabytes << 20)
        started = time.perf_counter()
        keys.append(hashlib.sha256(payload).hexdigest())
        cache[keys[-1]] = payload
        puts.append(time.perf_counter() - started)
    for key in keys:
        started = time.perf_counter()
        if hashlib.sha256(cache[key]).hexdigest() != key:
            sys.exit("diskcache returned the wrong bytes")
        gets.append(time.perf_counter() - started)
print(statistics.median(puts), statistics.median(gets))
