import io

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from temporalio.api.export.v1 import WorkflowExecutions
from temporalio.api.history.v1 import History

from histvault.errors import Damaged, NewerFormat
from histvault.model.runs import Namespace, RunKey
from histvault.storage import layout
from histvault.storage.packs.builder import PackBuilder
from histvault.storage.packs.format import Entry
from histvault.storage.packs.reader import Pack, PackRef
from tests.support import NOON, made_up_history, made_up_key

# Some are repeated until they fill frames, or need one of their own.
histories = st.builds(
    lambda data, times: data * times, st.binary(), st.sampled_from([1, 1, 3000, 40_000])
)
runs = st.lists(st.tuples(st.text(), histories), max_size=12)


def write(runs):
    builder = PackBuilder(Namespace("shop", "id", None, "1.31.0"))
    for name, history in runs:
        builder.add(Entry(workflow_id=name, run_id="r", close_time=NOON, archived_at=NOON), history)
    return builder.finish()[1]


def read(data):
    pack = Pack(PackRef(None, "p", len(data)), data)
    return [(key.workflow_id, each) for key, each in zip(pack.keys, pack.histories(), strict=True)]


@given(runs)
def test_what_is_written_reads_back(runs):
    assert read(write(runs)) == runs


@given(runs, st.data())
def test_damage_never_gives_a_wrong_history(runs, data):
    damaged = bytearray(write(runs))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        found = read(bytes(damaged))
    except (Damaged, NewerFormat):
        return
    assert all(
        run in (original, (original[0], None)) for run, original in zip(found, runs, strict=True)
    )


@given(runs, st.data())
def test_a_cut_pack_is_damaged(runs, data):
    whole = write(runs)
    with pytest.raises(Damaged):
        read(whole[: data.draw(st.integers(0, len(whole) - 1))])


def test_plain_zstd_turns_a_pack_into_a_cloud_export_file():
    originals = [made_up_history(made_up_key(n), padding=b"x" * n * 9000) for n in range(40)]
    data = write(("id", history) for history in originals)
    plain = (
        zstandard.ZstdDecompressor().stream_reader(io.BytesIO(data), read_across_frames=True).read()
    )
    exported = [item.history for item in WorkflowExecutions.FromString(plain).items]
    assert exported == list(map(History.FromString, originals))


def test_a_newer_format_is_refused_by_name():
    data = write([])
    with pytest.raises(NewerFormat, match=r"pack p has format version 2.*Upgrade"):
        read(data[:-12] + b"\x02" + data[-11:])


@given(st.text(min_size=1, max_size=400))
def test_any_namespace_makes_one_short_path_segment(namespace):
    name = layout.new_pack_name(layout.Day(namespace, NOON.date()))
    assert layout.is_pack(name) and layout.date_of(name) == NOON.date()
    assert max(map(len, name.split("/"))) < 200 and name.isascii()


def test_digests_tell_apart_keys_that_join_to_the_same_text():
    assert RunKey("a", "1:bc", "d").digest != RunKey("a1:b", "c", "d").digest
