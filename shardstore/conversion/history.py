"""What a store's earlier conversions mean for a new one."""

from collections.abc import Sequence
from typing import Any

from ..errors import SourceError
from ..files import Folder
from ..sources.find import Source
from ..store.manifest import Manifest
from ..store.records import read_conversion
from .fingerprint import Known, is_unchanged


class History:
    """The conversions that made a store."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._conversions = [read_conversion(folder, reference) for reference in manifest.records]
        self._taken = [taken for conversion in self._conversions for taken in conversion.sources]

    def new_sources(self, sources: Sequence[Source]) -> list[Source]:
        """Return the sources that an append should take. One that failed before is tried again."""
        known, new = Known([taken for taken in self._taken if not taken.error]), []
        for source in sources:
            taken = known.find(source)
            if taken is None:
                new.append(source)
            elif not is_unchanged(source, taken):
                raise SourceError(
                    f"{source.name}: it has changed since it went into {self._folder.url}, and appending it again "
                    "could repeat samples. Convert everything anew with overwrite=True (--overwrite), or leave it out."
                )
        return new

    def difference(self, sources: Sequence[Source], options: dict[str, Any], skip_errors: bool) -> str | None:
        """Say why converting these sources would not give this store. None if it would."""
        if sum(taken.samples for taken in self._taken) != self._manifest.samples or not self._conversions:
            return "it holds samples from a Writer"
        for conversion in self._conversions:
            for name, value in options.items():
                if (before := conversion.options.get(name)) != value:
                    return "its transform was another" if name == "transform" else f"it was made with {name}={before!r}"
        known, matched = Known(self._taken), []
        for source in sources:
            taken = known.find(source)
            if taken is None:
                return f"{source.name} is not in it"
            if not is_unchanged(source, taken):
                return f"{source.name} has changed since"
            if taken.error and not skip_errors:
                return f"{source.name} was skipped"
            matched.append(taken)
        held = [taken for taken in self._taken if not taken.error]
        if extra := set(held) - set(matched):
            return f"it also holds {min(extra).key}"
        return None if held == [taken for taken in matched if not taken.error] else "its sources came in another order"
