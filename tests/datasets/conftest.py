import logging

import pytest


@pytest.fixture
def warnings_log(caplog, monkeypatch):
    """`caplog`, also after the command line has disabled propagation."""
    monkeypatch.setattr(logging.getLogger("keras_fanl"), "propagate", True)
    return caplog
