# A Dask cluster on Slurm. In the parset: scheduler = slurm.yaml
# The workers must see the inputs and out_dir under the same paths, and have rmdl_task installed.
cluster_class: dask_jobqueue.SLURMCluster
cluster_kwargs:
  cores: 8
  processes: 8        # one thread each, because RMCLEAN holds Python's global lock
  memory: 40GB        # for each process, memory_limit and about 1 GB more
  walltime: "02:00:00"  # a job that ends is replaced
  # queue: normal
  # account: my_project
adapt_kwargs:         # it grows until there is a worker for each tile that is left
  minimum_jobs: 1
  maximum_jobs: 4
