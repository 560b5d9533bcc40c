# All methods on the 2-D tasks. A task's name begins with its family, tutorial or runner.
name: 2d
tasks:
  - tutorial_normal_8gaussians
  - tutorial_moons_8gaussians
  - tutorial_normal_moons
  - runner_normal_8gaussians
  - runner_moons_8gaussians
  - runner_normal_moons
methods: [light_sbb, light_sbb_m, light_sb, light_sb_m, fm, icfm, otcfm, sbcfm, sf2m, sf2m_exact,
  sf2m_independent, reflow, dsb, dsbm_imf, dsbm_ipf, alpha_dsbm]
seeds: [31, 32, 33]
w2_rows: 1000  # the published protocol has 10000, which takes longer than most fits
published_settings: true  # use the published eps and beta in place of the defaults
shared: null  # keywords of fit for every method, such as {steps:500}
# W2 on normal → 8 Gaussians, moons → 8 Gaussians and normal → moons, from the SBB authors' table,
# which quotes its runner rows from Tong et al. (arXiv 2307.03672).
published:
  tutorial:
    SBB: [0.221 ± 0.023, 0.201 ± 0.014, 0.110 ± 0.010]
    Light-SBM: [0.339 ± 0.099, 0.330 ± 0.081, 0.231 ± 0.012]
  runner:
    FM: [0.343 ± 0.058, null, 0.209 ± 0.055]
    I-CFM: [0.373 ± 0.103, 1.557 ± 0.407, 0.178 ± 0.014]
    OT-CFM: [0.303 ± 0.043, 0.601 ± 0.027, 0.130 ± 0.016]
    SB-CFM: [2.314 ± 2.112, null, 0.434 ± 0.594]
    SF2M-Exact: [0.275 ± 0.058, 0.726 ± 0.137, 0.124 ± 0.023]
    SF2M-I: [0.393 ± 0.054, 1.482 ± 0.151, 0.185 ± 0.028]
    RF: [0.421 ± 0.071, 1.525 ± 0.330, 0.283 ± 0.045]
    DSB: [0.411 ± 0.084, 0.987 ± 0.324, 0.190 ± 0.049]
    DSBM-IMF: [0.338 ± 0.091, 0.838 ± 0.098, 0.144 ± 0.024]
    DSBM-IPF: [0.315 ± 0.079, 0.812 ± 0.092, 0.140 ± 0.006]
