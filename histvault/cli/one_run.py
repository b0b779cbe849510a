"""The options of the commands that read one run."""

import click

from histvault.cli import options

ONE_RUN = [*options.run_options(required=True), *options.NAMESPACES]
DECODING = [
    click.option("--decode", is_flag=True, help="Decode through the codec server."),
    *options.CODEC,
]
