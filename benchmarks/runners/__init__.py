"""One module for each runtime. `start(job)` loads the workload and returns a `Subject`."""
