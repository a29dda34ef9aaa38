from multiprocessing import get_context

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from run_helpers import make_trainer
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer

from torchrl_suft.experiments.envs import make_env
from torchrl_suft.experiments.envs.spec import make_settings
from torchrl_suft.experiments.frames import FrameStackStorage


@given(
    st.lists(st.integers(1, 7), min_size=1, max_size=6),
    st.sampled_from([torch.uint8, torch.float32]),
)
def test_returns_what_a_plain_storage_does(sizes, dtype):
    buffers = [ReplayBuffer(storage=cls(7)) for cls in (FrameStackStorage, LazyTensorStorage)]
    for size in sizes:
        stacks = torch.randint(2, (2, size, 3, 1, 2)).to(dtype)  # few values, so frames repeat
        rows = TensorDict(
            observation=stacks[0],
            next={"observation": stacks[1]},
            action=torch.rand(size),
            batch_size=[size],
        )
        for buffer in buffers:
            buffer.extend(rows) if size > 1 else buffer.add(rows[0])
    restored = ReplayBuffer(storage=FrameStackStorage(7))
    restored.load_state_dict(buffers[0].state_dict())
    for index in (slice(None), -1, [0, 0]):
        assert (buffers[0][index] == buffers[1][index]).all()
        assert (restored[index] == buffers[1][index]).all()


def test_real_frames_with_lost_lives_wraparound_and_reloading(tmp_path):
    env, rows = make_env(make_settings("dqn", "ALE/Breakout-v5"), 0), []
    for action in np.random.default_rng(0).integers(4, size=300).tolist():
        observation, (next_observation, _, terminated, _) = env.observation, env.step(action)
        after = {"observation": next_observation, "done": torch.tensor([terminated])}
        rows.append(TensorDict(observation=observation, action=action, next=after))
        if terminated:
            env.reset()
    buffer, reloaded = (
        TensorDictReplayBuffer(storage=FrameStackStorage(250), batch_size=3000) for _ in range(2)
    )
    for batch in (written := torch.stack(rows)).split(4):
        buffer.extend(batch.clone())
    buffer.dumps(tmp_path)
    reloaded.loads(tmp_path)

    assert written["next", "done"].sum() > 10
    expected, sample = torch.cat([written[250:], written[50:250]]), reloaded.sample()
    assert len(sample["index"].unique()) == 250
    assert (sample.select(*expected.keys(True, True)) == expected[sample["index"]]).all()
    assert sum(path.stat().st_size for path in tmp_path.rglob("storage.pt")) < 250 * 8000


def test_the_commands_buffer_keeps_one_frame_per_step(tmp_path):
    trainer = make_trainer(tmp_path, "dqn", "ALE/Breakout-v5", learning_starts=200)
    env, observations = trainer.envs.running[0], []
    step = env.step
    env.step = lambda action: observations.append(env.observation) or step(action)
    for _ in range(30):
        trainer.loop.run_batch()
    buffer, sample = trainer.loop.buffer, {"observation": np.zeros((1, 120, 4, 84, 84), np.uint8)}
    buffer.gather(np.arange(120)[None], sample)
    assert (sample["observation"][0] == observations).all()
    stacks = [buffer.columns[name] for name in ("observation", "next.observation")]
    assert len({id(frame) for column in stacks for frame in column.flat}) < 140


def test_refuses_other_shapes_and_sharing():
    buffer = ReplayBuffer(storage=FrameStackStorage(5, ["pixels"]))
    buffer.add(TensorDict(pixels=torch.zeros(4, 2), action=0))
    with pytest.raises(
        ValueError, match=r"stacks of shape \[4, 2\], not torch.float32 of \[4, 3\]"
    ):
        buffer.add(TensorDict(pixels=torch.zeros(4, 3), action=0))
    with pytest.raises(RuntimeError, match="cannot be shared"):
        get_context("spawn").Process(target=len, args=[buffer.storage]).start()
