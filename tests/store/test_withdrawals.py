"""Withdrawn entries, here and in a shared cache: a folder, and S3 as moto serves it on loopback."""

import pytest

from ttchop_cache import digest


@pytest.fixture
def spread(new_store, shared):
    """A wrong value that the nightly job made, and that a laptop has fetched."""
    with new_store("nightly", shared) as nightly:
        nightly.put("test", "key", b"wrong")
        nightly.put("test", "other", b"sound")
    with new_store("laptop", shared) as laptop:
        assert [laptop.get("test", key) for key in ("key", "other")] == [b"wrong", b"sound"]


def mend(store, value=b"right"):
    with store:
        store.withdraw("test", "key")
        store.put("test", "key", value)


def test_a_withdrawn_value_is_a_miss_and_so_is_what_was_made_from_it(store):
    store.put("test", "key", b"wrong")
    before, unrelated = (store.revisions_used([("test", key)]) for key in ("key", "other"))
    assert not store.any_withdrawn(before)
    store.withdraw("test", "key")
    assert store.get("test", "key") is None
    store.put("test", "key", b"right")
    after = store.revisions_used([("test", "key")])
    assert store.get("test", "key") == b"right"
    assert [store.any_withdrawn(used) for used in (before, unrelated, after)] == [True, False, False]
    store.withdraw("test", "key")
    assert store.any_withdrawn(after)


def test_a_value_that_another_process_withdraws_meanwhile_counts_as_withdrawn(new_store):
    reader = new_store()
    mend(new_store(), b"still wrong")
    assert reader.get("test", "key") == b"still wrong"
    mend(new_store())
    assert reader.any_withdrawn(reader.revisions_used([("test", "key")]))


def test_a_mend_reaches_the_shared_cache_and_from_there_every_store(spread, new_store, shared, warnings):
    mend(new_store("nightly", shared))
    assert new_store("fresh", shared).get("test", "key") == b"right"
    laptop = new_store("laptop", shared, read_only=True)
    used = laptop.revisions_used([("test", "key")])
    assert (laptop.get("test", "key"), laptop.any_withdrawn(used)) == (b"wrong", False)
    laptop.fetch_withdrawals()
    assert (laptop.get("test", "key"), laptop.any_withdrawn(used)) == (b"right", True)
    assert (laptop.get("test", "other", share=False), warnings) == (b"sound", [])


def test_a_wrong_copy_is_not_pushed_over_its_mend_and_a_fetch_drops_it(spread, new_store, shared):
    mend(new_store("nightly", shared))
    laptop = new_store("laptop", shared)
    laptop.push()
    assert laptop.get_shared("test", "key") == b"right"
    laptop.fetch()
    assert new_store("laptop").get("test", "key") is None


def test_the_later_of_two_mends_wins(spread, new_store, shared):
    mend(new_store("laptop"), b"earlier")
    mend(new_store("nightly", shared), b"later")
    with new_store("laptop", shared) as laptop:
        laptop.push()
        laptop.fetch_withdrawals()
        assert laptop.get("test", "key") == b"later"


def test_a_withdrawal_without_a_new_value_leaves_a_miss(spread, new_store, shared):
    with new_store("nightly", shared) as nightly:
        nightly.withdraw("test", "key")
    fresh = new_store("fresh", shared)
    fresh.fetch_withdrawals()
    assert (fresh.get("test", "key"), fresh.get_shared("test", "key")) == (None, None)


def test_a_reader_is_told_once_and_its_mend_outlasts_gc(spread, new_store, shared, warnings):
    before = {name: shared.read(name) for name in shared.names()}
    with new_store("laptop", shared, read_only=True) as laptop:
        laptop.withdraw("test", "other")
        mend(laptop)
    (warning,) = warnings
    assert f"{shared} is read-only here" in warning
    laptop = new_store("laptop", shared, read_only=True)
    laptop.fetch_withdrawals()
    assert laptop.get("test", "key") == b"right"
    assert laptop.gc(0).entries == 2
    assert laptop.get("test", "key") is None
    assert {name: shared.read(name) for name in shared.names()} == before


@pytest.mark.parametrize("how", ["push", "hit"])
def test_a_mend_that_was_made_offline_is_sent_later(spread, new_store, shared, how):
    mend(new_store("nightly"))
    with new_store("nightly", shared) as nightly:
        assert nightly.push() if how == "push" else nightly.get("test", "key")
    laptop = new_store("laptop", shared)
    laptop.fetch_withdrawals()
    assert laptop.get("test", "key") == b"right"


def test_a_stray_object_among_the_withdrawals_is_ignored(spread, new_store, shared, warnings):
    name = f"test.{digest(b'key')}"
    for stray in ("notes.txt", name, f"{name}.soon", f"{name}.{'9' * 30}"):
        shared.objects.put(f"v1/withdrawn/{stray}", b"")
    laptop = new_store("laptop", shared)
    laptop.fetch_withdrawals()
    assert (laptop.get("test", "key"), warnings) == (b"wrong", [])
