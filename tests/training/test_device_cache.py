from hpo.training.device_cache import DeviceCache


def test_what_was_used_longest_ago_makes_room_and_what_is_too_large_is_not_made():
    cache, made = DeviceCache(10), []

    def get(key, size=4):
        return cache.get(key, size, lambda: made.append(key) or key.upper())

    assert [get(key) for key in "abacab"] == list("ABACAB")
    assert get("d", size=11) is None
    assert made == list("abcb")
