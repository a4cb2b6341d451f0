import pytest

from hpo.core.job import Job, JobStatus
from hpo.engine.crashes import explain_death, recording_crashes

JOB = Job(0, 1, {}, 0, (), (), 1)


@pytest.mark.parametrize(
    ("ray_error", "killed", "status"),
    [
        ("The actor died unexpectedly", True, JobStatus.KILLED_FOR_MEMORY),
        ("1 worker(s) were killed due to the node running low on memory.", False, JobStatus.KILLED_FOR_MEMORY),
        ("The actor died unexpectedly", False, JobStatus.WORKER_DIED),
    ],
)
def test_a_worker_that_linux_or_ray_killed_for_memory_is_out_of_memory(tmp_path, ray_error, killed, status):
    with recording_crashes(tmp_path, JOB):
        assert explain_death(tmp_path, JOB, ray_error, system_killed_a_process=killed).status is status
