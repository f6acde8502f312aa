"""A dictionary with a size limit, for every cache that user input can grow."""


class BoundedCache[K, V](dict[K, V]):
    """A dictionary that evicts its oldest entries when `put` takes its total size above `max_size`.

    Reads are plain dictionary reads, so they cost the hot path nothing extra. Threads may share it without a lock: a
    race only evicts an entry early.
    """

    def __init__(self, max_size: int) -> None:
        super().__init__()
        self._max_size = max_size
        self._sizes: dict[K, int] = {}
        self._total_size = 0

    def put(self, key: K, value: V, size: int = 1) -> V:
        """Store and return `value`, which counts as `size` towards the limit. It is itself never evicted here."""
        self._total_size -= self._sizes.pop(key, 0)
        if self._total_size + size > self._max_size:
            self._evict(self._max_size * 3 // 4 - size)
        self[key], self._sizes[key] = value, size
        self._total_size += size
        return value

    def clear(self) -> None:
        super().clear()
        self._sizes, self._total_size = {}, 0

    def _evict(self, target_size: int) -> None:
        """Remove the oldest entries until the rest total at most `target_size`. Evicting in bulk keeps `put` cheap."""
        sizes = self._sizes.copy()
        total_size = sum(sizes.values())
        for key, size in sizes.items():
            if total_size <= target_size:
                break
            self.pop(key, None)
            self._sizes.pop(key, None)
            total_size -= size
        self._total_size = total_size
