defaults: [base/faces, _self_]
source_range: [18, .inf]
