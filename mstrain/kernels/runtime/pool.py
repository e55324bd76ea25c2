"""The thread pool, as generated code.

The caller of `run_phase` works too, and never waits for a helper that has not started: on a busy machine it does
all the tasks itself. Each thread begins with its own contiguous share of the tasks, so that it meets the data that it
wrote in the phase before, and then takes what is left of the others'. One caller has the helpers at a time; another
runs its phase alone.
"""

import sys

from mstrain.kernels.codegen.ir import Int, Variable
from mstrain.kernels.codegen.procedures import Module, Procedure
from mstrain.kernels.target import Target

_LINE = 128  # words that different threads write lie this far apart
_MASK_WORDS = 16  # of a cpu_set_t
_SPINS = 8192  # about 0.2 ms

# An event: a word that threads wait on, and what they need to sleep.
_SLEEPERS, _MUTEX, _CONDITION, _EVENT_SIZE = 8, _LINE, 2 * _LINE, 3 * _LINE

# The pool. The epoch is odd while a phase is open to helpers, and `inside` counts those that have entered it.
_EPOCH, _INSIDE = 0, _EVENT_SIZE
_OWNED, _STARTED = 2 * _EVENT_SIZE, 2 * _EVENT_SIZE + 8
_JOB = _OWNED + _LINE
_ROUTINE, _TASKS, _ARGUMENTS, _THREADS, _LOCAL_STRIDE, _FLOAT_MODE, _CPU = range(_JOB, _JOB + 56, 8)
_COUNTERS = _JOB + _LINE
_POOL_SIZE = _COUNTERS + 256 * _LINE


def define_pool(module: Module, target: Target) -> None:
    """Add `reset_pool()` and `run_phase(routine, tasks, arguments, threads, local_stride)` to `module`."""
    module.reserve("pool", _POOL_SIZE)
    _define_events(module, target)
    _define_work(module, target)
    _define_run_phase(module, target)
    with module.define("reset_pool", 0) as p:
        pool = p.address("@pool")
        with p.loop(0, _POOL_SIZE, 8) as offset:
            p.write(pool + offset, 0)
        for event in (_EPOCH, _INSIDE):
            p.libc("pthread_mutex_init", pool + (event + _MUTEX), 0)
            p.libc("pthread_cond_init", pool + (event + _CONDITION), 0)


def _define_events(module: Module, target: Target) -> None:
    with module.define("await_change", 2) as p:
        event, old = p.arguments
        with p.loop(_SPINS):
            with p.when(p.read(event, "acquire").differs(old)):
                p.give()
            if target.name == "neon":
                p.call("void", "llvm.aarch64.isb", "i32 15")  # `yield` takes no time on most cores
            else:
                p.call("void", "llvm.x86.sse2.pause")
        p.libc("pthread_mutex_lock", event + _MUTEX)
        p.update("add", event + _SLEEPERS, 1)
        with p.forever() as changed:
            p.leave(changed, p.read(event, "seq_cst").differs(old))
            p.libc("pthread_cond_wait", event + _CONDITION, event + _MUTEX)
        p.update("add", event + _SLEEPERS, -1)
        p.libc("pthread_mutex_unlock", event + _MUTEX)

    with module.define("wake", 1) as p:
        (event,) = p.arguments
        with p.when(p.read(event + _SLEEPERS, "seq_cst") > 0):
            p.libc("pthread_mutex_lock", event + _MUTEX)
            p.libc("pthread_mutex_unlock", event + _MUTEX)
            p.libc("pthread_cond_broadcast", event + _CONDITION)


def _define_work(module: Module, target: Target) -> None:
    with module.define("take_tasks", 1) as p:
        (thread,), pool = p.arguments, p.address("@pool")
        routine, tasks, arguments, threads, stride = (
            p.read(pool + field) for field in (_ROUTINE, _TASKS, _ARGUMENTS, _THREADS, _LOCAL_STRIDE)
        )
        with p.when(thread < threads), p.loop(threads) as turn:
            share = (thread + turn) % threads
            counter, stop = pool + _COUNTERS + share * _LINE, (share + 1) * tasks // threads
            with p.forever() as done:
                p.leave(done, p.read(counter) >= stop)
                task = p.update("add", counter, 1)
                p.leave(done, task >= stop)
                p.run(routine, task, arguments, thread * stride)

    module.text_constant("thread_name", "mstrain-kernels")
    with module.define("help", 1) as p:
        if sys.platform == "linux":
            p.libc("pthread_setname_np", p.libc("pthread_self"), p.address("@thread_name"))
        pool, seen = p.address("@pool"), Variable(p.int(0))
        with p.forever():
            p.run("await_change", pool + _EPOCH, seen.value)
            if sys.platform == "linux":
                _step_aside(p, p.read(pool + _CPU))
            seen.value = epoch = p.read(pool + _EPOCH, "seq_cst")
            with p.when((epoch & 1).equals(1)):
                p.update("add", pool + _INSIDE, 1)
                with p.when(p.read(pool + _EPOCH, "seq_cst").equals(epoch)):
                    _copy_float_mode(p, target, pool + _FLOAT_MODE, save=False)
                    p.run("take_tasks", *p.arguments)
                p.update("add", pool + _INSIDE, -1)
                p.run("wake", pool + _INSIDE)


def _step_aside(p: Procedure, taken: Int) -> None:
    """Leave the caller's CPU, if this thread is on it, without staying pinned.

    Linux often wakes a thread where its waker runs, and leaves it there since it soon sleeps again.
    """
    mask, size = p.words(_MASK_WORDS), 8 * _MASK_WORDS
    is_shared = (p.libc("sched_getcpu") & 0xFFFFFFFF).equals(taken) & (taken < 64 * _MASK_WORDS)
    with p.when(is_shared), p.when((p.libc("sched_getaffinity", 0, size, mask) & 0xFFFFFFFF).equals(0)):
        word, bit = mask + taken // 64 * 8, taken.like(f"shl i64 1, {(taken % 64).name}")
        allowed = p.read(word)
        for value in (allowed - (allowed & bit), allowed):
            p.write(word, value)
            p.libc("sched_setaffinity", 0, size, mask)


def _define_run_phase(module: Module, target: Target) -> None:
    with module.define("run_phase", 5) as p:
        routine, tasks, arguments, threads, stride = p.arguments
        pool, threads = p.address("@pool"), p.minimum(threads, tasks)
        with p.when(threads > 1), p.when(p.update("xchg", pool + _OWNED, 1).equals(0)):
            with p.forever() as enough:
                started = p.read(pool + _STARTED) + 1
                p.leave(enough, started >= threads)
                status = p.libc("pthread_create", p.words(1), 0, p.address("@help"), started)
                p.leave(enough, (status & 0xFFFFFFFF).differs(0))  # the threads that exist take over its share
                p.write(pool + _STARTED, started)
            job = {_ROUTINE: routine, _TASKS: tasks, _ARGUMENTS: arguments, _THREADS: threads, _LOCAL_STRIDE: stride}
            if sys.platform == "linux":
                job[_CPU] = p.libc("sched_getcpu") & 0xFFFFFFFF
            for field, value in job.items():
                p.write(pool + field, value)
            _copy_float_mode(p, target, pool + _FLOAT_MODE, save=True)
            with p.loop(threads) as share:
                p.write(pool + _COUNTERS + share * _LINE, share * tasks // threads)
            p.update("add", pool + _EPOCH, 1)
            p.run("wake", pool + _EPOCH)
            p.run("take_tasks", 0)
            p.update("add", pool + _EPOCH, 1)
            with p.forever() as finished:
                inside = p.read(pool + _INSIDE, "seq_cst")
                p.leave(finished, inside.equals(0))
                p.run("await_change", pool + _INSIDE, inside)
            p.write(pool + _OWNED, 0, "release")
            p.give()
        with p.loop(tasks) as task:
            p.run(routine, task, arguments, 0)


def _copy_float_mode(p: Procedure, target: Target, word: Int, *, save: bool) -> None:
    """Save or load rounding and denormal handling, so that a task gives the same bits on any thread."""
    if target.name != "neon":
        p.call("void", "llvm.x86.sse.stmxcsr" if save else "llvm.x86.sse.ldmxcsr", p.pointer(word))
    elif save:
        p.write(word, Int(p, "i64", p.call("i64", "llvm.aarch64.get.fpcr")))
    else:
        p.call("void", "llvm.aarch64.set.fpcr", p.read(word))
