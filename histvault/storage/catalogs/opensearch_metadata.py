"""The index beside the records that holds a catalog's metadata."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from histvault.runtime.retries import retry_outages
from histvault.storage.catalogs.opensearch_client import (
    NO_INDEX,
    SEARCH_OPTIONS,
    OpenSearchClient,
    RequestFailed,
)


class MetadataIndex:
    """Named items of text. Those of a group share their routing, which alone is searchable."""

    def __init__(self, client: OpenSearchClient, index: str) -> None:
        self._client, self._index, self._path = client, index, f"/{index}"
        self._exists = False
        # The index of records. It is part of each id, so that a new one starts without old items.
        self.owner = ""

    def _id(self, name: str) -> str:
        return hashlib.sha256(f"{self.owner}/{name}".encode()).hexdigest()

    async def get(self, names: Sequence[str]) -> list[bytes | None]:
        async def attempt() -> list[bytes | None]:
            ids = {"ids": list(map(self._id, names))}
            reply = await self._client.request("POST", f"{self._path}/_mget", ids)
            for error in filter(None, (item.get("error") for item in reply["docs"])):
                # The first item creates the index.
                if error.get("type") != NO_INDEX:
                    raise self._client.failure(503, error)
            sources = (item.get("_source") for item in reply["docs"])
            return [source and source["value"].encode() for source in sources]

        return await retry_outages(attempt) if names else []

    async def set(self, items: Mapping[str, bytes], group: str = "") -> None:
        lines: list[Any] = []
        for name, value in items.items():
            lines += [{"index": self._place(name, group)}, {"name": name, "value": value.decode()}]
        await self._bulk(lines)

    async def delete(self, names: Collection[str], group: str) -> None:
        await self._bulk([{"delete": self._place(name, group)} for name in names])

    async def group(self, group: str, limit: int) -> dict[str, bytes]:
        async def attempt() -> dict[str, bytes]:
            body = {"query": {"term": {"_routing": self._id(group)}}, "size": limit}
            await self._client.request("POST", f"{self._path}/_refresh", ignore_unavailable="true")
            options = {"ignore_unavailable": "true", **SEARCH_OPTIONS}
            reply = await self._client.request("POST", f"{self._path}/_search", body, **options)
            sources = (hit["_source"] for hit in reply["hits"]["hits"])
            return {source["name"]: source["value"].encode() for source in sources}

        return await retry_outages(attempt)

    def _place(self, name: str, group: str) -> dict[str, str]:
        return {"_id": self._id(name)} | ({"routing": self._id(group)} if group else {})

    async def _create_if_missing(self) -> None:
        """It asks first, since a role that writes to an archive need not create indices."""
        if await self._client.request("GET", f"{self._path}/_mapping", ignore_unavailable="true"):
            return
        body = {"settings": {"number_of_shards": 1}, "mappings": {"enabled": False}}
        try:
            await self._client.create_index(self._index, body)
        except RequestFailed as error:
            if error.kind != "resource_already_exists_exception":
                raise

    async def _bulk(self, lines: list[Any]) -> None:
        async def attempt() -> None:
            if not self._exists:
                await self._create_if_missing()
                self._exists = True
            encoded = msgspec.json.Encoder().encode_lines(lines)
            for item in (await self._client.request("POST", f"{self._path}/_bulk", encoded))[
                "items"
            ]:
                (outcome,) = item.values()
                if "error" in outcome:
                    raise self._client.failure(outcome["status"], outcome["error"])

        if lines:
            await retry_outages(attempt, "catalog")
