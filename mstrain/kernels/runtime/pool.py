"""The thread pool, as generated code. A pool is `POOL_BYTES` of its owner's memory, aligned to 128.

The caller of `run_phase` works too, and never waits for a helper that has not started: on a busy machine it does
all the tasks itself. Each thread begins with its own contiguous share of the tasks, so that it meets the data that it
wrote in the phase before, and then takes what is left of the others'. One caller has the helpers at a time; another
runs its phase alone.

The job and the tasks' buffers are plain memory. The change of the epoch publishes them to the helpers, and a helper's
lowering its flag publishes its results. Both are sequentially consistent, which Arm needs and x86 gives for free.
"""

from mstrain.kernels.codegen.ir import Variable
from mstrain.kernels.codegen.procedures import Module
from mstrain.kernels.runtime.processor import pause, read_float_mode, write_float_mode
from mstrain.kernels.runtime.system import system_calls
from mstrain.kernels.target import MAX_THREADS, Target

_LINE = 128  # words that different threads write lie this far apart
_SPINS = 8192  # about 0.2 ms

# An event: what threads need to sleep until a word changes.
_SLEEPERS, _MUTEX, _CONDITION, _EVENT_SIZE = 0, _LINE, 2 * _LINE, 3 * _LINE

# What a helper is started with.
_ITS_POOL, _ITS_NUMBER, _ITS_HANDLE, _HELPER_SIZE = 0, 8, 16, 24

# The pool. The epoch is odd while a phase is open to helpers. Each has a flag of its own for being inside one, since
# many would queue for a shared counter twice in every phase.
_OPENED, _LEFT = 0, _EVENT_SIZE
_OWNED, _STARTED = 2 * _EVENT_SIZE, 2 * _EVENT_SIZE + 8
_EPOCH = _OWNED + _LINE
_JOB = _EPOCH + _LINE
_ROUTINE, _TASKS, _ARGUMENTS, _THREADS, _LOCAL_STRIDE, _FLOAT_MODE, _CPU, _STOPPING = range(_JOB, _JOB + 64, 8)
_COUNTERS = _JOB + _LINE
_INSIDE = _COUNTERS + MAX_THREADS * _LINE
_HELPERS = _INSIDE + MAX_THREADS * _LINE
POOL_BYTES = _HELPERS + MAX_THREADS * _HELPER_SIZE


def define_pool(module: Module, target: Target) -> None:
    """Add the pool's procedures to `module`. Counts of threads include the caller.

    - `start_pool(pool)` makes a pool without helpers.
    - `start_helpers(pool, threads)` returns how many threads there are now, which is fewer if the system refuses some.
    - `run_phase(pool, routine, tasks, arguments, threads, local_stride)` starts the helpers that it lacks. So it
      allocates nothing if `threads` is at most what `start_helpers` returned.
    - `stop_pool(pool)` joins the helpers. No phase may be running.
    """
    _define_events(module, target)
    _define_work(module, target)
    _define_life(module, target)
    _define_run_phase(module, target)


def _define_events(module: Module, target: Target) -> None:
    with module.define("await_change", 3) as p:
        (event, word, old), system = p.arguments, system_calls(p, target)
        with p.loop(_SPINS):
            with p.when(p.read(word, "acquire").differs(old)):
                p.give()
            pause(p, target)
        system.lock(event + _MUTEX)
        p.update("add", event + _SLEEPERS, 1)
        with p.forever() as changed:
            p.leave(changed, p.read(word, "seq_cst").differs(old))
            system.wait(event + _MUTEX, event + _CONDITION)
        p.update("add", event + _SLEEPERS, -1)
        system.unlock(event + _MUTEX)

    with module.define("wake", 1) as p:
        (event,), system = p.arguments, system_calls(p, target)
        with p.when(p.read(event + _SLEEPERS, "seq_cst") > 0):
            system.lock(event + _MUTEX)
            system.unlock(event + _MUTEX)
            system.wake_all(event + _CONDITION)


def _define_work(module: Module, target: Target) -> None:
    with module.define("take_tasks", 2) as p:
        pool, thread = p.arguments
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
        (helper,), system = p.arguments, system_calls(p, target)
        system.name_thread(p.address("@thread_name"))
        pool, thread, seen = p.read(helper + _ITS_POOL), p.read(helper + _ITS_NUMBER), Variable(p.int(0))
        inside = pool + _INSIDE + thread * _LINE
        with p.forever() as stopped:
            p.run("await_change", pool + _OPENED, pool + _EPOCH, seen.value)
            system.leave_cpu(p.read(pool + _CPU))
            seen.value = epoch = p.read(pool + _EPOCH, "seq_cst")
            p.leave(stopped, p.read(pool + _STOPPING).differs(0))
            with p.when((epoch & 1).equals(1)):
                p.write(inside, 1, "seq_cst")
                with p.when(p.read(pool + _EPOCH, "seq_cst").equals(epoch)):
                    write_float_mode(p, target, p.read(pool + _FLOAT_MODE))  # the same bits on any thread
                    p.run("take_tasks", pool, thread)
                p.write(inside, 0, "seq_cst")
                p.run("wake", pool + _LEFT)


def _define_life(module: Module, target: Target) -> None:
    with module.define("start_pool", 1) as p:
        (pool,) = p.arguments
        with p.loop(0, _COUNTERS, 8) as offset:
            p.write(pool + offset, 0)
        for event in (_OPENED, _LEFT):
            system_calls(p, target).create_monitor(pool + (event + _MUTEX), pool + (event + _CONDITION))

    with module.define("start_helpers", 2) as p:
        pool, threads = p.arguments
        with p.forever() as enough:
            number = p.read(pool + _STARTED) + 1
            p.leave(enough, number >= p.minimum(threads, MAX_THREADS))
            helper = pool + _HELPERS + number * _HELPER_SIZE
            p.write(helper + _ITS_POOL, pool)
            p.write(helper + _ITS_NUMBER, number)
            p.write(pool + _INSIDE + number * _LINE, 0)
            p.leave(enough, ~system_calls(p, target).start_thread(helper + _ITS_HANDLE, p.address("@help"), helper))
            p.write(pool + _STARTED, number)
        p.give(p.read(pool + _STARTED) + 1)

    with module.define("stop_pool", 1) as p:
        (pool,), system = p.arguments, system_calls(p, target)
        p.write(pool + _STOPPING, 1)
        p.update("add", pool + _EPOCH, 2)
        p.run("wake", pool + _OPENED)
        with p.loop(1, p.read(pool + _STARTED) + 1) as number:
            system.join_thread(p.read(pool + _HELPERS + number * _HELPER_SIZE + _ITS_HANDLE))
        for event in (_OPENED, _LEFT):
            system.destroy_monitor(pool + (event + _MUTEX), pool + (event + _CONDITION))


def _define_run_phase(module: Module, target: Target) -> None:
    with module.define("run_phase", 6) as p:
        pool, routine, tasks, arguments, threads, stride = p.arguments
        threads = p.minimum(threads, tasks)
        with p.when(threads > 1), p.when(p.update("xchg", pool + _OWNED, 1).equals(0)):
            with p.when(p.read(pool + _STARTED) + 1 < threads):
                p.run("start_helpers", pool, threads)  # the threads that exist take the shares of any that is refused
            job = {
                _ROUTINE: routine,
                _TASKS: tasks,
                _ARGUMENTS: arguments,
                _THREADS: threads,
                _LOCAL_STRIDE: stride,
                _FLOAT_MODE: read_float_mode(p, target),
                _CPU: system_calls(p, target).current_cpu(),
            }
            for field, value in job.items():
                p.write(pool + field, value)
            with p.loop(threads) as share:
                p.write(pool + _COUNTERS + share * _LINE, share * tasks // threads)
            p.update("add", pool + _EPOCH, 1)
            p.run("wake", pool + _OPENED)
            p.run("take_tasks", pool, 0)
            p.update("add", pool + _EPOCH, 1)
            with p.loop(1, p.read(pool + _STARTED) + 1) as helper:
                inside = pool + _INSIDE + helper * _LINE
                with p.when(p.read(inside, "seq_cst").differs(0)):
                    p.run("await_change", pool + _LEFT, inside, 1)
            p.write(pool + _OWNED, 0, "release")
            p.give()
        with p.loop(tasks) as task:
            p.run(routine, task, arguments, 0)
