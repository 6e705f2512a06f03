"""The arguments of an engine's managers, of which it makes a new one with each new cache."""

import dataclasses
import functools
import logging
import os
from typing import Any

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
        self._first_id, self._made, self._opened = self.model_id, False, False
        if isinstance(self.disk_path, str | os.PathLike) and os.fspath(self.disk_path):
            self.disk_path = os.path.abspath(self.disk_path)  # The working folder may change.

    @property
    def on_disk(self) -> bool:
        return self._opened and self.model_id is not None

    def new_manager(self) -> ja.CacheManager:
        """Only the first can fail for its folder. An engine must be able to start anew."""
        make = functools.partial(ja.CacheManager, self.spec, host_bytes=self.host_bytes)
        try:
            disk: Any = {"disk_path": self.disk_path, "disk_bytes": self.disk_bytes}
            manager = make(model_id=self._first_id, **disk)
            self._made, self._opened = True, self.disk_path is not None
        except ValueError as error:
            if not self._made:
                raise
            logging.getLogger("jaxattn").warning("The disk tier is not used for now: %s", error)
            manager, self._opened = make(), False
        if self.model_id != self._first_id:
            manager.drop_reusable(model_id=self.model_id)
        return manager
