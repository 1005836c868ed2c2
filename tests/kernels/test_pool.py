import subprocess

import hatch_build
from tests.kernels.conftest import HERE, built_with_gcc


def test_every_task_runs_once_while_many_threads_call_the_pool():
    sources = [HERE / "pool_driver.c", hatch_build.SOURCES / "pool.c"]
    driver = built_with_gcc("pool", sources, ["-fsanitize=thread"], {})
    done = subprocess.run([driver], env={"TSAN_OPTIONS": "atexit_sleep_ms=0"}, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    wrong, helped = map(int, done.stdout.split())
    assert wrong == 0
    assert helped > 0
