# @package experiment
defaults: [exact, _self_]
models: [dsbm]
algorithms: [resampling]
figure: grid
noise_levels: [0, 1]  # eps; 0 is DSBM with ODEs
method:  # settings of dsbm_imf
  {steps: 300, width: 32, precondition: false, solver: heun, solver_steps: 12}
