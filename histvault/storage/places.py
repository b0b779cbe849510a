"""Telling the catalog's own stores from copies of them, which hold the very same bytes."""

import msgspec

from histvault.errors import BadInput
from histvault.storage.marker import is_id_of_copy
from histvault.storage.repository import Repository

# By store id: the fingerprint at each location where the store has been met.
_Places = dict[str, dict[str, str]]


def _name(repo: Repository) -> str:
    # A data folder that is copied whole is an archive of its own.
    return f"places/{repo.catalog.file_path}"


async def _load(repo: Repository) -> _Places:
    return msgspec.json.decode(await repo.catalog.metadata(_name(repo)) or b"{}", type=_Places)


async def require_known_places(repo: Repository) -> None:
    """A store at a new location must be the known one under another address, or moved whole."""
    places, main = await _load(repo), repo.stores["default"]
    # A copy that `histvault copy` keeps has an id of its own.
    is_stranger = main.id not in places and (repo.is_copy or any(map(is_id_of_copy, places)))
    for store in repo.stores_in_use:
        known = places.get(store.id)
        if is_stranger or (
            known
            and store.location not in known
            and await store.fingerprint() not in known.values()
        ):
            before = ", ".join(known or [location for each in places.values() for location in each])
            raise BadInput(
                f"The catalog {repo.catalog.location} serves the store "
                f"{before or 'of the original'}, and {store.location} is a copy of that, so runs "
                "would go into only one of them. Check the settings. If it is to take the "
                "other's place, run `histvault rebuild`."
            )


async def remember_places(repo: Repository, *, afresh: bool = False) -> None:
    before = await _load(repo)
    places = {} if afresh else {store_id: dict(known) for store_id, known in before.items()}
    for store in repo.stores_in_use:
        if store.location not in places.setdefault(store.id, {}):
            places[store.id][store.location] = await store.fingerprint()
    if places != before:
        await repo.catalog.set_metadata(_name(repo), msgspec.json.encode(places))
