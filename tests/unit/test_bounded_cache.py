"""The eviction policy that all caches share."""

from shardsql.bounded_cache import BoundedCache


def test_the_oldest_entries_are_evicted():
    cache = BoundedCache(max_size=8)
    for number in range(100):
        cache.put(number, str(number))
        assert len(cache) <= 8
    assert list(cache) == list(range(100 - len(cache), 100))


def test_entries_count_by_their_size_and_a_replaced_one_counts_once():
    cache = BoundedCache(max_size=10)
    for _ in range(5):
        cache.put("small", 1, size=4)
        cache.put("medium", 2, size=6)
    assert cache == {"small": 1, "medium": 2}
    cache.put("oversized", 3, size=50)
    assert cache == {"oversized": 3}
