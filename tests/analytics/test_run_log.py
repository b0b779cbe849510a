import secrets
import shutil

import pytest
import sqlalchemy as sa

from dev.processes import eventually
from dev.stack.servers import USER, Postgres
from tests.support import quick_runs


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")).running(grace_seconds=20) as server:
        yield server
    shutil.rmtree(server.work_dir)


class Database:
    def __init__(self, url, schema=""):
        self.url, self.schema, self.table = url, schema, f"runs_{secrets.token_hex(3)}"

    def entry(self, more=""):
        return f'[[run_logs]]\nname = "team"\nurl = "{self.url}"\nschema = "{self.schema}"\ntable = "{self.table}"\n{more}'

    def execute(self, statement):
        engine = sa.create_engine(
            self.url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool
        )
        with engine.begin() as database:
            result = database.execute(sa.text(statement))
            return result.returns_rows and sorted(map(tuple, result))

    def rows(self, columns, where="true"):
        return self.execute(f"SELECT {columns} FROM {self.table} WHERE {where}")


@pytest.fixture
def in_postgres(postgres):
    return Database(f"postgresql://{USER}@{postgres.address}/postgres", "public")


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    return (
        Database(f"sqlite:///{tmp_path}/team.db")
        if request.param == "sqlite"
        else request.getfixturevalue("in_postgres")
    )


async def test_end_rows_are_written_once_with_activities_and_without_children(
    embedded, zoo, database
):
    embedded.configure(database.entry("children = false\nactivities = true"))
    assert f"{database.table} (" in (await embedded.run("runlog", "ddl", "team")).out
    await embedded.run("runlog", "create", "team")
    await embedded.run("archive", "-n", zoo.namespace)
    await embedded.drop_catalog()
    await embedded.run("rebuild")
    await embedded.run("runlog", "sync", "team")
    parents = sorted((run.run_id, run.status.name) for run in await zoo.runs() if not run.parent_id)
    assert database.rows("run_id, status", "scheduled_event_id = 0") == parents
    of_busy = database.rows(
        "activity_type, attempt", "workflow_id = 'busy' AND scheduled_event_id > 0"
    )
    assert of_busy == [("flaky", 3), ("nap", 1), ("nap", 1), ("nap", 1)]


async def test_a_new_table_is_filled_but_rows_that_the_team_deleted_stay_gone(
    embedded, client, database
):
    embedded.configure(database.entry())
    await quick_runs(client, 3)
    await embedded.archive(client.namespace)
    for _ in range(2):
        database.execute(f"DROP TABLE IF EXISTS {database.table}")
        await embedded.run("runlog", "create", "team")
        await embedded.run("runlog", "sync", "team")
        assert len(database.rows("run_id")) == 3
    database.execute(f"DELETE FROM {database.table} WHERE workflow_id = 'run-0'")
    await embedded.run("runlog", "sync", "team")
    assert database.rows("workflow_id") == [("run-1",), ("run-2",)]


@pytest.mark.parametrize(
    ("url", "more", "cause"),
    [
        ("jdbc:postgresql://me:hunter2@127.0.0.1:1/ops", "", "URL such as"),
        ("mysql://me:hunter2@127.0.0.1:1/ops", "", "driver MySQLdb"),
        ("sqlite://", Database("sqlite://").entry(), "same name"),
    ],
    ids=["url", "driver", "name"],
)
async def test_a_bad_entry_is_named_without_its_password(embedded, url, more, cause):
    embedded.configure(Database(url).entry(more))
    said = (await embedded.run("runlog", "ddl", "team", code=2)).err
    assert cause in said and "hunter2" not in said


async def test_rows_at_start_while_running_and_at_the_end(embedded, client, database):
    embedded.configure(database.entry('at_start = true\nevery = "1s"'))
    await embedded.run("runlog", "create", "team")
    with embedded.service("archive", "--follow", "-n", client.namespace) as follower:
        await follower.ready()
        handle = await client.start_workflow("Wait", id="slow", task_queue="nobody")
        (first,) = await eventually(lambda: database.rows("status, written_at"))
        assert first[0] == "RUNNING"
        await eventually(lambda: database.rows("status, written_at") > [first])
        await handle.terminate()
        await eventually(lambda: database.rows("status", "is_final") == [("TERMINATED",)])
    assert len(database.rows("status")) == 1


async def test_an_outage_of_the_database_neither_stops_archiving_nor_loses_rows(
    site, client, postgres, in_postgres
):
    site.configure(in_postgres.entry())
    await site.run("runlog", "create", "team")
    postgres.stop()
    try:
        with site.service("archive", "--follow", "-n", client.namespace) as follower:
            await follower.ready()
            await quick_runs(client, 5)
            await eventually(
                lambda: follower.metrics().get("archival_workflows_archived_total") == 5
            )
            await eventually(lambda: follower.logged("the run log is behind"))
    finally:
        postgres.start()
        postgres.wait_until_ready()
    with site.service("archive", "--follow", "-n", client.namespace):
        await eventually(lambda: len(in_postgres.rows("run_id")) == 5)
