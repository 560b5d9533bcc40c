defaults: [base/toys, _self_]
source: normal
target: s_curve
