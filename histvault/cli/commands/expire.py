"""The command `histvault expire`."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import Table, err, out, plural
from histvault.cli.plans import DESTRUCTIVE, agreed, finish_rewrite, print_runs, tell_scope

if TYPE_CHECKING:
    from histvault.storage.upkeep.expiry_plan import ExpiryPlan, RuleEffect

_ANY = "any"


@command(
    "expire",
    [
        click.option(
            "--accept-rules",
            is_flag=False,
            flag_value=_ANY,
            metavar="[ID]",
            help="Accept the rules; with an id, only those very rules.",
        ),
        click.option("--trust-clock", is_flag=True, help="Go by this machine's clock alone."),
    ],
    DESTRUCTIVE,
)
async def expire(
    call: Invocation, accept_rules: str | None, trust_clock: bool, yes: bool, dry_run: bool
) -> int:
    """Delete the runs that are older than their rule keeps them."""
    from histvault.runtime.audit import AuditLog
    from histvault.runtime.retries import JOB_RETRY_SECONDS, retry_budget
    from histvault.storage.opening import open_repository
    from histvault.storage.packs.rewriting import Rewritten
    from histvault.storage.upkeep import expiry
    from histvault.storage.upkeep.expiry_plan import effects_of, plan_expiry
    from histvault.storage.writing import prepare_to_write

    call.prepare_for_work()
    async with open_repository(call.settings) as repo:
        await tell_scope(repo, call.namespaces)
        plan = await plan_expiry(repo, call.namespaces, trust_clock=trust_clock)
        rules_id, runs, done = plan.policy.keeping_id, plan.days.total(), Rewritten()
        is_new = rules_id not in ("", repo.summary.accepted_rules)
        effects = await effects_of(repo, plan) if is_new or dry_run else []
        by_namespace = Counter[str]()
        for day, count in plan.days.items():
            by_namespace[day.namespace] += count
        _print_plan(call, plan, +by_namespace, effects)
        is_refused = (
            is_new
            and not dry_run
            and accept_rules not in (_ANY, rules_id)
            and (yes or bool(accept_rules))
        )
        if not (dry_run or is_refused) and (is_new or plan.days):
            verb = "Accept these rules, and expire" if is_new else "Expire"
            if not agreed(f"{verb} {plural(runs, 'run')} for good?", yes):
                return EXIT_FAILED
            with retry_budget(JOB_RETRY_SECONDS):
                await prepare_to_write(repo)
                if is_new:
                    await expiry.accept_rules(repo, plan, AuditLog(call.settings))
                await (expiring := expiry.Expiring(repo, plan, AuditLog(call.settings))).run()
            runs, done = expiring.runs, expiring.result
    figures = {
        "runs": 0 if is_refused else runs,
        "byNamespace": +by_namespace,
        "dryRun": dry_run,
        "held": plan.held,
        "rulesId": rules_id,
        "rules": effects,
    }
    code = finish_rewrite(
        call, figures, f"{plural(runs, 'run')}{' would be' * (dry_run or is_refused)} expired", done
    )
    if is_new and (dry_run or is_refused):
        err(
            f"{'Error: nothing was deleted. ' * is_refused}Nobody has accepted these rules. "
            f"Answer yes without --yes, or add --accept-rules={rules_id}."
        )
    if plan.unconfirmed:
        err(
            f"Error: {plural(plan.unconfirmed, 'more run')} would be expired by this machine's "
            "clock, but no recent run bears that clock out. If it is right, add --trust-clock."
        )
    return EXIT_FAILED if is_refused or plan.unconfirmed else code


def _print_plan(
    call: Invocation,
    plan: "ExpiryPlan",
    by_namespace: Counter[str],
    effects: "Sequence[RuleEffect]",
) -> None:
    if not plan.policy.keeping_id:
        err("No rule in these settings has `keep`, so nothing expires.")
    elif call.output == "text" and effects:
        Table("Rule", "Keep", "Matches", "PastKeep", "").add(
            (
                each.rule or "none",
                each.keep,
                each.matches,
                each.past_keep,
                "matches nothing" * bool(each.rule and not each.matches),
            )
            for each in effects
        )
        out()
    if call.output == "text":
        print_runs(
            ((*run.key, run.workflow_type, run.close_time) for run in plan.examples), by_namespace
        )
    for name, runs in plan.held.items():
        err(f"The hold {name!r} keeps {plural(runs, 'run')} past their time.")
    if plan.never_archived:
        err(f"The records of {plural(plan.never_archived, 'skipped or lost run')} go too.")
