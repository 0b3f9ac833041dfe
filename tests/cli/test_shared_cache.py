"""A hub cache that several hosts share, on a file system whose locks are host-local."""

import os
import shutil
import time

import pytest
from huggingface_hub import scan_cache_dir, try_to_load_from_cache

from support.mock_hub import MODEL, WEIGHTS
from support.program import PATIENCE_SECONDS
from support.terminal import wait_until

ANSWER = ["run", MODEL, "Hi", "--max-tokens", 4]


@pytest.fixture
def online(kbit, hub, tmp_path):
    return kbit.with_variables(HF_HUB_CACHE=tmp_path, HF_HUB_OFFLINE=0, HF_ENDPOINT=hub.url)


def partial_sizes(cache):
    return sorted(file.stat().st_size for file in cache.rglob("*.incomplete"))


def weights_in(cache):
    (path,) = cache.glob(f"*/snapshots/*/{WEIGHTS}")
    return path


def test_two_hosts_store_one_right_blob(online, hub, tmp_path):
    part = hub.stall_after = len(hub.files[WEIGHTS]) // 3
    with online.start(*ANSWER) as first:
        wait_until(lambda: part in partial_sizes(tmp_path))
        # Another host does not see the first one's lock.
        shutil.rmtree(tmp_path / ".locks")
        hub.stall_after = None
        answer = online(*ANSWER).stdout
        assert partial_sizes(tmp_path) == [part]
        # The stalled connection closes, and the first host resumes.
        hub.closing.set()
        assert first.communicate(timeout=PATIENCE_SECONDS)[0].decode() == answer
    assert hub.weight_offsets == [0, 0, part]
    assert weights_in(tmp_path).read_bytes() == hub.files[WEIGHTS]
    assert partial_sizes(tmp_path) == []
    assert scan_cache_dir(tmp_path).warnings == []


def kill_download(online, hub, cache, size):
    with online.start(*ANSWER):
        wait_until(lambda: hub.weight_offsets and hub.weight_offsets[-1] == size - hub.stall_after)
        wait_until(lambda: size in partial_sizes(cache))


def test_killed_downloads_resume_and_leave_one_partial_file(online, hub, tmp_path):
    part = hub.stall_after = len(hub.files[WEIGHTS]) // 4
    for size in (part, 2 * part):
        kill_download(online, hub, tmp_path, size)
        assert partial_sizes(tmp_path) == [size]
    hub.stall_after = None
    online(*ANSWER)
    assert hub.weight_offsets == [0, part, 2 * part]
    assert partial_sizes(tmp_path) == []


@pytest.mark.parametrize("is_silent", [False, True])
def test_another_hosts_partial_file_is_its_own_until_it_falls_silent(
    online, hub, tmp_path, is_silent
):
    online(*ANSWER)
    blob = weights_in(tmp_path).resolve()
    partial = blob.rename(f"{blob}.0123456789abcdef-7-0badcafe.incomplete")
    os.truncate(partial, 1000)
    an_hour_ago = (time.time() - 3600,) * 2
    if is_silent:
        os.utime(partial, an_hour_ago)
    online(*ANSWER)
    assert hub.weight_offsets == [0, 1000 if is_silent else 0]
    assert blob.read_bytes() == hub.files[WEIGHTS]
    if not is_silent:
        os.utime(partial, an_hour_ago)
        online(*ANSWER)
    assert partial_sizes(tmp_path) == []


def test_a_cached_blob_that_is_too_long_is_fetched_again(online, hub, tmp_path):
    answer = online(*ANSWER).stdout
    with weights_in(tmp_path).open("ab") as blob:
        blob.write(hub.files[WEIGHTS][1000:])
    message = online.with_variables(HF_HUB_OFFLINE=1).error(*ANSWER)
    assert f"should have {len(hub.files[WEIGHTS])}" in message
    assert online(*ANSWER).stdout == answer
    assert try_to_load_from_cache(MODEL, WEIGHTS, tmp_path) == str(weights_in(tmp_path))
    assert weights_in(tmp_path).read_bytes() == hub.files[WEIGHTS]
