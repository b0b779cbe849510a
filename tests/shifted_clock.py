"""The command, with its clock ahead by the seconds in its first argument."""

import sys
from datetime import UTC, datetime, timedelta

from histvault.model import times

shift = timedelta(seconds=float(sys.argv.pop(1)))
times.now = lambda: datetime.now(UTC) + shift

from histvault.cli import main  # noqa: E402

main()
