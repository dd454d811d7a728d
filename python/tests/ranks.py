"""Four processes over gloo that stay for many tests, since starting them takes longer than most tests do."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import time
import traceback
import warnings

SIZE = 4
PATIENCE = 300


def _serve(rank, store, environment, connection):
    os.environ.update(environment)
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=PATIENCE), SIZE, rank)
    while True:
        body, args = connection.recv()
        try:
            connection.send((body(*args), None))
        except BaseException:  # pytest's failures are no Exceptions
            connection.send((None, f"rank {rank}: {traceback.format_exc()}"))


class Pool:
    def __init__(self, folder, environment):
        self.folder, self.environment = folder, environment
        self.processes, self.connections = [], []

    def start(self):
        context, store = multiprocessing.get_context("spawn"), self.folder / f"store-{time.monotonic_ns()}"
        for rank in range(SIZE):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(rank, store, self.environment, theirs)))
            self.processes[-1].start()
            theirs.close()
            self.connections.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []

    def run(self, body, *args):
        if not self.processes:
            self.start()
        for connection in self.connections:
            connection.send((body, args))
        try:
            return self.results()
        except BaseException:
            self.stop()  # the others may be waiting for the rank that failed
            raise

    def results(self):
        results = {}
        while len(results) < SIZE:
            ready = multiprocessing.connection.wait([c for c in self.connections if c not in results], PATIENCE)
            assert ready, "the ranks hang"
            for connection in ready:
                results[connection], failure = connection.recv()
                assert failure is None, failure
        return [results[connection] for connection in self.connections]
