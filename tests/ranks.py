"""Processes that share calls over gloo. A test sends them a function to run."""

import datetime
import faulthandler
import math
import multiprocessing
import traceback

import torch
import torch.distributed as dist

TIMEOUT_S = 100


class Ranks:
    def __init__(self, count, folder, timeout_s=TIMEOUT_S):
        context, self._pipes, self.processes = multiprocessing.get_context("spawn"), [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, count, folder, timeout_s
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def outcomes(self, count, function, *arguments):
        """Of `function(group, *arguments)` on `count` ranks: an error or "", and a result."""
        for pipe in self._pipes[:count]:
            pipe.send((count, function, arguments))
        return [self._outcome(pipe) for pipe in self._pipes[:count]]

    def run(self, count, function, *arguments):
        errors, results = zip(*self.outcomes(count, function, *arguments), strict=True)
        assert not any(errors), "\n".join(errors)
        return results

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()

    def _outcome(self, pipe):
        assert pipe.poll(2 * TIMEOUT_S), "a rank hangs"
        try:
            return pipe.recv()
        except EOFError:
            return "it ended", None


def serve(pipe, rank, count, folder, timeout_s):
    if not torch.cuda.is_available():
        import any_cpu  # noqa: F401
        import quick_interpreter  # noqa: F401
    from voxkern.runtime import launch_plan

    def poisoned(layout, device, allocate=launch_plan.allocate):
        buffer = allocate(layout, device)
        return buffer.fill_(math.nan if buffer.is_floating_point() else -1)

    launch_plan.allocate = poisoned
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    timeout = datetime.timedelta(seconds=timeout_s)
    groups = {size: dist.new_group(range(size), timeout) for size in range(1, count + 1)}
    while True:
        size, function, arguments = pipe.recv()
        torch.manual_seed(0)
        faulthandler.dump_traceback_later(1.5 * TIMEOUT_S)  # before the test gives up on it
        try:
            outcome = "", function(groups[size], *arguments)
        except Exception:
            outcome = f"rank {rank}: {traceback.format_exc()}", None
        faulthandler.cancel_dump_traceback_later()
        pipe.send(outcome)
