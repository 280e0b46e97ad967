import pytest

from benchmarks.diagnosis.faults import FAULTS
from benchmarks.diagnosis.faults.fault import Site


@pytest.fixture
def faulty(tmp_path):
    """Makes a workload with a fault in block 1, head 2. `changes` replace its settings."""

    def make(name, family="llama", folder=None, **changes):
        run = FAULTS[name].workload(folder or tmp_path, family)
        vars(run).update(changes)
        FAULTS[name].inject(Site(run, 1, 2))
        return run

    return make
