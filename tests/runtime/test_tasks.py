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
    await freed.wait()
    print("freed")

asyncio.run(main())
"""


def test_a_process_tuned_for_bulk_work_still_frees_rare_garbage():
    command = [sys.executable, "-c", A_FEW_OBJECTS_IN_A_CYCLE]
    assert subprocess.check_output(command, timeout=60) == b"freed\n"
