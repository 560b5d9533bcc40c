# The Light Schrödinger–Bass Bridge, by its dual objective.
defaults: [base/mixture, _self_]
name: light_sbb
