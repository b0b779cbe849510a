import secrets

import pytest

from dev.soak.run import Soak


@pytest.mark.timeout(600)
async def test_no_run_is_lost_or_doubled_through_the_first_few_faults(stack, tmp_path):
    report = await Soak(stack, f"soak-{secrets.token_hex(4)}", tmp_path).run(runs=300, faults=4)
    assert report.passed, report
    assert len(report.faults) == 4 and report.started >= 300
