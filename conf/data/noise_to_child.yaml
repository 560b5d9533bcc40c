defaults: [base/faces, _self_]
source_range: null  # noise
