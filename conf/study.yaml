defaults:
  - batch
  - experiment: shift
  - logger: csv
  - _self_

seed: 0
