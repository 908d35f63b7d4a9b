import json

import pytest

from autotune.workload import ReadOptions, read_workload


@pytest.fixture
def read(tmp_path):
    """Reads rows or a file's text, and gives the workload with all of its requests."""

    def read(rows, name="workload", **options):
        path = tmp_path / name
        path.write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
        workload = read_workload(path, ReadOptions(**options))
        return workload, workload.fetch(range(len(workload)))

    return read
