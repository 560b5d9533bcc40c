# Light SBB by staged matching (Alouadi et al.).
defaults: [base/mixture, base/iterative, _self_]
name: light_sbb_m
loss: matching
iterations: 20
steps: 120
lr: 0.05
last_lr_share: 0.2  # the last stage's peak rate, as a share of the first's
damping: 0.2  # how far the Bass map moves toward each stage's fit
