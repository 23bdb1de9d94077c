"""Run each test that is marked `every_backend` on every backend, and report each run separately.

A process has one Keras backend. The tests for another backend therefore run in one subprocess,
which streams their outcomes to the items that stand for them in this session.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

BACKENDS = ("tensorflow", "jax", "torch")
OUTCOME_PREFIX = "outcome: "


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        default=",".join(BACKENDS),
        help="the backends for the tests that are marked every_backend (default: all three)",
    )
    parser.addoption("--stream-outcomes", action="store_true", help="used by the subprocesses")


def pytest_configure(config):
    if config.getoption("stream_outcomes"):
        config.pluginmanager.register(OutcomeStream())


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    items = yield
    if not isinstance(items, list):
        return items
    requested = collector.config.getoption("backends").split(",")
    other_backends = [name for name in requested if name != os.environ["KERAS_BACKEND"]]
    return items + [
        RemoteTest.from_parent(collector, name=f"{item.name}[{name}]", test=item, backend=name)
        for item in items
        if item.get_closest_marker("every_backend")
        for name in other_backends
    ]


class RemoteTest(pytest.Item):
    """Reports the outcome of `test` on `backend`."""

    def __init__(self, *, test, backend, **kwargs):
        super().__init__(**kwargs)
        self.remote_id, self.backend = test.nodeid, backend
        self.add_marker("every_backend")
        self.add_marker(pytest.mark.xdist_group(backend))

    def runtest(self):
        sessions = self.config.stash.setdefault(REMOTE_SESSIONS, {})
        if self.backend not in sessions:
            tests = [x for x in self.session.items if getattr(x, "backend", None) == self.backend]
            sessions[self.backend] = RemoteSession(self.config, self.backend, tests)
        outcome, message = sessions[self.backend].wait_for_outcome(self.remote_id)
        if outcome == "skipped":
            pytest.skip(message)
        if outcome == "failed":
            pytest.fail(message, pytrace=False)

    def reportinfo(self):
        return self.path, 0, self.name


class RemoteSession:
    """A pytest subprocess that runs `tests` on `backend`."""

    def __init__(self, config, backend, tests):
        self.outcomes, self.output = {}, []
        directory = tempfile.TemporaryDirectory()
        test_list = Path(directory.name, "tests.txt")
        test_list.write_text("\n".join(test.remote_id for test in tests), encoding="utf-8")
        options = ["-n0", "-q", "-p", "no:cacheprovider", "--backends", backend]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_XDIST")}
        # Several tests compile the same model.
        environment |= {"KERAS_BACKEND": backend, "JAX_COMPILATION_CACHE_DIR": directory.name}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pytest", *options, "--stream-outcomes", f"@{test_list}"],
            cwd=config.rootpath,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        config.add_cleanup(directory.cleanup)
        config.add_cleanup(self.process.communicate)
        config.add_cleanup(self.process.kill)

    def wait_for_outcome(self, test_id):
        while test_id not in self.outcomes:
            line = self.process.stdout.readline()
            if not line:
                return "failed", "The subprocess ended early:\n" + "".join(self.output[-50:])
            if line.startswith(OUTCOME_PREFIX):
                self.outcomes |= json.loads(line.removeprefix(OUTCOME_PREFIX))
            else:
                self.output.append(line)
        return self.outcomes[test_id]


class OutcomeStream:
    """Prints one line for each finished test, in the subprocess."""

    def __init__(self):
        self.outcome = "passed", ""

    def pytest_runtest_logreport(self, report):
        if not report.passed and self.outcome[0] != "failed":
            self.outcome = report.outcome, report.longreprtext
        if report.when == "teardown":
            print(f"\n{OUTCOME_PREFIX}{json.dumps({report.nodeid: self.outcome})}", flush=True)
            self.outcome = "passed", ""


REMOTE_SESSIONS = pytest.StashKey()
