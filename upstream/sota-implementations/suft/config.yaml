seed: 0
device: cpu

env:
  name: CartPole-v1  # any Gymnasium env with vector observations and discrete actions

network:
  num_cells: [64, 64]

exploration:
  eps_end: 0.05
  annealing_num_steps: 4000

collector:
  total_frames: 40000
  frames_per_batch: 4
  init_random_frames: 100

replay_buffer:
  size: 4000
  batch_size: 32

loss:
  gamma: 0.99
  suft_coeff: 1.0  # 0 gives DQNLoss; auto adapts the coefficient

optim:
  lr: 0.001
  max_grad_norm: 10.0

logger:
  backend: csv  # empty disables logging
  log_directory: suft_logs
  project_name: torchrl_example_suft
  group_name: null
