"""What a store's earlier conversions mean for a new one."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from ..errors import SourceError
from ..files import Folder
from ..sources.find import Source
from ..store.manifest import Manifest
from ..store.records import Skipped, read_conversion
from .fingerprint import Known, is_unchanged


class History:
    """The conversions that made a store."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._conversions = [read_conversion(folder, reference) for reference in manifest.records]
        self._taken = [taken for conversion in self._conversions for taken in conversion.sources]

    def made_from(self, keys: Container[str]) -> bool:
        """Whether any of these sources is in the store."""
        return any(taken.key in keys for taken in self._taken)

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
                    "could repeat samples. Leave it out, give it another name if it is all new data, or convert all "
                    "the store's sources anew with overwrite=True (--overwrite)."
                )
        return new

    def failed(self) -> list[Skipped]:
        """Return the sources that could not be read when they were last tried."""
        latest = {taken.key: taken for taken in self._taken}
        return [Skipped(taken.key, taken.error) for taken in latest.values() if taken.error]

    def other_split(self, split: str | None, *, adding: bool) -> str | None:
        """Return a warning if the store's samples were split in another way."""
        before = [conversion.options["split"] for conversion in self._conversions]
        if not before or split in before:
            return None
        if not adding:
            return (
                f"Its sources went in with split={before[-1]!r}, and an append does not convert them again. "
                f"For split={split!r}, pass overwrite=True (--overwrite) instead."
            )
        return f"The store's earlier sources had split={before[-1]!r}, and these have split={split!r}."

    def other_option(self, options: dict[str, Any]) -> str | None:
        """Name one of these options that the store was not made with."""
        for conversion in self._conversions:
            for name, value in options.items():
                if (before := conversion.options.get(name)) != value:
                    return "its transform was another" if name == "transform" else f"it was made with {name}={before!r}"
        return None

    def can_append(self, sources: Sequence[Source], options: dict[str, Any]) -> bool:
        """Whether an append would add some of these sources, as samples like those that are there."""
        try:
            return not self.other_option(options) and bool(self.new_sources(sources))
        except SourceError:
            return False

    def difference(
        self, sources: Sequence[Source], options: dict[str, Any], retry: Callable[[str], bool]
    ) -> str | None:
        """Say why converting these sources would not give this store. None if it would. `retry` judges an error."""
        if sum(taken.samples for taken in self._taken) != self._manifest.samples or not self._conversions:
            return "it holds samples from a Writer"
        if other := self.other_option(options):
            return other
        known, matched = Known(self._taken), []
        for source in sources:
            taken = known.find(source)
            if taken is None:
                return f"{source.name} is not in it"
            if not is_unchanged(source, taken):
                return f"{source.name} has changed since"
            if taken.error and retry(taken.error):
                return f"{source.name} was skipped"
            matched.append(taken)
        held = [taken for taken in self._taken if not taken.error]
        if extra := set(held) - set(matched):
            return f"it also holds {min(extra).key}"
        return None if held == [taken for taken in matched if not taken.error] else "its sources came in another order"
