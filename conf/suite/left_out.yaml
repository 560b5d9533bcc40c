name: left_out
seeds: [11]
tasks: [EMT, gene circuit, cells]
runs:  # eps_share is eps, over the whole gap, as a share of the variance per coordinate
  default: {method: light_sbb}
  little noise: {method: light_sbb, eps_share: 0.025}
  growth: {method: light_sbb, unbalanced: true}
  little noise and growth: {method: light_sbb, eps_share: 0.025, unbalanced: true}
  otcfm with growth: {method: otcfm, unbalanced: true}
