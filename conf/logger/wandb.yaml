# Log to W&B as well as to metrics.csv: online if you are logged in, and otherwise offline.
name: wandb
project: bridgematch
entity: null
group: null  # by default, none for a single run, and a generated name for the jobs of a sweep
finish_timeout: 300  # seconds to wait for uploads at the end; `wandb sync` sends what is left
