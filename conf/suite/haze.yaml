# Restoring degraded satellite scenes, by the route that is chosen. `methods` chooses among the runs.
name: haze
seeds: [13]
shared:
  data: {paired: false}
runs:
  haze: {degradation: haze}
  haze_paired: {degradation: haze, data: {paired: true}}
  dark: {degradation: dark}
  noise: {degradation: noise}
  noise_paired: {degradation: noise, data: {paired: true}}
  blur: {degradation: blur}
