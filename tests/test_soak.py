import secrets

import pytest

from dev.soak import Soak


@pytest.mark.timeout(600)
async def test_no_run_is_lost_or_doubled_through_one_fault_of_each_kind(stack, tmp_path):
    report = await Soak(stack, f"soak-{secrets.token_hex(4)}", tmp_path).run(runs=300, faults=7)
    assert report.passed, report
    assert len(report.faults) == 7 and report.started >= 300
