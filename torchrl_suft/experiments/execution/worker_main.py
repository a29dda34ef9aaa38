"""The main module of a worker process. It reads one pickled job from standard input."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading

EXIT_TIMEOUT_SECONDS = 20


def _exit_with_parent(pipe_descriptor: int) -> None:
    os.read(pipe_descriptor, 1)  # returns when the parent's end of the pipe closes
    if os.name == "posix" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGTERM)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    from torchrl_suft.experiments.errors import format_error
    from torchrl_suft.experiments.execution.jobs import fail_pending_runs

    job = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, args=(os.dup(0),), daemon=True).start()
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    os.dup2(null_descriptor, 0)  # so that input() raises instead of blocking
    stop = threading.Event()
    if job.saves_checkpoints:
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        job.train(stop.is_set)
    except (Exception, SystemExit) as error:
        fail_pending_runs(job.runs, format_error(error))
    finally:
        # Leftover child processes, threads and finalizers can block the interpreter's exit.
        faulthandler.dump_traceback_later(EXIT_TIMEOUT_SECONDS, file=null_descriptor, exit=True)
        for child in multiprocessing.active_children():
            child.terminate()


if __name__ == "__main__":
    main()
