# A small trainer config without SUFT. Each test selects a loss and a trainer, and sets their fields.
defaults:
  - env: transformed_env
  - env@env.base_env: gym
  - transform@env.transform: reward_sum
  - collector: sync
  - replay_buffer: base
  - storage@replay_buffer.storage: lazy_tensor
  - optimizer: adam
  - target_net_updater: soft
  - logger: csv
  - network@actor.network: mlp
  - network@state_critic.network: mlp
  - network@action_critic.network: mlp
  - network@q_network.network: mlp
  - model@actor: tanh_normal
  - model@state_critic: value
  - model@action_critic: value
  - model@q_network: qvalue
  - loss: ???
  - trainer: ???
  - _self_

env:
  _partial_: true
  base_env: {env_name: Pendulum-v1}
  transform: {in_keys: [reward], out_keys: [reward_sum]}
actor:
  network: {in_features: 3, out_features: 2, num_cells: [8]}
  in_keys: [observation]
  param_keys: [loc, scale]
  out_keys: [action]
  return_log_prob: true
state_critic:
  network: {in_features: 3, out_features: 1, num_cells: [8]}
  in_keys: [observation]
action_critic:
  network: {in_features: 4, out_features: 1, num_cells: [8]}
  in_keys: [observation, action]
q_network:
  network: {in_features: 4, out_features: 2, num_cells: [8]}
  in_keys: [observation]
  action_space: one-hot
collector:
  _partial_: true
  create_env_fn: ${env}
  policy: ${actor}
  frames_per_batch: 20
  total_frames: 80
replay_buffer:
  storage: {max_size: 20}
  batch_size: 10
optimizer: {lr: 0.01}
logger: {exp_name: run}
trainer:
  collector: ${collector}
  replay_buffer: ${replay_buffer}
  loss_module: ${loss}
  optimizer: ${optimizer}
  logger: ${logger}
  total_frames: ${collector.total_frames}
  optim_steps_per_batch: 2
  log_interval: 0
  progress_bar: false
  save_trainer_file: null
