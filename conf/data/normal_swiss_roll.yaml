defaults: [base/toys, _self_]
source: normal
target: swiss_roll
