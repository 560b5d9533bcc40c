name: diffusers
model: stabilityai/sd-vae-ft-mse  # a model hub name or a directory
subfolder: null  # such as vae, within a whole pipeline
precision: "32"  # 32 or bf16
