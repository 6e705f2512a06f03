"""The arguments of an engine's managers, of which it makes a new one with each new cache."""

import dataclasses
import os

import jaxattn as ja


@dataclasses.dataclass
class Storage:
    """`model_id` is `None` once the weights have been replaced by some that have no name."""

    spec: ja.CacheSpec
    host_bytes: int
    model_id: str | None
    disk_path: str | os.PathLike[str] | None
    disk_bytes: int

    def __post_init__(self) -> None:
        self._first_id = self.model_id
        if isinstance(self.disk_path, str | os.PathLike) and os.fspath(self.disk_path):
            self.disk_path = os.path.abspath(self.disk_path)  # The working folder may change.

    @property
    def on_disk(self) -> bool:
        return self.disk_path is not None and self.model_id is not None

    def new_manager(self) -> ja.CacheManager:
        manager = ja.CacheManager(
            self.spec,
            host_bytes=self.host_bytes,
            model_id=self._first_id,
            disk_path=self.disk_path,
            disk_bytes=self.disk_bytes,
        )
        if self.model_id != self._first_id:
            manager.drop_reusable(model_id=self.model_id)
        return manager
