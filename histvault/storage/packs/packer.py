"""Adding runs to the archive."""

from typing import Self

from histvault.storage.packs.rewriting import Group, rewrite
from histvault.storage.packs.writer import PackWriter


class Packer(PackWriter):
    """The context in which runs are added to the archive.

    When it ends well they are durable, and any that was erased meanwhile has been purged.
    """

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        if failure is None:
            await self.finish()

    async def finish(self) -> None:
        await self.flush()
        for ref in self.tainted:
            await rewrite(self._repo, [Group([ref], ref.store)], "erased")
