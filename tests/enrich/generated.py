"""Seeded scripts, a workflow that follows them, and a count of what its worker really did."""

import asyncio
import random
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import WorkflowFailureError, WorkflowUpdateFailedError
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, ChildWorkflowError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from dev.processes import eventually

QUEUE = "generated"
HOUR, MOMENT = timedelta(hours=1), timedelta(milliseconds=10)
STUCK_AT_ATTEMPT = 3
# By run id, how often each step's activity began.
executed = defaultdict(Counter)


def script_of(seed):
    """The first seeds go through every way to end, and the rest is chance."""
    chance = random.Random(seed)
    stuck = [(on, stop) for on in ("retry", "work", "child") for stop in ("cancel", "terminate")]
    script = _script(chance, depth=0, may_fail=seed >= len(stuck))
    if seed < len(stuck):
        script["ending"], script["stop"] = stuck[seed]
    script["updates"] = [chance.random() < 0.5 for _ in range(chance.randrange(3))]
    script["signals"] = chance.randrange(3)
    return script


def _script(chance, depth, may_fail=True):
    steps = [_step(chance, depth, may_fail) for _ in range(chance.randint(1, 3 - depth))]
    script = {"steps": steps, "ending": chance.choice(["complete", "fail", "continue"])}
    if script["ending"] == "continue":
        script["next"] = {"steps": steps[:1], "ending": chance.choice(["complete", "fail"])}
    return script


def _step(chance, depth, may_fail):
    kinds = ["activity", "activity", "local", "locals", "timer", *["child"] * (2 - 2 * depth)]
    step = {"kind": chance.choice(kinds), "caught": not may_fail or chance.random() < 0.4}
    step["attempts"] = chance.randint(1, 3)
    if step["kind"] == "child":
        return step | {"script": _script(chance, depth + 1), "attempts": chance.randint(1, 2)}
    mishaps = ["fail", "fail", "hang"] if step["kind"] == "activity" else ["fail"]
    step["mishaps"] = [chance.choice(mishaps) for _ in range(chance.randrange(3))]
    return step | {"through_timer": chance.random() < 0.7}


@activity.defn
async def act(name: str, mishaps: list[str]) -> None:
    info = activity.info()
    executed[info.workflow_run_id][name] += 1
    mishap = mishaps[info.attempt - 1] if info.attempt <= len(mishaps) else None
    if mishap in ("hang", "work"):
        activity.heartbeat({"row": 7})
        await asyncio.Future()
    if mishap:
        message, delay = f"{name} failed on attempt {info.attempt}", HOUR * (mishap == "wait")
        raise ApplicationError(message, type="Busy", next_retry_delay=delay or None)


@workflow.defn
class Scripted:
    messages = 0

    @workflow.signal
    def poke(self):
        self.messages += 1

    @workflow.update
    def change(self, fails: bool) -> None:
        self.messages += 1
        if fails:
            raise ApplicationError("the coupon has expired", type="Coupon")

    @workflow.run
    async def run(self, script: dict) -> None:
        expected = script.get("signals", 0) + len(script.get("updates", ()))
        await workflow.wait_condition(lambda: self.messages >= expected)
        workflow.upsert_memo({"steps": len(script["steps"]), "gone": None})
        for number, step in enumerate(script["steps"]):
            with suppress(*(ActivityError, ApplicationError, ChildWorkflowError) * step["caught"]):
                await self.take(f"step-{number}", step)
        match script["ending"]:
            case "fail":
                raise ApplicationError(f"gave up on attempt {workflow.info().attempt}", type="Quit")
            case "continue":
                workflow.continue_as_new(script["next"])
            case "child":
                await self.child("stuck", {"steps": [], "ending": "sleep"}, 1, abandon=True)
            case "sleep":
                await asyncio.sleep(HOUR.total_seconds())
            case "retry" | "work" as ending:
                last = "wait" if ending == "retry" else "work"
                mishaps = [*["fail"] * (STUCK_AT_ATTEMPT - 2), last]
                await self.activity("stuck", mishaps, 0, HOUR)

    async def take(self, name, step):
        match step["kind"]:
            case "timer":
                await asyncio.sleep(0.01)
            case "child":
                await self.child(name, step["script"], step["attempts"])
            case "activity":
                timeout = timedelta(seconds=1) if "hang" in step["mishaps"] else HOUR
                await self.activity(name, step["mishaps"], step["attempts"], timeout)
            case "local":
                await self.local(name, step["mishaps"], step)
            case "locals":
                both = [self.local(f"{name}-{n}", step["mishaps"][n:], step) for n in range(2)]
                await asyncio.gather(*both, return_exceptions=True)

    def activity(self, name, mishaps, attempts, timeout):
        return workflow.execute_activity(
            act, args=[name, mishaps], start_to_close_timeout=timeout, retry_policy=_retry(attempts)
        )

    def local(self, name, mishaps, step):
        return workflow.execute_local_activity(
            act,
            args=[name, mishaps],
            start_to_close_timeout=HOUR,
            retry_policy=_retry(step["attempts"]),
            local_retry_threshold=MOMENT / 10 if step["through_timer"] else HOUR,
        )

    def child(self, name, script, attempts, abandon=False):
        return workflow.execute_child_workflow(
            Scripted.run,
            script,
            id=f"{workflow.info().workflow_id}/{name}",
            retry_policy=_retry(attempts),
            task_timeout=timedelta(minutes=1),
            cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON
            if abandon
            else workflow.ChildWorkflowCancellationType.WAIT_CANCELLATION_COMPLETED,
        )


def _retry(attempts):
    return RetryPolicy(initial_interval=MOMENT, backoff_coefficient=1, maximum_attempts=attempts)


async def run_scripts(client, seeds):
    runner = UnsandboxedWorkflowRunner()
    async with Worker(
        client, task_queue=QUEUE, workflows=[Scripted], activities=[act], workflow_runner=runner
    ):
        last_runs = await asyncio.gather(*(_drive(client, seed) for seed in seeds))

    async def all_are_listed_as_closed():
        closed = {run.run_id async for run in client.list_workflows("CloseTime IS NOT NULL")}
        running = await client.count_workflows("ExecutionStatus = 'Running'")
        return not running.count and closed.issuperset(last_runs)

    await eventually(all_are_listed_as_closed)


async def _drive(client, seed):
    script = script_of(seed)
    handle = await client.start_workflow(
        Scripted.run,
        script,
        id=f"seed-{seed}",
        task_queue=QUEUE,
        memo={"gone": 1, "seed": seed},
        priority=Priority(priority_key=seed % 3 + 1),
        execution_timeout=HOUR * 3 * (seed % 2) or None,
        run_timeout=HOUR * 2 * (seed % 3) or None,
        task_timeout=timedelta(minutes=1),
    )
    for fails in script["updates"]:
        with suppress(WorkflowUpdateFailedError):
            await handle.execute_update(Scripted.change, fails)
    for _ in range(script["signals"]):
        await handle.signal(Scripted.poke)

    async def is_stuck():
        described = (await handle.describe()).raw_description
        if script["ending"] == "child":
            return any(c.run_id and "stuck" in c.workflow_id for c in described.pending_children)
        return executed[handle.result_run_id]["stuck"] == STUCK_AT_ATTEMPT - 1 and any(
            each.attempt == STUCK_AT_ATTEMPT or each.heartbeat_details.payloads
            for each in described.pending_activities
        )

    if stop := script.get("stop"):
        await eventually(is_stuck, 120)
        await (handle.cancel() if stop == "cancel" else handle.terminate(reason="enough"))
    with suppress(WorkflowFailureError):
        await handle.result()
    return (await handle.describe()).run_id
