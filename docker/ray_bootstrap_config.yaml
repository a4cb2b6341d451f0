# A Ray head that finds this file in its home folder does not ask the cloud metadata addresses where it runs.
max_workers: 0
