import subprocess
import sys

A_FEW_OBJECTS_IN_A_CYCLE = """
import asyncio, weakref
from histvault.runtime.tasks import tune_for_bulk_work

class Request: ...

async def main():
    tune_for_bulk_work()
    request, freed = Request(), asyncio.Event()
    request.itself = request
    weakref.finalize(request, freed.set)
    del request
    # It collects in proportion to the CPU that it uses.
    while not freed.is_set():
        await asyncio.sleep(0)
    print("freed")

asyncio.run(main())
"""


def test_a_process_tuned_for_bulk_work_still_frees_rare_garbage():
    command = [sys.executable, "-c", A_FEW_OBJECTS_IN_A_CYCLE]
    assert subprocess.check_output(command, timeout=60) == b"freed\n"


A_THREAD_THAT_HANGS = """
import asyncio, signal, threading
from histvault.runtime import tasks

async def main():
    tasks._SECONDS_TO_STOP = 0.1
    tasks.stop_on_signals()
    hanging = threading.Thread(target=threading.Event().wait)
    hanging.start()
    signal.raise_signal(signal.SIGTERM)
    await asyncio.to_thread(hanging.join)

asyncio.run(main())
"""


def test_a_signal_ends_a_process_whose_thread_waits_for_a_hanging_server():
    command = [sys.executable, "-c", A_THREAD_THAT_HANGS]
    done = subprocess.run(command, timeout=60, check=False, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"")
