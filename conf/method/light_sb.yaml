# Light Schrödinger Bridge (Korotin et al. 2024).
defaults: [base/mixture, _self_]
name: light_sb
beta: .inf
