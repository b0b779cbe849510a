"""A catalog in one OpenSearch index."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
from more_itertools import chunked

from histvault.errors import BadInput, BriefOutage, CatalogLost, Outage, ServiceError
from histvault.filters.fields import CLOSE_TIME, IS_ARCHIVED, IS_ERASED, in_namespaces
from histvault.filters.tree import Exists, Field, Filter, Order, all_of
from histvault.model.record import Record
from histvault.model.times import EPOCH, MILLISECOND
from histvault.runtime.retries import retry_outages
from histvault.settings import Settings
from histvault.storage.catalogs import base
from histvault.storage.catalogs import opensearch_schema as schema
from histvault.storage.catalogs.base import Conflict, Identity, Page, Rejected, Stored, Tally, Write
from histvault.storage.catalogs.opensearch_client import (
    NO_INDEX,
    SEARCH_OPTIONS,
    OpenSearchClient,
    RequestFailed,
    reason_of,
)
from histvault.storage.catalogs.opensearch_metadata import MetadataIndex

_QUEUE = "unsealed"
_MAX_BULK_BYTES = 8 * 1024 * 1024
_MAX_IDS = 10_000
_CREATE = b'{"create":{"_id":"%b"}}\n%b\n'
_DELETE = b'{"delete":{"_id":"%b","if_seq_no":%d,"if_primary_term":%d}}\n'
_REPLACE = b'{"index":{"_id":"%b","if_seq_no":%d,"if_primary_term":%d}}\n%b\n'


class _Hit(
    msgspec.Struct,
    rename={"source": "_source", "id": "_id", "seq_no": "_seq_no", "term": "_primary_term"},
):
    """Decoding straight into records takes half as long as going through dictionaries."""

    id: str
    source: Record | None = None
    seq_no: int = 0
    term: int = 0
    sort: list[Any] = []
    error: dict[str, Any] | None = None


class _Hits(msgspec.Struct):
    # A search has the one, and a multi-get the other.
    hits: list[_Hit] = []
    docs: list[_Hit] = []


class _SearchReply(msgspec.Struct):
    hits: _Hits


class OpenSearchCatalog(base.Catalog):
    """A catalog in the OpenSearch index that `identity` first finds behind the alias.

    Version tokens repeat across indices, so every request goes through a second alias that only
    this one index ever has. Once the index is replaced, they all fail instead of matching by luck.
    """

    def __init__(self, url: str, settings: Settings) -> None:
        self._client = OpenSearchClient(url, settings)
        self._alias, self._shards = settings.index, settings.opensearch_shards
        self._own_alias = ""
        self._mappings: dict[str, Any] = {}
        self._metadata = MetadataIndex(self._client, f"{self._alias}-checkpoints")
        self.location = f"{self._client.address}/{self._alias}"

    @property
    def server_date(self) -> str | None:
        return self._client.date

    async def _request(self, method: str, path: str, body: Any = None, **params: Any) -> Any:
        return await retry_outages(lambda: self._once(method, path, body, **params))

    async def _once(self, method: str, path: str, body: Any = None, **params: Any) -> Any:
        try:
            return await self._client.request(method, f"/{self._own_alias}/{path}", body, **params)
        except RequestFailed as error:
            if error.kind == NO_INDEX:
                raise self._lost() from None
            raise

    def _lost(self) -> CatalogLost:
        return CatalogLost(f"The catalog {self.location} is gone. Run `histvault rebuild`.")

    async def identity(self) -> Identity | None:
        path = f"/{self._own_alias or self._alias}/_mapping"
        try:
            found = await retry_outages(lambda: self._client.request("GET", path))
        except RequestFailed as error:
            if error.kind != NO_INDEX:
                raise
            if self._own_alias:
                raise self._lost() from None
            return None
        self._mappings = next(iter(found.values()))["mappings"] if len(found) == 1 else {}
        meta = self._mappings.get("_meta", {})
        if "archiveId" not in meta:
            raise CatalogLost(
                f"{self.location} is not a histvault catalog. Choose another `index`."
            )
        base.check_schema_version(meta["schemaVersion"], schema.SCHEMA_VERSION, self.location)
        self._metadata.owner = self._own_alias = meta["ownAlias"]
        return msgspec.convert(meta | {"catalogId": self._own_alias}, Identity)

    def _meta(self, identity: Identity, own_alias: str) -> dict[str, Any]:
        return {
            **msgspec.to_builtins(identity),
            "schemaVersion": schema.SCHEMA_VERSION,
            "ownAlias": own_alias,
        }

    async def create(self, identity: Identity) -> None:
        index = f"{self._alias}-records-{secrets.token_hex(4)}"
        body = schema.index_body(self._shards)
        body["mappings"]["_meta"] = self._meta(identity, f"{index}-own")
        body["aliases"] = {
            # OpenSearch allows an alias one write index, which settles a race between creators.
            self._alias: {"is_write_index": True},
            f"{index}-own": {},
            f"{self._alias}-archived": {"filter": schema.query_of(IS_ARCHIVED)},
        }
        try:
            await self._client.create_index(index, body)
        except (ServiceError, RequestFailed):
            if await self.identity() is None:
                raise

    async def set_identity(self, identity: Identity) -> None:
        await self._request("PUT", "_mapping", {"_meta": self._meta(identity, self._own_alias)})

    async def upgrade(self) -> None:
        meta = self._mappings["_meta"]
        if missing := schema.missing_properties(self._mappings):
            await self._request("PUT", "_mapping", {"properties": missing})
        if meta["schemaVersion"] < schema.SCHEMA_VERSION:
            await self.set_identity(msgspec.convert(meta, Identity))

    async def get(self, digests: Collection[str]) -> dict[str, Stored]:
        async def get(ids: list[str]) -> dict[str, Stored]:
            found = {}
            for hit in (await self._once("POST", "_mget", {"ids": ids}, into=_Hits)).docs:
                self._check_item(hit.error)
                if hit.source:
                    found[hit.id] = Stored(hit.source, (hit.seq_no, hit.term))
            return found

        found: dict[str, Stored] = {}
        ids = list(digests)
        for start in range(0, len(ids), base.PAGE_SIZE):
            chunk = ids[start : start + base.PAGE_SIZE]
            found |= await retry_outages(partial(get, chunk))
        return found

    def _check_item(self, error: dict[str, Any] | None, status: int = 503) -> None:
        if error:
            if error.get("type") == NO_INDEX:
                raise self._lost()
            raise self._client.failure(status, error)

    async def swap(self, writes: Sequence[Write]) -> list[Stored | Conflict | Rejected]:
        results: list[Stored | Conflict | Rejected] = []
        body = bytearray()
        for number, (digest, replaces, record) in enumerate(writes, 1):
            if replaces:
                body += _REPLACE % (digest.encode(), *replaces.version, schema.document(record))
            else:
                body += _CREATE % (digest.encode(), schema.document(record))
            if len(body) >= _MAX_BULK_BYTES or number == len(writes):
                results += await self._bulk(bytes(body), writes[len(results) : number])
                body.clear()
        return results

    async def _bulk(
        self, body: bytes, writes: Sequence[Write]
    ) -> list[Stored | Conflict | Rejected]:
        async def attempt() -> list[Stored | Conflict | Rejected]:
            results: list[Stored | Conflict | Rejected] = []
            reply = await self._once("POST", "_bulk", body, require_alias="true")
            for write, item in zip(writes, reply["items"], strict=True):
                (outcome,) = item.values()
                if outcome["status"] == 409:
                    results.append(Conflict())
                elif outcome["status"] == 400:
                    results.append(Rejected(reason_of(outcome["error"])))
                else:
                    self._check_item(outcome.get("error"), outcome["status"])
                    version = outcome["_seq_no"], outcome["_primary_term"]
                    results.append(Stored(write.record, version))
            return results

        return await retry_outages(attempt, "catalog")

    async def delete(self, stored: Mapping[str, Stored]) -> None:
        async def attempt() -> None:
            for item in (await self._once("POST", "_bulk", body, require_alias="true"))["items"]:
                if (outcome := item["delete"])["status"] != 409:
                    self._check_item(outcome.get("error"), outcome["status"])

        if body := b"".join(
            _DELETE % (digest.encode(), *each.version) for digest, each in stored.items()
        ):
            await retry_outages(attempt, "catalog")

    async def refresh(self) -> None:
        async def attempt() -> None:
            if (await self._once("POST", "_refresh"))["_shards"]["failed"]:
                raise BriefOutage(self._client.service, "a shard could not be refreshed")

        await retry_outages(attempt)

    async def _search(self, where: Filter, into: Any = dict, **body: Any) -> Any:
        body = {"query": schema.query_of(where), "track_total_hits": False, **body}
        return await self._request("POST", "_search", body, into=into, **SEARCH_OPTIONS)

    async def search(
        self, where: Filter, order: Sequence[Order], limit: int, after: list[Any] | None = None
    ) -> Page:
        # With hit counting off, OpenSearch takes a shortcut past records that lack the sort field.
        paging: dict[str, Any] = (
            {} if after is None else {"search_after": after, "track_total_hits": 1}
        )
        sort = [schema.sort_clause(each) for each in order]
        try:
            hits = (
                await self._search(where, _SearchReply, size=limit, sort=sort, **paging)
            ).hits.hits
        except RequestFailed as error:
            raise BadInput(f"This search or its cursor cannot be used. {error}") from None
        records = [hit.source for hit in hits]
        return Page(records, hits[-1].sort if len(hits) == limit else None)

    async def count(self, where: Filter) -> int:
        return int(
            (await self._search(where, size=0, track_total_hits=True))["hits"]["total"]["value"]
        )

    async def tally(self, where: Filter, group_by: Sequence[Field]) -> list[Tally]:
        earliest = {"earliest": {"min": {"field": CLOSE_TIME.name}}}
        sources = [
            {str(number): {"terms": {"field": schema.path_of(field), "missing_bucket": True}}}
            for number, field in enumerate(group_by)
        ]
        composite = {"sources": sources, "size": base.PAGE_SIZE}
        tallies = []
        while True:
            aggs = {"groups": {"composite": composite, "aggs": earliest}}
            groups = (await self._search(where, size=0, aggs=aggs))["aggregations"]["groups"]
            for bucket in groups["buckets"]:
                group = tuple(bucket["key"][str(number)] for number in range(len(group_by)))
                tallies.append(_tally(group, bucket["doc_count"], bucket))
            if len(groups["buckets"]) < base.PAGE_SIZE:
                return tallies
            composite["after"] = groups["after_key"]

    async def attributes(self, namespaces: Collection[str] | None = None) -> list[Field]:
        (index,) = (await self._request("GET", "_mapping")).values()
        mapped = schema.mapped_attributes(index["mappings"])
        if namespaces is None or not mapped:
            return mapped
        filters = {"filters": {"filters": [schema.query_of(Exists(field)) for field in mapped]}}
        reply = await self._search(
            all_of(in_namespaces(namespaces)), size=0, aggs={"used": filters}
        )
        buckets = reply["aggregations"]["used"]["buckets"]
        return [field for field, bucket in zip(mapped, buckets, strict=True) if bucket["doc_count"]]

    async def change_token(self) -> str:
        numbers = await self._request(
            "GET", "_stats/docs", level="shards", filter_path="indices.*.shards.*.seq_no"
        )
        positions = sorted(
            (index, shard, copy["seq_no"]["max_seq_no"], copy["seq_no"]["local_checkpoint"])
            for index, stats in numbers.get("indices", {}).items()
            for shard, copies in stats["shards"].items()
            for copy in copies
        )
        if not positions:
            raise Outage(self._client.service, "no shard of the catalog answered")
        return repr(positions)

    async def metadata_of(self, names: Sequence[str]) -> list[bytes | None]:
        return await self._metadata.get(names)

    async def set_metadata(self, name: str, value: bytes) -> None:
        await self._metadata.set({name: value})

    async def enqueue(self, items: Mapping[str, bytes]) -> None:
        await self._metadata.set(items, _QUEUE)

    async def queued(self) -> dict[str, bytes]:
        return await self._metadata.group(_QUEUE, base.QUEUE_PAGE_SIZE)

    async def dequeue(self, names: Collection[str]) -> None:
        await self._metadata.delete(names, _QUEUE)

    async def erased(self) -> dict[str, str]:
        # A scroll, since ordering these by their ids would load every id into OpenSearch's heap.
        body = {"query": schema.query_of(IS_ERASED), "size": base.PAGE_SIZE, "sort": "_doc"}
        reply = await self._request("POST", "_search", body, scroll="1m", **SEARCH_OPTIONS)
        found: dict[str, str] = {}
        while hits := reply["hits"]["hits"]:
            found |= {hit["_id"]: hit["_source"]["namespace"] for hit in hits}
            scroll = {"scroll_id": reply["_scroll_id"], "scroll": "1m"}
            reply = await self._client.request("POST", "/_search/scroll", scroll)
            if reply["_shards"]["failed"]:
                raise Outage(self._client.service, "a shard failed while erased runs were listed")
        return found

    async def has_erased(self, digests: Collection[str]) -> bool:
        await self.refresh()
        for ids in chunked(digests, _MAX_IDS):
            query = {"bool": {"filter": [schema.query_of(IS_ERASED), {"ids": {"values": ids}}]}}
            reply = await self._request(
                "POST", "_search", {"query": query, "size": 0}, **SEARCH_OPTIONS
            )
            if reply["hits"]["total"]["value"]:
                return True
        return False

    async def scrub(self) -> None:
        """Old documents leave the disk when OpenSearch next merges their segments."""
        await self.refresh()

    async def close(self) -> None:
        await self._client.close()


def _tally(group: tuple[Any, ...], count: int, aggregations: dict[str, Any]) -> Tally:
    millis = aggregations["earliest"]["value"]
    return Tally(group, count, None if millis is None else EPOCH + millis * MILLISECOND)
